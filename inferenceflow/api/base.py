from typing import Any, cast

from django.http import HttpRequest
from rest_framework.request import Request
from rest_framework.views import APIView

from billing.models import ApiKey, Tenant
from inferenceflow.api.bodies import allow_chunked_body


class BoundedView(APIView):
    """A view whose body may be chunked. `web.limits` has checked its caller and its stated size."""

    permission_classes = []  # The default, AllowAny, would document a key as optional.

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        allow_chunked_body(request._request)


class TenantView(BoundedView):
    """A view that acts for the tenant whose API key was sent."""

    @property
    def api_key(self) -> ApiKey:
        return cast(ApiKey, self.request.auth)

    @property
    def tenant(self) -> Tenant:
        return self.api_key.tenant

    def setup(self, request: HttpRequest, *args: Any, **kwargs: Any) -> None:
        # Django would decode the query and the form with any codec that the Content-Type names.
        request.encoding = "utf-8"
        super().setup(request, *args, **kwargs)
