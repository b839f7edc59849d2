"""A middleware that checks a call's key, rate and stated size, before any of its body is read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from django.http import HttpRequest, HttpResponseBase
from django.urls import Resolver404, ResolverMatch, resolve
from rest_framework.exceptions import APIException, AuthenticationFailed

from billing.errors import DomainError
from inferenceflow.api import bodies
from inferenceflow.api.authentication import api_key_of
from inferenceflow.api.errors import error_response
from inferenceflow.api.throttling import limit_rate
from inferenceflow.web.callers import Caller, browser_caller, keyless_caller, tenant_caller

View = Callable[[HttpRequest], HttpResponseBase]


@dataclass(frozen=True, slots=True)
class AcceptedCall:
    caller: Caller
    route: ResolverMatch | None  # None if there is no such route.


def middleware(get_response: View) -> View:
    def handle(request: HttpRequest) -> HttpResponseBase:
        if "accepted_call" not in vars(request):  # Under ASGI, a request may pass here twice.
            try:
                vars(request)["accepted_call"] = _check(request)
            except (APIException, DomainError) as error:
                return error_response(error)
        return get_response(request)

    return handle


def accepted_call(request: HttpRequest) -> AcceptedCall:
    return cast(AcceptedCall, vars(request)["accepted_call"])


def is_api_route(route: ResolverMatch | None) -> bool:
    return route is not None and route.app_name == "api"


def _check(request: HttpRequest) -> AcceptedCall:
    try:
        route = request.resolver_match = resolve(request.path_info)
    except Resolver404:
        route = None
    caller = _authenticate(request) if is_api_route(route) else browser_caller(request)
    _limit_rate(caller)
    if route and bodies.has_body(request):
        bodies.check_stated_size(request, route.func)
    return AcceptedCall(caller, route)


def _authenticate(request: HttpRequest) -> Caller:
    """The key's tenant. A valid key is served whatever else has come from its address."""
    try:
        return tenant_caller(api_key_of(request).tenant_id)
    except AuthenticationFailed:
        _limit_rate(keyless_caller(request))
        raise


def _limit_rate(caller: Caller) -> None:
    limit_rate(caller.id, caller.calls_per_minute, description=caller.description)
