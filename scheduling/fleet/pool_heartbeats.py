"""Recording pooled workers' heartbeats, and sending each the placement that is stored for it."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import datetime
from typing import cast

import msgspec
from django.db import transaction

from scheduling.fleet.broker import WorkerBroker
from scheduling.fleet.pools import Failure, failures_of
from scheduling.models import Host, ModelLoad, PooledWorker, ServedModel, Worker
from scheduling.models.catalog import base_models
from workers import pool_messages
from workers.messages import WORKER_NAME
from workers.pool_messages import Placement, PoolHeartbeat, PoolOrder, PoolState, Refusal

logger = logging.getLogger(__name__)

_ORDERS_KEPT = 5
_ORDER_SECONDS = 60
_HOLDING = (PoolState.LOADING, PoolState.READY, PoolState.DRAINING)
_RECORDED = (
    *("boot_id", "replaced_boot_id", "offers", "gpus", "state", "model", "order_taken", "loads"),
    *("loading_at", "ready_at", "failures", "started_at", "last_seen_at"),
)
# A heartbeat says all that the earlier ones did. An oversized one never leaves Redis.
_TAKE_NEWEST = """
local newest = redis.call('LINDEX', KEYS[1], 0)
redis.call('UNLINK', KEYS[1])
return newest and #newest <= tonumber(ARGV[1]) and newest or ''
"""


def answer_pooled_workers(
    broker: WorkerBroker,
    hosts: Collection[Host],
    now: datetime,
    unknown_model: Callable[[str], str],
) -> None:
    """Record each pooled worker's newest heartbeat, and answer it if it is behind or refused."""
    heartbeats = dict(_take_heartbeats(broker))
    if not heartbeats:
        return
    models = {model.name: model for model in base_models()}
    host_of = {name: host for host in hosts for name in host.worker_names}
    for name, heartbeat in heartbeats.items():
        offered, host = [offer.model for offer in heartbeat.offers], host_of.get(name)
        if unknown := [model for model in offered if model not in models]:
            refusal = unknown_model(unknown[0])
        elif host and not set(offered) <= set(host.model_names):
            refusal = f"{name} may load only {', '.join(host.model_names)}: add the host again."
        elif worker := _record(name, heartbeat, models, host, now):
            if worker.planned_at and heartbeat.order != worker.order:
                send_placement(broker, worker)
            continue
        else:
            refusal = f"Another worker has since started as {name!r}: give each its own --name."
        _send(broker, name, Refusal(boot_id=heartbeat.boot_id, reason=refusal))


def send_placement(broker: WorkerBroker, worker: PooledWorker) -> None:
    order = Placement(
        boot_id=worker.boot_id,
        number=worker.order,
        model=worker.wanted.name if worker.wanted else None,
        drain_seconds=worker.drain_seconds,
    )
    _send(broker, worker.name, order)


def _send(broker: WorkerBroker, name: str, order: PoolOrder) -> None:
    key = pool_messages.orders_key(name)
    with broker.redis.pipeline() as pipeline:
        pipeline.lpush(key, msgspec.json.encode(order))
        pipeline.ltrim(key, 0, _ORDERS_KEPT - 1)
        pipeline.expire(key, _ORDER_SECONDS)
        pipeline.execute()


def _take_heartbeats(broker: WorkerBroker) -> Iterator[tuple[str, PoolHeartbeat]]:
    prefix = pool_messages.REPORTS_PREFIX
    for key in set(broker.redis.scan_iter(f"{prefix}*", count=1000, _type="list")):
        data = broker.redis.eval(_TAKE_NEWEST, 1, key, pool_messages.MAX_HEARTBEAT_BYTES)
        name = key.decode(errors="replace").removeprefix(prefix)
        with suppress(ValueError, RecursionError):
            if WORKER_NAME.fullmatch(name):
                yield name, msgspec.json.decode(cast(bytes, data), type=PoolHeartbeat)


@transaction.atomic
def _record(
    name: str,
    heartbeat: PoolHeartbeat,
    models: dict[str, ServedModel],
    host: Host | None,
    now: datetime,
) -> PooledWorker | None:
    """Apply a heartbeat. Returns None if it is from a boot that another has replaced."""
    worker, _ = PooledWorker.objects.select_for_update().get_or_create(
        name=name, defaults={"started_at": now, "last_seen_at": now}
    )
    if worker.boot_id and heartbeat.boot_id == worker.replaced_boot_id:
        return None
    if heartbeat.boot_id != worker.boot_id:
        _begin_boot(worker, heartbeat, host, now)
    offer = next((offer for offer in heartbeat.offers if offer.model == heartbeat.model), None)
    model = models[offer.model] if offer else None
    is_new_load = heartbeat.load != worker.loads
    is_holding = offer is not None and heartbeat.state in _HOLDING
    if is_new_load or (worker.state in _HOLDING and not is_holding):
        worker.history.filter(ended_at=None).update(ended_at=now)
    if offer and model and is_holding and is_new_load:
        worker.loading_at = now
        kind = {"engine": offer.engine, "hardware": offer.hardware}
        ModelLoad.objects.create(worker=worker, served_model=model, started_at=now, **kind)
    if model and (is_new_load or heartbeat.state != worker.state):
        _record_outcome(worker, model, heartbeat, now)
    worker.offers = msgspec.to_builtins(heartbeat.offers)
    worker.gpus, worker.state, worker.model = heartbeat.gpus, heartbeat.state, model
    worker.order_taken, worker.loads, worker.last_seen_at = heartbeat.order, heartbeat.load, now
    worker.save(update_fields=_RECORDED)
    return worker


def _begin_boot(
    worker: PooledWorker, heartbeat: PoolHeartbeat, host: Host | None, now: datetime
) -> None:
    logger.info("pooled worker %s started", worker)
    worker.history.filter(ended_at=None).update(ended_at=worker.last_seen_at)
    worker.replaced_boot_id, worker.boot_id = worker.boot_id, heartbeat.boot_id
    worker.started_at, worker.loads, worker.failures = now, 0, {}
    worker.loading_at = worker.ready_at = worker.planned_at = None
    worker.save(update_fields=["planned_at"])
    if host and host.replicas:  # The pause was for another process.
        Worker.objects.filter(name=worker.name).update(paused=False)


def _record_outcome(
    worker: PooledWorker, model: ServedModel, heartbeat: PoolHeartbeat, now: datetime
) -> None:
    """Note that a load has ended, well or badly."""
    failures = failures_of(worker)
    if heartbeat.load_seconds is not None:
        unmeasured = worker.history.filter(ended_at=None, load_seconds=None)
        if unmeasured.update(load_seconds=heartbeat.load_seconds):
            worker.ready_at = now
        failures.pop(model.name, None)
    elif heartbeat.state == PoolState.FAILED:
        error = "".join(each if each.isprintable() else " " for each in heartbeat.error)
        logger.warning("%s did not load on %s: %s", model, worker, error)
        count = failures[model.name].count + 1 if model.name in failures else 1
        failures[model.name] = Failure(count=count, at=now, error=error)
    worker.failures = msgspec.to_builtins(failures)
