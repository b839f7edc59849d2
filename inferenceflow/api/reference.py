"""The OpenAPI document and its page. They hold no tenant's data, so they need no key."""

import functools
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe
from drf_spectacular.generators import SchemaGenerator

# A key is typed into this page, so it may load nothing from elsewhere, and send nothing there.
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"


@require_safe
def document(request: HttpRequest) -> JsonResponse:
    return JsonResponse(_generate())


@require_safe
def page(request: HttpRequest) -> HttpResponse:
    response = render(request, "api/reference.html")
    response.headers["Content-Security-Policy"] = _POLICY
    return response


@functools.cache
def _generate() -> Any:
    return SchemaGenerator().get_schema(public=True)  # type: ignore[no-untyped-call]
