"""Taking in a single request: it is checked as a line is, funded, and queued in a rolling job."""

import json
import secrets
from contextlib import closing
from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import F, Sum
from django.utils import timezone

from billing.errors import BusyError, DomainError, LimitReachedError, UnavailableError
from scheduling import notify
from scheduling.backlog.leases import in_flight
from scheduling.catalog.served_models import get_model
from scheduling.fleet.pools import pooled_workers_of
from scheduling.fleet.workers import TAKES_IMAGES, live_workers, ready_workers
from scheduling.forecasting.pools.calls import load_refusal, no_room_for_flex
from scheduling.intake.loading import CountedLine, pack_requests
from scheduling.intake.submission import MIN_JOB_LIFETIME, SDK_RETRY_PERIOD
from scheduling.intake.token_counter import CountedRequest
from scheduling.jobs.queries import (
    IMAGES_NEED_NEWER_WORKER,
    NEEDS_NEWER_WORKER,
    NO_WORKER_FOR_ADAPTER,
)
from scheduling.locks import Lock, lock
from scheduling.media.packs import Pack
from scheduling.models import Job, ModelRevision, Request, ServedModel, SingleRequest
from scheduling.singles import counting, gathering, retries
from scheduling.singles.calls import LONGEST_WAIT, Call
from scheduling.singles.gathering import Terms


def submit(call: Call) -> SingleRequest:
    """Queue the call's request, or return the one that it made before. A refusal is free."""
    model = get_model(call.model)
    revision, adapter = model.current_revision, model.current_adapter
    with closing(Pack(call.api_key.tenant)) as pack:
        counted = counting.count(call, revision, adapter, pack)
        with pack.writing():
            return _queue(call, revision, counted, Terms.of(call, counted, adapter), pack)


def _queue(
    call: Call, revision: ModelRevision, counted: CountedRequest, terms: Terms, pack: Pack
) -> SingleRequest:
    # Raised last: a retry needs no room for its answer, and no credit is the more lasting cause.
    refusal = _backlog_refusal(call) if call.background else _room_refusal(call, revision, terms)
    try:
        with transaction.atomic():
            lock(Lock.SINGLE_REQUESTS, call.api_key.tenant_id)
            if earlier := retries.take_over(call):
                return earlier
            now = timezone.now()
            job = gathering.lock_job_for(call, revision, terms, now)
            gathering.add_request(job, counted, now)
            gathering.hold_credit(job, counted.worst)
            if refusal:
                raise refusal
            pack.attach_to(job)
            # The dispatcher soon returns to a job with a backlog, so that needs no wake-up.
            if job.is_waited_for or job.open_requests == 1:
                notify.wake_dispatcher()
            return _store(call, job, revision, counted, now, terms.window)
    except (BusyError, UnavailableError):
        retries.note_unanswered(call)
        raise


def _backlog_refusal(call: Call) -> DomainError | None:
    running = Job.objects.filter(tenant=call.api_key.tenant_id, status=Job.Status.IN_PROGRESS)
    unfinished = Sum(F("total_requests") - F("answered_requests") - F("failed_requests"), default=0)
    limit = settings.MAX_BACKGROUND_RESPONSES
    if running.filter(kind=Job.Kind.BACKGROUND).aggregate(count=unfinished)["count"] < limit:
        return None
    return LimitReachedError(
        f"A tenant has at most {limit:,} unfinished background responses: wait, or cancel some.",
        code="too_many_background_responses",
    )


def _room_refusal(call: Call, revision: ModelRevision, terms: Terms) -> DomainError | None:
    """Why a call that waits cannot run now. A worker of any revision counts, as it may move."""
    model = revision.served_model
    slots = sum(ready_workers().filter(served_model=model).values_list("slots", flat=True))
    if not slots and pooled_workers_of(model, timezone.now()).exists():
        return _paused_refusal(call) or load_refusal(model, wait=LONGEST_WAIT, flex=call.flex)
    if not slots:
        message = f"No worker is ready for {model}: try later, or send a batch, which can wait."
        if live_workers().filter(served_model=model, is_outdated=True).exists():
            message = NEEDS_NEWER_WORKER
        return UnavailableError(message, code="no_worker")
    if adapter := terms.adapter:
        workers = ready_workers().filter(served_model=model)
        if not any(w.takes_adapter(adapter) or w.would_reload_for(adapter) for w in workers):
            return UnavailableError(NO_WORKER_FOR_ADAPTER, code="no_worker")
    if terms.has_images and not ready_workers().filter(TAKES_IMAGES, served_model=model).exists():
        return UnavailableError(IMAGES_NEED_NEWER_WORKER, code="no_worker")
    if refusal := _paused_refusal(call):
        return refusal
    if call.flex and _leased_to_others(model) >= slots:
        return no_room_for_flex(model)
    return None


def _paused_refusal(call: Call) -> DomainError | None:
    if call.api_key.tenant.max_concurrent_requests != 0:
        return None
    message = "The operator has paused this tenant: its concurrency limit is 0."
    return LimitReachedError(message, code="no_capacity")


def _leased_to_others(model: ServedModel) -> int:
    """How many leased requests are not flex calls."""
    by_job = in_flight(model).by_job
    others = Job.objects.filter(pk__in=by_job).exclude(kind=Job.Kind.FLEX)
    return sum(by_job[pk] for pk in others.values_list("pk", flat=True))


def _store(
    call: Call,
    job: Job,
    revision: ModelRevision,
    counted: CountedRequest,
    now: datetime,
    window: timedelta,
) -> SingleRequest:
    prefix = "resp" if call.endpoint == Job.Endpoint.RESPONSES else "req"
    public_id = f"{prefix}_{secrets.token_hex(16)}"
    line = CountedLine(job.total_requests, json.dumps(public_id), counted)
    (row,) = pack_requests(job.pk, revision, [line]).rows
    # With no sort key, requests run in the order of their arrival.
    request = Request.objects.create(**row._replace(prefix=b"", digest=None)._asdict())
    return SingleRequest.objects.create(
        public_id=public_id,
        tenant_id=job.tenant_id,
        job=job,
        line=line.number,
        request_id=request.pk,
        echoed=call.echoed,
        idempotency_key=call.idempotency_key,
        digest=call.digest,
        retry_count=call.retry_count or 0,
        created_at=now,
        deadline_at=now + window,
        expires_at=now + (max(window, MIN_JOB_LIFETIME) if call.background else LONGEST_WAIT),
        keep_for=timedelta(days=settings.RETENTION_DAYS) if call.store else SDK_RETRY_PERIOD,
    )
