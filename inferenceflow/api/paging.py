"""Cursor pagination in OpenAI's list format, with `after` and `limit`."""

from collections.abc import Sequence
from typing import Any, TypeVar

from django.db.models import Model, QuerySet
from drf_spectacular.utils import inline_serializer
from rest_framework import serializers
from rest_framework.response import Response

from billing.errors import DomainError
from billing.models import Tenant, TopUp
from inferenceflow.api.fields import Constant
from inferenceflow.webhooks.models import WebhookEndpoint
from scheduling.models import Job, StoredFile

Row = TypeVar("Row", bound=Model)
Owned = TypeVar("Owned", Job, StoredFile, TopUp, WebhookEndpoint)

LIMIT_HELP = "The most items in one page."
ORDER_HELP = "`desc` gives the newest first."


class PageQuery(serializers.Serializer[Any]):
    after = serializers.CharField(
        default="", allow_blank=True, max_length=200, help_text="The last id of the page before."
    )
    limit = serializers.IntegerField(default=20, min_value=1, max_value=100, help_text=LIMIT_HELP)


def page_of(
    rows: QuerySet[Owned], tenant: Tenant, *, after: str, limit: int, order: str = "desc"
) -> tuple[list[Owned], bool]:
    """One page of a tenant's rows, and whether more follow it."""
    # Look for the cursor among deleted rows too: clients delete files as they page through them.
    cursor = rows.model.objects.filter(tenant=tenant, public_id=after)
    return page_after(rows, cursor, after=after, limit=limit, order=order)


def page_after(
    rows: QuerySet[Row], cursor: QuerySet[Row], *, after: str, limit: int, order: str = "desc"
) -> tuple[list[Row], bool]:
    """The page after the row that `cursor` finds, and whether more rows follow it."""
    if after:
        if (last := cursor.first()) is None:
            raise unknown_cursor(after)
        rows = rows.filter(pk__lt=last.pk) if order == "desc" else rows.filter(pk__gt=last.pk)
    page = list(rows.order_by("-pk" if order == "desc" else "pk")[: limit + 1])
    return page[:limit], len(page) > limit


def unknown_cursor(after: str) -> DomainError:
    return DomainError(f"{after[:200]!r} is not an id from this list.", param="after")


def list_response(data: Any, *, has_more: bool = False) -> Response:
    return Response(list_body(data, [item["id"] for item in data], has_more=has_more))


def list_body(data: Any, ids: Sequence[str], *, has_more: bool) -> dict[str, Any]:
    return {
        "object": "list",
        "data": data,
        "first_id": ids[0] if ids else None,
        "last_id": ids[-1] if ids else None,
        "has_more": has_more,
    }


def list_of(item: type[serializers.Serializer[Any]]) -> serializers.Serializer[Any]:
    """A serializer that describes `list_body` in the OpenAPI document."""
    fields = {
        "object": Constant("list"),
        "data": item(many=True, help_text="The items of this page."),
        "first_id": serializers.CharField(allow_null=True, help_text="The first item's id."),
        "last_id": serializers.CharField(
            allow_null=True, help_text="The last item's id: the next page's `after`."
        ),
        "has_more": serializers.BooleanField(help_text="Whether another page follows."),
    }
    return inline_serializer(f"{item.__name__.removesuffix('Serializer')}List", fields)
