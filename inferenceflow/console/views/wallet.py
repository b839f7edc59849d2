"""The tenant's money: balances, usage, the ledger and card top-ups."""

from datetime import timedelta

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse, HttpResponseRedirect
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone

from billing.cards import checkout
from billing.errors import DomainError
from billing.models import Posting, TopUp
from billing.money import parse_usd
from inferenceflow.console import content_security
from inferenceflow.console.access import CustomerRequest, customer_page, form_digest
from inferenceflow.console.paging import newest_first
from inferenceflow.console.plots import UsagePlot
from scheduling.jobs.queries import jobs_of
from scheduling.jobs.usage import usage_by

USAGE_DAYS = 30


@customer_page("GET")
def wallet(request: CustomerRequest) -> HttpResponse:
    tenant, kind = request.customer.tenant, request.GET.get("kind", "")
    until = timezone.now().date() + timedelta(days=1)
    since = until - timedelta(days=USAGE_DAYS)
    usage = usage_by(["day", "model"], since=since, until=until, tenant_id=tenant.pk)
    postings = Posting.objects.filter(wallet=tenant.pk).select_related("hold")
    if kind in Posting.Kind.values:
        postings = postings.filter(kind=kind)
    paid = request.GET.get("top_up")
    page = newest_first(request, postings)
    references = [posting.hold.reference for posting in page.rows if posting.hold]
    batches = jobs_of(tenant).filter(public_id__in=references)
    context = {
        "wallet": tenant.wallet,
        "top_up": checkout.get_top_up(tenant, paid) if paid else None,
        "takes_cards": settings.STRIPE_ENABLED,
        "plot": UsagePlot.of(usage, since=since, days=USAGE_DAYS),
        "page": page,
        "batch_ids": set(batches.values_list("public_id", flat=True)),
        "kinds": Posting.Kind.choices,
        "kind": kind,
    }
    response = render(request, "console/wallet.html", context)
    if settings.STRIPE_ENABLED:
        response[content_security.HEADER] = content_security.PAYMENT
    return response


@customer_page("POST")
def top_up(request: CustomerRequest) -> HttpResponse:
    page = request.build_absolute_uri(reverse("console:wallet"))
    try:
        amount = parse_usd(request.POST.get("amount", ""))
        public_id = f"topup_{form_digest(request, amount)[:24]}"
        back = f"{page}?top_up={public_id}"
        opened = checkout.open_top_up(
            request.customer.tenant, amount, success_url=back, cancel_url=page, public_id=public_id
        )
    except DomainError as error:
        messages.error(request, str(error))
        return redirect("console:wallet")
    return HttpResponseRedirect(opened.url if opened.status == TopUp.Status.OPEN else back)
