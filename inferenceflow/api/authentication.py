from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request

from billing import tenants
from billing.models import ApiKey, Tenant


class ApiKeyAuthentication(BaseAuthentication):
    """Bearer-key authentication. A missing key is refused too, so no view is open by mistake."""

    def authenticate(self, request: Request) -> tuple[Tenant, ApiKey]:
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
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
        return key.tenant, key

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"
