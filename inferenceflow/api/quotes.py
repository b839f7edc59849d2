from typing import Any

from drf_spectacular.utils import OpenApiExample, extend_schema, extend_schema_serializer
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inferenceflow.api.base import TenantView
from inferenceflow.api.batches import PredictionSerializer
from inferenceflow.api.fields import Constant, Endpoint, validated
from inferenceflow.api.paging import list_of, list_response
from scheduling.intake.quotes import quote
from scheduling.models import Job

_EXAMPLE = {"input_file_id": "file-…", "endpoint": Job.Endpoint.CHAT.value}


@extend_schema_serializer(examples=[OpenApiExample("Chats", _EXAMPLE)])
class QuoteRequest(serializers.Serializer[Any]):
    input_file_id = serializers.CharField(max_length=100, help_text="The id of an uploaded file.")
    endpoint = Endpoint()


class QuoteRejection(serializers.Serializer[Any]):
    """Why a sampled line would be rejected, as the error file would say it."""

    line = serializers.IntegerField(help_text="The line's number, from 1.")
    code = serializers.CharField(help_text="The cause, for programs.")
    param = serializers.CharField(allow_null=True, help_text="The field at fault.")
    message = serializers.CharField(help_text="The cause, and what to do about it.")


class QuoteSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(
        source="completion_window", help_text="The same as `completion_window`."
    )
    object = Constant("quote")
    completion_window = serializers.CharField(
        help_text="The tier, such as `6h`. A longer one usually costs less."
    )
    likely_cost_micro_usd = serializers.IntegerField(
        help_text="The cost if the answers are as long as expected."
    )
    worst_cost_micro_usd = serializers.IntegerField(
        help_text="The cost if every answer reaches its output limit. A promise holds this much."
    )
    prediction = PredictionSerializer(
        allow_null=True,
        help_text="The finish as a best-effort batch. Null until the workers' speed is known.",
    )
    strict_available = serializers.BooleanField(
        help_text="Whether this deadline could be promised just now, and the wallet covers the "
        "worst cost. A quote reserves nothing."
    )
    rejections = QuoteRejection(many=True, help_text="The first line with each cause, up to ten.")


class QuotesView(TenantView):
    @extend_schema("createQuote", request=QuoteRequest, responses=list_of(QuoteSerializer))
    def post(self, request: Request) -> Response:
        """Estimate a file's cost and finish in each tier, holding nothing.

        It measures a sample of the lines, so for a large file even the worst cost is an estimate.
        """
        quotes = quote(self.tenant, **validated(QuoteRequest, request.data))
        return list_response(QuoteSerializer(quotes, many=True).data)
