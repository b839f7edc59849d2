"""Turning heartbeats' cumulative counters into stored samples."""

from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.conf import settings

from scheduling.fleet import pools
from scheduling.models import RequestTrace, Worker, WorkerSample
from scheduling.policy.throughput import Throughput
from workers.messages import Heartbeat, WorkerState

BUSY_SAMPLE_SECONDS = 2.5  # So that every third heartbeat ends a sample.
IDLE_SAMPLE_SECONDS = 60
_ROUNDING_SECONDS = 1e-3
_MIN_BUSY_SECONDS = 1e-6  # Rates are divided by it.
_GAUGES = (
    *("in_flight", "running", "waiting", "kv_usage"),
    *("gpu_utilization", "gpu_memory_used_bytes", "gpu_memory_total_bytes", "gpu_power_watts"),
)


def record(worker: Worker, heartbeat: Heartbeat, now: datetime) -> WorkerSample | None:
    """Update the worker's counters, and return a sample if one is due. The caller saves both.

    Call it while `worker` still holds the previous heartbeat's values.
    """
    if heartbeat.telemetry.counters is None or heartbeat.generation != worker.generation:
        return None
    counters = msgspec.to_builtins(heartbeat.telemetry.counters)
    latest = worker.telemetry.get("counters") or worker.sampled_counters
    earlier = (worker.sampled_counters, latest)
    if not all(each and _continues(worker, heartbeat, each, counters) for each in earlier):
        worker.counter_epoch += 1
        worker.sampled_counters = counters
        return None
    _add_recent_work(worker, _difference(counters, latest))
    change = _difference(counters, worker.sampled_counters)
    if not _is_due(change, worker, heartbeat):
        return None
    worker.sampled_counters = counters
    gauges = {name: getattr(heartbeat.telemetry, name) for name in _GAUGES}
    return WorkerSample(
        worker=worker,
        generation=worker.generation,
        counter_epoch=worker.counter_epoch,
        revision_id=worker.revision_id or 0,
        engine=worker.engine,
        hardware=worker.hardware,
        slots=worker.reported_slots,
        ended_at=now,
        **change,
        **gauges,
    )


def prune(now: datetime) -> None:
    before = now - timedelta(days=settings.TELEMETRY_RETENTION_DAYS)
    for worker_id in Worker.objects.values_list("pk", flat=True):
        WorkerSample.objects.filter(worker=worker_id, ended_at__lt=before).delete()
    RequestTrace.objects.filter(settled_at__lt=before).delete()
    pools.prune(before)


def _add_recent_work(worker: Worker, change: dict[str, Any]) -> None:
    work = Throughput(
        busy_seconds=change.get("busy_seconds", 0),
        request_seconds=change.get("request_seconds", 0),
        input_tokens=change.get("input_tokens", 0) + change.get("cached_tokens", 0),
        output_tokens=change.get("output_tokens", 0),
    )
    if work.busy_seconds >= _MIN_BUSY_SECONDS and (work.input_tokens or work.output_tokens):
        earlier = worker.recent_work
        worker.recent_work = asdict(Throughput(**earlier).then(work) if earlier else work)


def _difference(later: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    return {name: later[name] - earlier[name] for name in later.keys() & earlier.keys()}


def _continues(
    worker: Worker, heartbeat: Heartbeat, latest: dict[str, Any], counters: dict[str, Any]
) -> bool:
    """Whether the counters follow on from `latest`: same engine, no reset, no impossible jump."""
    if (heartbeat.engine, heartbeat.hardware) != (worker.engine, worker.hardware):
        return False
    change = _difference(counters, latest)
    spans = [change.get(name, 0) for name in ("busy_seconds", "overlap_seconds")]
    return (
        counters.keys() == latest.keys()
        and min(change.values()) >= 0
        and max(spans) <= change["seconds"] + _ROUNDING_SECONDS
    )


def _is_due(change: dict[str, Any], worker: Worker, heartbeat: Heartbeat) -> bool:
    if not change["seconds"]:
        return False
    if heartbeat.slots != worker.reported_slots or heartbeat.state != WorkerState.READY:
        return True
    if not (change.get("busy_seconds") or change.get("output_tokens")):
        return bool(change["seconds"] >= IDLE_SAMPLE_SECONDS)
    return heartbeat.telemetry.in_flight == 0 or change["seconds"] >= BUSY_SAMPLE_SECONDS
