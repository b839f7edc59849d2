"""Renders every error from a service, DRF or Django in OpenAI's error format."""

from collections.abc import Mapping
from typing import Any, cast

from django.core.exceptions import DisallowedHost, RequestDataTooBig, SuspiciousOperation
from django.http import HttpRequest, HttpResponse, JsonResponse, UnreadablePostError
from django.views import defaults
from rest_framework import exceptions
from rest_framework.response import Response
from rest_framework.settings import api_settings
from rest_framework.views import exception_handler

from billing import errors
from billing.errors import DomainError, TooLargeError
from workers.messages import error_body

_STATUSES = {
    errors.InsufficientCreditError: 402,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.TooLargeError: 413,
    errors.LimitReachedError: 429,
    errors.BusyError: 429,
    errors.UpstreamError: 502,
    errors.UnavailableError: 503,
    errors.DomainError: 400,
}


def handle_exception(error: Exception, context: dict[str, Any]) -> Response | None:
    """DRF's exception handler. What it does not handle reaches Django's handlers, below."""
    if isinstance(error, exceptions.ValidationError):
        error = _first_validation_error(error.detail)
    elif isinstance(error, UnreadablePostError):
        error = DomainError("The request's body broke off: send it again.")
    if isinstance(error, DomainError):
        return _domain_error_response(error)
    # DRF's own handler knows the status, and headers such as WWW-Authenticate and Retry-After.
    response = exception_handler(error, context)
    if response is not None:
        detail = response.data["detail"]
        response.data = error_body(str(detail), status_code=response.status_code, code=detail.code)
    return response


def error_response(
    error: DomainError | exceptions.APIException | UnreadablePostError,
) -> JsonResponse:
    """The response to a refusal that is raised outside a DRF view."""
    refusal = cast(Response, handle_exception(error, {}))
    headers = {name: value for name, value in refusal.items() if name != "Content-Type"}
    if refusal.status_code == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JsonResponse(refusal.data, status=refusal.status_code, headers=headers)


def status_of(error: DomainError) -> int:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def _domain_error_response(error: DomainError) -> Response:
    status = status_of(error)
    body = error_body(str(error), status_code=status, code=error.code, param=error.param)
    # The SDK would otherwise retry these calls twice.
    is_lasting = isinstance(error, errors.ConflictError | errors.LimitReachedError)
    headers = {"x-should-retry": "false"} if is_lasting else None
    return Response(body, status, headers=headers)


def _first_validation_error(detail: Any, path: tuple[str, ...] = ()) -> DomainError:
    """The first validation error, with a dotted path to its field. OpenAI's format holds one."""
    if isinstance(detail, Mapping):
        field, inner = next(iter(detail.items()))
        is_named = isinstance(field, str) and field != api_settings.NON_FIELD_ERRORS_KEY
        return _first_validation_error(inner, (*path, field) if is_named else path)
    if isinstance(detail, list):
        return _first_validation_error(detail[0], path)
    param = ".".join(path) or None
    if detail.code == "required":
        message = f"The parameter '{param}' is required."
        return DomainError(message, code="missing_required_parameter", param=param)
    return DomainError(f"Invalid '{param}': {detail}" if param else str(detail), param=param)


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if isinstance(exception, DisallowedHost):
        message = "This server does not answer to that host name: add it to ALLOWED_HOSTS."
        return _error(400, "invalid_host", message)
    if _is_for_admin(request):
        return defaults.bad_request(request, exception)
    if isinstance(exception, RequestDataTooBig):
        return _error(413, TooLargeError.code, "The request's fields are too large.")
    if isinstance(exception, SuspiciousOperation):
        return _error(400, DomainError.code, "The request has too many parts, or a malformed one.")
    return _error(400, DomainError.code, "The request could not be read.")


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if _is_for_admin(request):
        return defaults.page_not_found(request, exception)
    message = (
        f"There is no route {request.method} {request.path[:200]}. "
        "Routes start with /v1 and have no trailing slash."
    )
    return _error(404, "unknown_url", message)


def server_error(request: HttpRequest) -> HttpResponse:
    if _is_for_admin(request):
        return defaults.server_error(request)
    message = "The server failed to handle this request. Try again; the operator's log says why."
    return _error(500, "server_error", message)


def _is_for_admin(request: HttpRequest) -> bool:
    return request.path_info.startswith("/admin/")


def _error(status: int, code: str, message: str) -> JsonResponse:
    return JsonResponse(error_body(message, status_code=status, code=code), status=status)
