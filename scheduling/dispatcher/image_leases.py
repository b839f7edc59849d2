"""Sending leases whose requests have images. Threads do it, so no pass waits for the storage."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import msgspec
from django.conf import settings

from scheduling.fleet.broker import WorkerBroker
from scheduling.media.packs import Location, locate, read_as_data_urls
from workers.messages import Address, Lease

logger = logging.getLogger(__name__)

_THREADS = ThreadPoolExecutor(4, "images")  # Each has one lease in memory.
_unsent: set[Future[None]] = set()


class _ImageUrl(msgspec.Struct):
    url: str


class _Part(msgspec.Struct):
    image_url: _ImageUrl | None = None


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None


class _Chat(msgspec.Struct):
    messages: list[_Message] = []


_chat_decoder = msgspec.json.Decoder(_Chat)


def send_with_images(leases: Sequence[tuple[int, Address, Lease]], broker: WorkerBroker) -> None:
    """Start to send leases, each given with its job's id. One that is not sent expires."""
    urls = {lease.id: _urls_in(lease) for *_, lease in leases}
    by_job = defaultdict[int, set[str]](set)
    for job_id, _, lease in leases:
        by_job[job_id] |= urls[lease.id]
    stored, expires_at = locate(by_job), time.monotonic() + settings.LEASE_SECONDS
    for job_id, address, lease in leases:
        locations = {u: stored[job_id, u] for u in urls[lease.id] if (job_id, u) in stored}
        future = _THREADS.submit(_send, broker, address, lease, locations, expires_at)
        _unsent.add(future)
        future.add_done_callback(_unsent.discard)


def wait_until_sent() -> None:
    wait(_unsent.copy())


def _urls_in(lease: Lease) -> set[str]:
    messages = (
        m for request in lease.requests for m in _chat_decoder.decode(request.body).messages
    )
    parts = (part for each in messages if isinstance(each.content, list) for part in each.content)
    return {part.image_url.url for part in parts if part.image_url}


def _send(
    broker: WorkerBroker,
    address: Address,
    lease: Lease,
    locations: Mapping[str, Location],
    expires_at: float,
) -> None:
    if time.monotonic() > expires_at:
        return
    ids = {"job": lease.job, "lease": lease.id, "worker": address.worker}
    try:
        broker.send(address, msgspec.structs.replace(lease, images=read_as_data_urls(locations)))
    except Exception:
        logger.exception("a lease with images could not be sent, and will expire", extra=ids)
    else:
        logger.info("leased %d request(s)", len(lease.requests), extra=ids)
