from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from billing.models import Posting, Wallet
from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import Constant, OneOf, UnixTime, validated
from inferenceflow.api.paging import PageQuery, list_of, list_response, page_after


class WalletSerializer(serializers.Serializer[Wallet]):
    object = Constant("wallet")
    available_micro_usd = serializers.IntegerField()
    held_micro_usd = serializers.IntegerField()
    debt_micro_usd = serializers.IntegerField()


class LedgerEntry(serializers.Serializer[Any]):
    """One movement of money. The changes of all entries add up to the wallet's three amounts."""

    id = serializers.CharField(source="source")
    object = Constant("ledger_entry")
    created_at = UnixTime()
    kind = serializers.ChoiceField(Posting.Kind.values)
    amount_micro_usd = serializers.IntegerField()
    available_change_micro_usd = serializers.IntegerField(source="available_change")
    held_change_micro_usd = serializers.IntegerField(source="held_change")
    debt_change_micro_usd = serializers.IntegerField(source="debt_change")
    batch_id = serializers.CharField(source="hold.reference", allow_null=True)
    memo = serializers.CharField()


class LedgerQuery(PageQuery):
    limit = serializers.IntegerField(default=100, min_value=1, max_value=1000)
    order = OneOf(["asc", "desc"], default="desc")
    kind = OneOf(Posting.Kind.values, required=False)
    batch_id = serializers.CharField(required=False, max_length=100)


class WalletView(TenantView):
    @extend_schema("retrieveWallet", responses=WalletSerializer)
    def get(self, request: Request) -> Response:
        """Get the credit that is available, held and owed."""
        return Response(WalletSerializer(self.tenant.wallet).data)


class LedgerView(TenantView):
    @extend_schema("listLedger", parameters=[LedgerQuery], responses=list_of(LedgerEntry))
    def get(self, request: Request) -> Response:
        """List every movement of the wallet's money."""
        query = validated(LedgerQuery, request.query_params)
        postings = chosen = Posting.objects.filter(wallet=self.tenant.pk).select_related("hold")
        if kind := query.pop("kind", None):
            chosen = chosen.filter(kind=kind)
        if batch_id := query.pop("batch_id", None):
            chosen = chosen.filter(hold__reference=batch_id)
        page, has_more = page_after(chosen, postings.filter(source=query["after"]), **query)
        return list_response(LedgerEntry(page, many=True).data, has_more=has_more)
