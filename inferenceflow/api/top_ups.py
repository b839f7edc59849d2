from typing import Any

from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.views.decorators.http import require_safe
from drf_spectacular.utils import OpenApiExample, extend_schema, extend_schema_serializer
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from billing.cards import checkout, events
from billing.models import TopUp
from inferenceflow.api.base import BoundedView, TenantView
from inferenceflow.api.fields import Constant, UnixTime, Usd, validated
from inferenceflow.api.paging import PageQuery, list_of, list_response, page_of


class TopUpSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="public_id", help_text="The top-up's id.")
    object = Constant("top_up")
    amount_micro_usd = serializers.IntegerField(help_text="The amount to pay, and to be credited.")
    status = serializers.ChoiceField(
        TopUp.Status.values,
        help_text="Only `paid` is credited. `mismatched` was paid, but not as asked: tell the "
        "operator.",
    )
    url = serializers.CharField(help_text="The card processor's page on which to pay.")
    created_at = UnixTime(help_text="When it was opened.")


@extend_schema_serializer(examples=[OpenApiExample("$25", {"amount_usd": "25"})])
class TopUpRequest(serializers.Serializer[Any]):
    amount_usd = Usd(help_text="In dollars, in whole cents from 0.50.")
    success_url = serializers.URLField(
        default=None,
        allow_null=True,
        help_text="Where the browser goes after paying. By default, a page of this service.",
    )
    cancel_url = serializers.URLField(
        default=None,
        allow_null=True,
        help_text="Where it goes without paying. By default, the same page.",
    )


class TopUpsView(TenantView):
    @extend_schema("listTopUps", parameters=[PageQuery], responses=list_of(TopUpSerializer))
    def get(self, request: Request) -> Response:
        """List card payments."""
        query = validated(PageQuery, request.query_params)
        page, has_more = page_of(checkout.top_ups_of(self.tenant), self.tenant, **query)
        return list_response(TopUpSerializer(page, many=True).data, has_more=has_more)

    @extend_schema("createTopUp", request=TopUpRequest, responses=TopUpSerializer)
    def post(self, request: Request) -> Response:
        """Open a page on which to pay by card, if the service takes cards."""
        body = validated(TopUpRequest, request.data)
        our_page = request.build_absolute_uri(reverse("stripe-return"))
        top_up = checkout.open_top_up(
            self.tenant,
            body["amount_usd"],
            success_url=body["success_url"] or our_page,
            cancel_url=body["cancel_url"] or our_page,
        )
        return Response(TopUpSerializer(top_up).data)


class TopUpView(TenantView):
    @extend_schema("retrieveTopUp", responses=TopUpSerializer)
    def get(self, request: Request, top_up_id: str) -> Response:
        """Get a card payment."""
        return Response(TopUpSerializer(checkout.get_top_up(self.tenant, top_up_id)).data)


class StripeEventsView(BoundedView):
    authentication_classes = []  # The signature stands in for a key.

    @extend_schema(exclude=True)
    def post(self, request: Request) -> Response:
        events.receive_event(request.body, request.headers.get("Stripe-Signature", ""))
        return Response({"received": True})


@require_safe
def return_page(request: HttpRequest) -> HttpResponse:
    text = "You may close this page. If you paid, the credit appears once Stripe confirms it.\n"
    return HttpResponse(text, content_type="text/plain; charset=utf-8")
