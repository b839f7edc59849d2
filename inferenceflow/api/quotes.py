from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inferenceflow.api.base import TenantView
from inferenceflow.api.batches import PredictionSerializer
from inferenceflow.api.fields import Constant, Endpoint, validated
from inferenceflow.api.paging import list_of, list_response
from scheduling.intake.quotes import quote


class QuoteRequest(serializers.Serializer[Any]):
    input_file_id = serializers.CharField(max_length=100)
    endpoint = Endpoint()


class QuoteRejection(serializers.Serializer[Any]):
    """Why a sampled line would be rejected, as the error file would say it."""

    line = serializers.IntegerField()
    code = serializers.CharField()
    param = serializers.CharField(allow_null=True)
    message = serializers.CharField()


class QuoteSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="completion_window")
    object = Constant("quote")
    completion_window = serializers.CharField()
    likely_cost_micro_usd = serializers.IntegerField()
    worst_cost_micro_usd = serializers.IntegerField()
    prediction = PredictionSerializer(allow_null=True)
    strict_available = serializers.BooleanField()
    rejections = QuoteRejection(many=True, help_text="The first line with each cause, up to ten.")


class QuotesView(TenantView):
    @extend_schema("createQuote", request=QuoteRequest, responses=list_of(QuoteSerializer))
    def post(self, request: Request) -> Response:
        """Estimate a file's cost and finish in each tier, holding nothing."""
        quotes = quote(self.tenant, **validated(QuoteRequest, request.data))
        return list_response(QuoteSerializer(quotes, many=True).data)
