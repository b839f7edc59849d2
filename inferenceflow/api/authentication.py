from typing import cast

from django.http import HttpRequest
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request

from billing import tenants
from billing.models import ApiKey, Tenant


def api_key_of(request: HttpRequest) -> ApiKey:
    """The request's bearer key, with its tenant. Raises AuthenticationFailed without a valid one.

    Only the first call queries. The middleware has made it, so an async view may call this too.
    """
    if "api_key" not in vars(request):
        vars(request)["api_key"] = _look_up(request.headers.get("Authorization", ""))
    return cast(ApiKey, vars(request)["api_key"])


class ApiKeyAuthentication(BaseAuthentication):
    """Bearer-key authentication. A missing key is refused too, so no view is open by mistake."""

    def authenticate(self, request: Request) -> tuple[Tenant, ApiKey]:
        key = api_key_of(request._request)
        return key.tenant, key

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


def _look_up(authorization: str) -> ApiKey:
    scheme, _, secret = authorization.partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        raise AuthenticationFailed(
            "Send your API key in the header 'Authorization: Bearer KEY'.", "missing_api_key"
        )
    key = tenants.authenticate(secret.strip())
    if key is None:
        raise AuthenticationFailed(
            "This API key is wrong or was revoked: ask the operator for a new one.",
            "invalid_api_key",
        )
    return key
