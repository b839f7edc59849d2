from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from billing.models import Posting, Wallet
from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import Constant, OneOf, UnixTime, validated
from inferenceflow.api.paging import (
    LIMIT_HELP,
    ORDER_HELP,
    PageQuery,
    list_of,
    list_response,
    page_after,
)
from scheduling.models import Job


class WalletSerializer(serializers.Serializer[Wallet]):
    object = Constant("wallet")
    available_micro_usd = serializers.IntegerField(help_text="Credit that new batches can use.")
    held_micro_usd = serializers.IntegerField(
        help_text="Credit set aside for unfinished batches. What they do not use comes back."
    )
    debt_micro_usd = serializers.IntegerField(
        help_text="Owed after a card refund or dispute. New credit repays it first."
    )


class LedgerEntry(serializers.Serializer[Any]):
    """One movement of money. The changes of all entries add up to the wallet's three amounts."""

    id = serializers.CharField(source="source", help_text="The entry's id.")
    object = Constant("ledger_entry")
    created_at = UnixTime(help_text="When the money moved.")
    kind = serializers.ChoiceField(
        Posting.Kind.values,
        help_text="A `credit` adds money, and a `reversal` takes back a card payment. A `hold` "
        "sets money aside for a batch, a `capture` charges it, and a `release` gives "
        "back the rest. A `refund` is for a late batch.",
    )
    amount_micro_usd = serializers.IntegerField(help_text="The amount moved, always above 0.")
    available_change_micro_usd = serializers.IntegerField(
        source="available_change", help_text="The change to the available credit."
    )
    held_change_micro_usd = serializers.IntegerField(
        source="held_change", help_text="The change to the held credit."
    )
    debt_change_micro_usd = serializers.IntegerField(
        source="debt_change", help_text="The change to the debt."
    )
    batch_id = serializers.SerializerMethodField(
        help_text="The batch that it was for. Null for single requests."
    )
    memo = serializers.CharField(help_text="The reason, if one was given.")

    def get_batch_id(self, posting: Posting) -> str | None:
        reference = posting.hold.reference if posting.hold else None
        return None if reference and reference.startswith(Job.ROLLING_PREFIX) else reference


class LedgerQuery(PageQuery):
    limit = serializers.IntegerField(default=100, min_value=1, max_value=1000, help_text=LIMIT_HELP)
    order = OneOf(["asc", "desc"], default="desc", help_text=ORDER_HELP)
    kind = OneOf(Posting.Kind.values, required=False, help_text="Only entries of this kind.")
    batch_id = serializers.CharField(
        required=False, max_length=100, help_text="Only this batch's entries."
    )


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
