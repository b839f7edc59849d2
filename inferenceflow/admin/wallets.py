"""Admin pages for wallets, postings, holds and top-ups."""

import uuid

from django import forms
from django.contrib import admin, messages
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from unfold.paginator import InfinitePaginator

from billing import ledger
from billing.errors import ConflictError, DomainError
from billing.models import Hold, Posting, TopUp, Wallet
from billing.money import format_usd
from inferenceflow.admin.base import RecordAdmin, is_confirmed, usd
from inferenceflow.admin.fields import TextField, UsdField


class CreditForm(forms.Form):
    amount = UsdField(label="Amount (USD)", help_text="Credit cannot be undone.")
    reason = TextField(max_length=500, help_text="The tenant sees it, with your user name.")
    # Part of the posting's source, so that a form that is sent twice credits once.
    token = forms.UUIDField(initial=uuid.uuid4, widget=forms.HiddenInput)


@admin.register(Wallet)
class WalletAdmin(RecordAdmin):
    empty_hint = "Each tenant has one: add a tenant first."
    fields = list_display = ("tenant", "available", "held", "debt")
    search_fields = ("tenant__name",)
    ordering = ("tenant__name",)
    actions = ("credit",)

    available = usd("available_micro_usd", "available")
    held = usd("held_micro_usd", "held")
    debt = usd("debt_micro_usd", "debt")

    @admin.action(description="Credit the selected wallets", permissions=["act"])
    def credit(self, request: HttpRequest, selection: QuerySet[Wallet]) -> HttpResponse | None:
        wallets = list(selection.order_by("pk"))  # The order in which wallets are locked.
        form = CreditForm(request.POST if is_confirmed(request) else None)
        if form.is_valid():
            try:
                self._credit(request, wallets, **form.cleaned_data)
                return None
            except ConflictError:
                form.add_error(None, "This form has credited another amount already: start again.")
            except DomainError as error:
                form.add_error("amount", str(error))
        title = "Credit each of these wallets" if len(wallets) > 1 else "Credit this wallet"
        return self.confirmation(request, wallets, form=form, title=title, button="Credit")

    def _credit(
        self,
        request: HttpRequest,
        wallets: list[Wallet],
        *,
        amount: int,
        reason: str,
        token: uuid.UUID,
    ) -> None:
        memo = f"{reason} (by {request.user.get_username()})"
        with transaction.atomic():
            for wallet in wallets:
                ledger.credit(wallet.pk, amount, source=f"admin:{token}:{wallet.pk}", memo=memo)
        names = ", ".join(wallet.tenant.name for wallet in wallets)
        self.message_user(request, f"Credited {format_usd(amount)} to {names}.", messages.SUCCESS)


@admin.register(Posting)
class PostingAdmin(RecordAdmin):
    empty_hint = "Every movement of money appears here. Credit a wallet to see the first."
    list_display = ("created_at", "wallet", "kind", "amount", "memo", "source")
    fields = (*list_display, "hold", "available", "held", "debt")
    list_select_related = ("wallet__tenant",)
    list_filter = ("kind",)
    search_fields = ("wallet__tenant__name", "source", "memo")
    # A request may have a posting of its own, so there can be too many to count.
    paginator = InfinitePaginator
    show_full_result_count = False

    amount = usd("amount_micro_usd", "amount")
    available = usd("available_change", "change to available")
    held = usd("held_change", "change to held")
    debt = usd("debt_change", "change to debt")


@admin.register(Hold)
class HoldAdmin(RecordAdmin):
    empty_hint = "A job sets credit aside when it is admitted."
    fields = list_display = ("reference", "wallet", "held", "captured", "refunded", "closed_at")
    list_select_related = ("wallet__tenant",)
    list_filter = (("closed_at", admin.EmptyFieldListFilter),)
    search_fields = ("wallet__tenant__name", "reference")

    held = usd("held_micro_usd", "held")
    captured = usd("captured_micro_usd", "captured")
    refunded = usd("refunded_micro_usd", "refunded")


@admin.register(TopUp)
class TopUpAdmin(RecordAdmin):
    empty_hint = "With `STRIPE_ENABLED`, tenants can add credit by card."
    list_display = ("public_id", "tenant", "amount", "status", "created_at")
    fields = (*list_display, "session_id", "payment_intent", "livemode")
    list_filter = ("status",)
    search_fields = ("public_id", "tenant__name", "session_id", "payment_intent")

    amount = usd("amount_micro_usd", "amount")
