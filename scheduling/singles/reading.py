"""Reading a single request's state and outcome."""

from django.db.models import F
from django.utils import timezone

from billing.errors import NotFoundError
from billing.models import Tenant
from scheduling.models import Job, Outcome, Request, SingleRequest

Status = SingleRequest.Status


def get_response(tenant: Tenant, public_id: str) -> SingleRequest:
    responses = SingleRequest.objects.filter(tenant=tenant, job__endpoint=Job.Endpoint.RESPONSES)
    found = responses.select_related("job").filter(public_id=public_id)
    single = found.first() if public_id.isprintable() else None
    if single is None:
        raise NotFoundError(f"There is no response {public_id[:80]!r}.", code="response_not_found")
    return single


def outcome_of(single: SingleRequest) -> Outcome | None:
    """The request's outcome, or None if it has none yet or was deleted."""
    outcome = Outcome.objects.filter(job=single.job_id, line=single.line).first()
    return outcome if outcome and outcome.body else None


def take_outcome(single: SingleRequest) -> Outcome | None:
    """The outcome for a call that waits. An answer then counts as sent, and is never refunded."""
    unsent = SingleRequest.objects.filter(pk=single.pk, status=Status.UNSENT)
    unsent.update(status=Status.ANSWERED, expires_at=timezone.now() + F("keep_for"))
    return outcome_of(single)


def is_leased(single: SingleRequest) -> bool:
    return Request.objects.filter(pk=single.request_id, lease__isnull=False).exists()
