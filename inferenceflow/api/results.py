from typing import Any

import msgspec
from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request

from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import validated
from inferenceflow.api.paging import LIMIT_HELP, PageQuery, list_body, list_of
from scheduling.files.results import finished_lines, line_id
from scheduling.jobs.queries import get_job


class ResultResponse(serializers.Serializer[Any]):
    status_code = serializers.IntegerField(
        help_text="200 for an answer. Any other is a rejection, which is free."
    )
    request_id = serializers.CharField(help_text="The request's id.")
    body = serializers.DictField(help_text="The endpoint's answer, or an error.")


class ResultError(serializers.Serializer[Any]):
    code = serializers.CharField(
        help_text="The cause, such as `batch_cancelled`, `batch_expired` or `max_cost_reached`."
    )
    message = serializers.CharField(help_text="The cause, as a sentence.")


class Result(serializers.Serializer[Any]):
    """A line of the output or the error file."""

    id = serializers.CharField(
        help_text="The line's id. Pass the last one seen as `after` to get each line once."
    )
    custom_id = serializers.CharField(
        allow_null=True, help_text="The input line's own id. Match results by it, not by position."
    )
    response = ResultResponse(
        allow_null=True, help_text="The answer or the rejection; null if the line did not run."
    )
    error = ResultError(allow_null=True, help_text="Why the line did not run.")


class ResultQuery(PageQuery):
    limit = serializers.IntegerField(default=100, min_value=1, max_value=1000, help_text=LIMIT_HELP)


class ResultsView(TenantView):
    @extend_schema("listResults", parameters=[ResultQuery], responses=list_of(Result))
    def get(self, request: Request, batch_id: str) -> HttpResponse:
        """List the lines that have ended so far, in the order of their ending.

        It works while the batch runs. `has_more` says only whether more have ended already.
        """
        query, job = validated(ResultQuery, request.query_params), get_job(self.tenant, batch_id)
        lines, has_more = finished_lines(job, **query)
        ids = [line_id(job, line.number) for line in lines]
        body = list_body([msgspec.Raw(line.json) for line in lines], ids, has_more=has_more)
        return HttpResponse(msgspec.json.encode(body), content_type="application/json")
