"""Creating leases for picked requests, and sending them. The caller holds the model's lock."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import msgspec
from django.db import connection
from django.db.models import prefetch_related_objects

from billing.models import Tenant
from scheduling.bulk import array_of
from scheduling.dispatcher import requeueing
from scheduling.dispatcher.image_leases import send_with_images
from scheduling.dispatcher.lease_renewal import lease_duration
from scheduling.dispatcher.picking import Pick
from scheduling.fleet.broker import RefusedOrderError, WorkerBroker
from scheduling.models import Job, Lease, PromptPrefix, Worker
from scheduling.policy.lease_budget import split_by_bytes
from workers import messages
from workers.messages import Feature

logger = logging.getLogger(__name__)

_CLAIM = """
    UPDATE scheduling_request AS request
    SET lease_id = claim.lease_id, epoch = request.epoch + 1
    FROM unnest(%s::bigint[], %s::bigint[]) WITH ORDINALITY AS claim (id, lease_id, position)
    WHERE request.id = claim.id
    RETURNING claim.position, claim.lease_id, request.id, request.epoch, request.input_tokens,
        request.body, request.token_ids, request.shared_prefix_id
"""


class OutgoingLease(NamedTuple):
    worker: Worker
    lease: messages.Lease
    job: Job


class _Claimed(NamedTuple):
    position: int
    lease_id: int
    id: int
    epoch: int
    input_tokens: int
    body: str
    token_ids: bytes | None
    prefix_id: int | None


def claim(
    picks: Sequence[Pick], jobs: Mapping[int, Job], workers: Mapping[int, Worker], now: datetime
) -> list[OutgoingLease]:
    """Put the picked requests into new leases, and return the messages to send.

    Each request's epoch rises, which fences its earlier leases. The caller holds the jobs' locks.
    """
    picks = [
        Pick(grant, requests[part])
        for grant, requests in picks
        for part in split_by_bytes([request.size_bytes for request in requests])
    ]
    if not picks:
        return []
    leases = Lease.objects.bulk_create(
        Lease(
            worker_id=grant.worker_id,
            generation=workers[grant.worker_id].generation,
            job_id=grant.job_id,
            priority=grant.priority,
            created_at=now,
            expires_at=now + lease_duration(),
            last_prefix=requests[-1].prefix,
        )
        for grant, requests in picks
    )
    claimed = _attach(leases, picks)
    tenants = Tenant.objects.filter(pk__in={job.tenant_id for job in jobs.values()})
    salts = dict(tenants.values_list("pk", "cache_salt"))
    with_ids = [lease for lease in leases if Feature.TOKEN_IDS in workers[lease.worker_id].features]
    used = {row.prefix_id for lease in with_ids for row in claimed[lease.pk]}
    stored = PromptPrefix.objects.filter(pk__in=used).values_list("pk", "token_ids")
    prefixes = {key: bytes(token_ids) for key, token_ids in stored}
    prefetch_related_objects([j for j in jobs.values() if j.adapter_id], "adapter__served_model")
    outgoing = []
    for lease in leases:
        worker, job, rows = workers[lease.worker_id], jobs[lease.job_id], claimed[lease.pk]
        message = _message(lease, worker, job, salts[job.tenant_id], rows)
        if Feature.TOKEN_IDS in worker.features:
            message = _with_token_ids(message, rows, prefixes)
        outgoing.append(OutgoingLease(worker, message, job))
    return outgoing


def send(outgoing: Sequence[OutgoingLease], broker: WorkerBroker) -> None:
    """Send leases, after the commit so that each result finds its lease. A lost one expires."""
    if with_images := [(j.pk, w.address, lease) for w, lease, j in outgoing if j.has_images]:
        send_with_images(with_images, broker)
    for worker, lease, _ in (each for each in outgoing if not each.job.has_images):
        ids = {"job": lease.job, "lease": lease.id, "worker": worker.name}
        try:
            broker.send(worker.address, lease)
        except RefusedOrderError:
            logger.exception("a lease could not be sent", extra=ids)
            requeueing.requeue_as_lost([lease.id], requeueing.UNSENT)
        else:
            logger.info("leased %d request(s)", len(lease.requests), extra=ids)


def _attach(leases: Sequence[Lease], picks: Sequence[Pick]) -> dict[int, list[_Claimed]]:
    ids = [request.id for pick in picks for request in pick.requests]
    lease_ids = [lease.pk for lease, p in zip(leases, picks, strict=True) for _ in p.requests]
    claimed = defaultdict(list)
    with connection.cursor() as cursor:
        cursor.execute(_CLAIM, [array_of(ids), array_of(lease_ids)])
        for row in map(_Claimed._make, sorted(cursor.fetchall())):
            claimed[row.lease_id].append(row)
    return claimed


def _message(
    lease: Lease, worker: Worker, job: Job, cache_salt: str, rows: Sequence[_Claimed]
) -> messages.Lease:
    needs_text = messages.TEXTLESS_FEATURES.get(job.endpoint) not in worker.features
    requests = []
    for row in rows:
        body = msgspec.Raw(row.body)
        if row.token_ids and not needs_text:
            body = messages.without_prompt_text(body)
        requests.append(messages.LeasedRequest(row.id, row.epoch, row.input_tokens, body))
    return messages.Lease(
        boot_id=worker.boot_id,
        id=lease.pk,
        job=job.public_id,
        endpoint=job.endpoint,
        priority=messages.Priority(lease.priority),
        cache_salt=cache_salt,
        requests=requests,
        adapter=job.adapter.spec if job.adapter else msgspec.UNSET,
    )


def _with_token_ids(
    message: messages.Lease, rows: Sequence[_Claimed], prefixes: Mapping[int, bytes]
) -> messages.Lease:
    return msgspec.structs.replace(
        message,
        token_ids={row.id: (row.token_ids, row.prefix_id) for row in rows if row.token_ids},
        prefixes={row.prefix_id: prefixes[row.prefix_id] for row in rows if row.prefix_id},
    )
