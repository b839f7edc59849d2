"""`/healthz`, `/readyz` and `/metrics`.

A middleware answers them, ahead of the checks for HTTPS and the host's name: probes and Prometheus
call each process directly, at an address that cannot be listed in ALLOWED_HOSTS beforehand.
"""

from collections.abc import Callable
from http import HTTPStatus

from django.conf import settings
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.cache import add_never_cache_headers
from django.utils.crypto import constant_time_compare
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from inferenceflow.monitoring.health import OK, Readiness
from inferenceflow.monitoring.metrics import Metrics
from inferenceflow.monitoring.server_errors import count_server_error

View = Callable[[HttpRequest], HttpResponse]


def middleware(get_response: View) -> View:
    readiness = Readiness()
    views: dict[str, View] = {
        "/healthz": lambda _: _health_response({"web": OK}),
        "/readyz": lambda _: _health_response(readiness.check()),
        "/metrics": _metrics,
    }

    def handle(request: HttpRequest) -> HttpResponse:
        view = views.get(request.path_info.removesuffix("/"))
        if view and request.method in ("GET", "HEAD"):
            response = view(request)
            add_never_cache_headers(response)
            return response
        response = get_response(request)
        if response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
            count_server_error()
        return response

    return handle


def _health_response(checks: dict[str, str]) -> HttpResponse:
    is_ok = set(checks.values()) == {OK}
    return JsonResponse(checks, status=HTTPStatus.OK if is_ok else HTTPStatus.SERVICE_UNAVAILABLE)


def _metrics(request: HttpRequest) -> HttpResponse:
    if not settings.METRICS_TOKEN:
        return _error(HTTPStatus.NOT_FOUND, "Metrics are off until METRICS_TOKEN is set.")
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not constant_time_compare(token, settings.METRICS_TOKEN):
        response = _error(HTTPStatus.UNAUTHORIZED, "Send METRICS_TOKEN as a bearer token.")
        response["WWW-Authenticate"] = "Bearer"
        return response
    try:
        return HttpResponse(generate_latest(Metrics()), content_type=CONTENT_TYPE_PLAIN_0_0_4)
    except (OperationalError, InterfaceError):
        return _error(HTTPStatus.SERVICE_UNAVAILABLE, "The database is unreachable.")


def _error(status: HTTPStatus, message: str) -> HttpResponse:
    return HttpResponse(f"{message}\n", content_type="text/plain", status=status)
