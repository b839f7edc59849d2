"""Runs the ledger's reconciliation, stores its result, and reports any mismatch."""

import logging
from collections.abc import Callable
from datetime import timedelta

from django.conf import settings
from django.http import HttpRequest
from django.utils import timezone

from inferenceflow.models import BookCheck
from scheduling.jobs.reconciliation import reconcile, reconcile_in_pages

logger = logging.getLogger(__name__)

_KEPT_MISMATCHES = 100


def reconcile_and_record(find_mismatches: Callable[[], list[str]] = reconcile) -> list[str]:
    checked_at, mismatches = timezone.now(), find_mismatches()
    result = {
        "checked_at": checked_at,
        "mismatch_count": len(mismatches),
        "mismatches": mismatches[:_KEPT_MISMATCHES],
    }
    BookCheck.objects.update_or_create(pk=BookCheck.ONLY, defaults=result)
    return mismatches


def reconcile_if_due() -> None:
    fresh = timezone.now() - timedelta(seconds=settings.RECONCILE_SECONDS)
    if BookCheck.objects.filter(checked_at__gt=fresh).exists():
        return
    if found := reconcile_and_record(reconcile_in_pages):
        logger.critical("THE BOOKS DO NOT BALANCE: %d figure(s) differ. %s", len(found), found[0])


def mismatch_banner(request: HttpRequest) -> dict[str, object]:
    """Context processor for the admin's banner. The query is lazy, so only operators run it."""
    return {"failed_reconciliation": BookCheck.objects.filter(mismatch_count__gt=0).first}
