"""Recognising a repeated call, by its idempotency key or as an SDK's automatic retry."""

from datetime import timedelta

from django.db.models import Q, QuerySet
from django.utils import timezone

from billing.errors import ConflictError
from scheduling.intake.submission import SDK_RETRY_PERIOD
from scheduling.models import SingleRequest, UnansweredCall
from scheduling.singles.calls import Call

Status = SingleRequest.Status

_BACKOFF = timedelta(seconds=10)  # The SDK pauses for at most 8 seconds before a retry.
_UNANSWERED = (Status.FAILED, Status.CANCELLED)


def take_over(call: Call) -> SingleRequest | None:
    """The request that this call already made, if any. The caller holds the tenant's lock.

    A call that waits runs anew if its earlier request ended with no answer, since that was free.
    """
    single = _by_key(call) if call.idempotency_key else _by_body(call)
    if single:
        single.calls += 1
        single.retry_count = call.retry_count or 0
        single.save(update_fields=["calls", "retry_count"])
    return single


def note_unanswered(call: Call) -> None:
    """Record that the call ended with no answer, so that its retry counts as a new call."""
    if call.retry_count is not None and not call.idempotency_key:
        fields = {"api_key": call.api_key, "digest": call.digest, "retry_count": call.retry_count}
        UnansweredCall.objects.create(**fields)


def forget_unanswered() -> None:
    UnansweredCall.objects.filter(created_at__lt=timezone.now() - _BACKOFF).delete()


def _singles(call: Call) -> QuerySet[SingleRequest]:
    singles = SingleRequest.objects.filter(tenant=call.api_key.tenant_id)
    return singles.select_related("job").select_for_update(of=["self"])


def _by_key(call: Call) -> SingleRequest | None:
    single = _singles(call).filter(idempotency_key=call.idempotency_key).first()
    if single and bytes(single.digest) != call.digest:
        raise ConflictError(
            "This Idempotency-Key was sent with another body: use a new key.",
            code="idempotency_key_reused",
        )
    if single and single.status in _UNANSWERED and not call.background:
        single.idempotency_key = ""
        single.save(update_fields=["idempotency_key"])
        return None
    return single


def _by_body(call: Call) -> SingleRequest | None:
    """An equal call's request that no retry with this count has taken, an unsent one first."""
    if not call.retry_count or _follows_no_answer(call, call.retry_count - 1):
        return None
    equal = _singles(call).filter(
        digest=call.digest,
        job__api_key=call.api_key,
        retry_count__lt=call.retry_count,
        created_at__gte=timezone.now() - SDK_RETRY_PERIOD,
    )
    if call.background:
        return equal.last()
    equal = equal.exclude(status__in=_UNANSWERED).alias(was_sent=Q(status=Status.ANSWERED))
    return equal.order_by("was_sent", "-pk").first()


def _follows_no_answer(call: Call, retry_count: int) -> bool:
    recent = UnansweredCall.objects.filter(created_at__gte=timezone.now() - _BACKOFF)
    earlier = recent.filter(api_key=call.api_key, digest=call.digest, retry_count=retry_count)
    deleted, _ = UnansweredCall.objects.filter(pk__in=earlier[:1]).delete()
    return bool(deleted)
