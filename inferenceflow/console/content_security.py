"""The content security policy of every HTML page: nothing inline runs, and nothing is loaded from
another host. A page may set a policy of its own."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest, HttpResponseBase
from django.utils.decorators import sync_and_async_middleware

HEADER = "Content-Security-Policy"
_BASE = "default-src 'self'; object-src 'none'; base-uri 'none'; frame-ancestors 'none'"
CONSOLE = f"{_BASE}; form-action 'self'"
# Browsers hold a form's redirect to `form-action` too, and Stripe chooses its page's host.
PAYMENT = _BASE
# The admin's theme evaluates its Alpine.js attributes, and has inline styles and images.
ADMIN = (
    f"{CONSOLE}; script-src 'self' 'unsafe-eval'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:"
)


@sync_and_async_middleware
def middleware(get_response: Callable[[HttpRequest], Any]) -> Callable[[HttpRequest], Any]:
    def handle(request: HttpRequest) -> HttpResponseBase:
        return _with_policy(request, get_response(request))

    async def handle_async(request: HttpRequest) -> HttpResponseBase:
        return _with_policy(request, await get_response(request))

    return handle_async if iscoroutinefunction(get_response) else handle


def _with_policy(request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    if response.get("Content-Type", "").startswith("text/html"):
        response.setdefault(HEADER, ADMIN if request.path_info.startswith("/admin/") else CONSOLE)
    return response
