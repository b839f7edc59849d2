from typing import Any, cast

from django.conf import settings
from django.http import HttpRequest
from rest_framework.request import Request
from rest_framework.views import APIView

from billing.errors import TooLargeError
from billing.models import ApiKey, Tenant
from inferenceflow.api.bodies import limit_body
from inferenceflow.api.throttling import limit_rate


class BoundedView(APIView):
    """A view that limits the size of the request's body."""

    permission_classes = []  # The default, AllowAny, would document a key as optional.

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        self.limit_body(request._request)

    def limit_body(self, request: HttpRequest) -> None:
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        limit_body(request, limit, TooLargeError(f"A request's body is at most {limit:,} bytes."))


class TenantView(BoundedView):
    """A rate-limited view that acts for the tenant whose API key was sent."""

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

    def check_throttles(self, request: Request) -> None:
        limit_rate(self.tenant.pk)
