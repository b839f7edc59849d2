"""OpenAI's lists, paged with `after` and `limit`."""

from typing import Any, TypeVar

from django.db.models import QuerySet
from rest_framework import serializers
from rest_framework.response import Response

from billing.errors import DomainError
from billing.models import Tenant, TopUp
from inferenceflow.webhooks.models import WebhookEndpoint
from scheduling.models import Job, StoredFile

Row = TypeVar("Row", Job, StoredFile, TopUp, WebhookEndpoint)


class PageQuery(serializers.Serializer[Any]):
    after = serializers.CharField(default="", allow_blank=True, max_length=100)
    limit = serializers.IntegerField(default=20, min_value=1, max_value=100)


def page_of(
    rows: QuerySet[Row], tenant: Tenant, *, after: str, limit: int, order: str = "desc"
) -> tuple[list[Row], bool]:
    """One page, and whether more follow it."""
    if after:
        # Sought among all the tenant's rows, since people delete files as they page through them.
        cursor = rows.model.objects.filter(tenant=tenant, public_id=after).first()
        if cursor is None:
            raise DomainError(f"{after!r} is not an id from this list.", param="after")
        rows = rows.filter(pk__lt=cursor.pk) if order == "desc" else rows.filter(pk__gt=cursor.pk)
    page = list(rows.order_by("-pk" if order == "desc" else "pk")[: limit + 1])
    return page[:limit], len(page) > limit


def list_response(data: Any, *, has_more: bool = False) -> Response:
    return Response(
        {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": has_more,
        }
    )
