from datetime import date, timedelta
from typing import Any

from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import Constant, validated
from inferenceflow.api.paging import LIMIT_HELP, PageQuery, list_of, list_response, unknown_cursor
from scheduling.jobs.usage import Usage, usage_by

DEFAULT_DAYS = 31
_GROUP = "(day|model|batch|job|key)"


class UsageQuery(PageQuery):
    after = serializers.CharField(
        default="", allow_blank=True, help_text="The last id of the page before."
    )
    limit = serializers.IntegerField(
        default=1000, min_value=1, max_value=10_000, help_text=LIMIT_HELP
    )
    group_by = serializers.RegexField(
        rf"^{_GROUP}(,{_GROUP})*$",
        default="day,model,batch",
        error_messages={"invalid": "Give one or more of day, model, batch and key, with commas."},
        help_text="Any of day, model, batch and key, with commas. The rows are sorted by them.",
    )
    start_date = serializers.DateField(
        required=False, help_text=f"By default, the range has {DEFAULT_DAYS} days."
    )
    end_date = serializers.DateField(required=False, help_text="Included. By default today (UTC).")

    def validate_group_by(self, text: str) -> list[str]:
        return list(dict.fromkeys(text.replace("batch", "job").split(",")))

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        today = timezone.now().date()
        end = attrs.setdefault("end_date", max(today, attrs.get("start_date", today)))
        start = date.fromordinal(max(1, end.toordinal() + 1 - DEFAULT_DAYS))
        if attrs.setdefault("start_date", start) > end:
            raise serializers.ValidationError({"start_date": "It is after end_date."})
        return attrs | {"end_date": min(end, today)}


class UsageSerializer(serializers.Serializer[Any]):
    """Usage totals. Of day, model, batch_id and key, the fields not grouped by are null."""

    id = serializers.SerializerMethodField(help_text="The row's id, made of what it is grouped by.")
    object = Constant("usage")
    day = serializers.DateField(allow_null=True, help_text="The day, in UTC.")
    model = serializers.CharField(allow_null=True, help_text="The served model.")
    batch_id = serializers.CharField(
        source="job", allow_null=True, help_text="The batch. Null for single requests."
    )
    key = serializers.CharField(
        allow_null=True, help_text="The API key's name and last characters."
    )
    requests = serializers.IntegerField(help_text="Answered requests.")
    input_tokens = serializers.IntegerField(help_text="Billed input.")
    output_tokens = serializers.IntegerField(help_text="Billed output.")
    cost_micro_usd = serializers.IntegerField(
        help_text="Charges, less refunds. A refund counts on its own day."
    )

    def get_id(self, usage: Usage) -> str:
        return _id_of(usage)


class UsageView(TenantView):
    @extend_schema("listUsage", parameters=[UsageQuery], responses=list_of(UsageSerializer))
    def get(self, request: Request) -> Response:
        """List what was answered and charged, by day, model, batch or key."""
        query = validated(UsageQuery, request.query_params)
        rows = usage_by(
            query["group_by"],
            since=query["start_date"],
            until=query["end_date"] + timedelta(days=1),
            tenant_id=self.tenant.pk,
        )
        rest, limit = _rows_after(rows, query["after"]), query["limit"]
        page = UsageSerializer(rest[:limit], many=True).data
        return list_response(page, has_more=len(rest) > limit)


def _id_of(usage: Usage) -> str:
    return ":".join(map(str, filter(None, ["usage", usage.day, usage.model, usage.job, usage.key])))


def _rows_after(rows: list[Usage], after: str) -> list[Usage]:
    if not after:
        return rows
    ids = list(map(_id_of, rows))
    if after not in ids:
        raise unknown_cursor(after)
    return rows[ids.index(after) + 1 :]
