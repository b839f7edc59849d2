"""Error pages. A browser gets a page in the console's look; anything else gets the API's JSON."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.views import csrf

from billing.errors import DomainError, NotFoundError
from inferenceflow.api import errors as api_errors


def refusal(request: HttpRequest, error: DomainError) -> HttpResponse:
    title = "Not found" if isinstance(error, NotFoundError) else "That did not work"
    context = {"title": title, "reason": error}
    return render(request, "console/error.html", context, status=api_errors.status_of(error))


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if _is_from_browser(request):
        return _plain_page(404, "Not found", "There is no page at this address.")
    return api_errors.not_found(request, exception)


def server_error(request: HttpRequest) -> HttpResponse:
    if _is_from_browser(request):
        return _plain_page(500, "The server failed", "Try again. The operator's log says why.")
    return api_errors.server_error(request)


def csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    if request.path_info.startswith("/admin/"):
        return csrf.csrf_failure(request, reason)
    if is_from_sdk(request):
        return api_errors.not_found(request, LookupError())
    advice = "Nothing was changed. Go back, reload the page and try again, with cookies allowed."
    return _plain_page(403, "This form is out of date", advice)


def is_from_sdk(request: HttpRequest) -> bool:
    """Whether an SDK's base URL lacks `/v1`, so that its `/batches/ID` reached the console."""
    has_key = request.headers.get("Authorization", "").lower().startswith("bearer ")
    return has_key and not _is_from_browser(request)


def _is_from_browser(request: HttpRequest) -> bool:
    is_console = not request.path_info.startswith(("/v1/", "/admin/"))
    return is_console and "text/html" in request.headers.get("Accept", "")


def _plain_page(status: int, title: str, reason: str) -> HttpResponse:
    """An error page that needs no session, since the database may be what failed."""
    page = render_to_string("console/error.html", {"title": title, "reason": reason})
    return HttpResponse(page, status=status)
