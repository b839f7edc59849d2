"""Setting each worker's slots: as configured, fixed, or by AIMD (`policy.adaptive_slots`)."""

from datetime import datetime
from typing import TypedDict

import msgspec
from django.conf import settings
from django.db import transaction

from billing.errors import DomainError
from scheduling.models import ServedModel, Worker
from scheduling.policy.adaptive_slots import AdaptiveSlots, Reading, SlotState, requests_fitting
from workers.messages import MAX_SLOTS, Heartbeat, WorkerState


class SlotOverride(TypedDict):
    fixed: int | None
    adaptive: bool | None


@transaction.atomic
def set_slot_policy(
    model: ServedModel, *, fixed: int | None = None, adaptive: bool | None = None
) -> SlotOverride:
    """Override one served model's slot policy, from its workers' next heartbeats on.

    With neither argument, the setting applies again. Returns the previous override, to undo with.
    """
    check_override(fixed=fixed, adaptive=adaptive)
    row = ServedModel.objects.select_for_update(no_key=True).get(pk=model.pk)
    model.fixed_slots, model.adaptive_slots = fixed, adaptive
    model.save(update_fields=["fixed_slots", "adaptive_slots"])
    return SlotOverride(fixed=row.fixed_slots, adaptive=row.adaptive_slots)


def check_override(*, fixed: int | None, adaptive: bool | None) -> None:
    if fixed is not None and not 1 <= fixed <= MAX_SLOTS:
        raise DomainError(f"Fixed slots must be from 1 to {MAX_SLOTS}, not {fixed}.")
    if fixed is not None and adaptive:
        raise DomainError("Slots cannot be both fixed and adaptive: choose one.")


def policy_of(model: ServedModel) -> Worker.SlotPolicy:
    if model.fixed_slots:
        return Worker.SlotPolicy.FIXED
    chosen = model.adaptive_slots
    adaptive = settings.ADAPTIVE_DISPATCH_ENABLED if chosen is None else chosen
    return Worker.SlotPolicy.ADAPTIVE if adaptive else Worker.SlotPolicy.CONFIGURED


def adjust(worker: Worker, heartbeat: Heartbeat, now: datetime, host_limit: int | None) -> None:
    """Set the worker's slots, while it still holds the previous heartbeat. The caller saves it."""
    worker.slot_policy = policy_of(worker.served_model)
    reading = _read(worker, heartbeat, now)
    if worker.slot_policy != Worker.SlotPolicy.ADAPTIVE or heartbeat.state != WorkerState.READY:
        worker.slots = ceiling = _allowed(worker.served_model.fixed_slots, heartbeat, host_limit)
        worker.slot_state = None
    else:
        ceiling = _allowed(heartbeat.most_slots, heartbeat, host_limit)
        policy = AdaptiveSlots(initial=heartbeat.configured_slots, ceiling=ceiling)
        state = policy.decide(msgspec.convert(worker.slot_state, SlotState | None), reading, now)
        worker.slots, worker.slot_state = state.slots, msgspec.to_builtins(state)
    if (usable := heartbeat.telemetry.usable_slots) is not None:
        worker.slots = min(worker.slots, max(1, usable))
    worker.kv_limited_concurrency = min(ceiling, _kv_limited_concurrency(worker, reading))


def _kv_limited_concurrency(worker: Worker, reading: Reading | None) -> int:
    if reading is None:
        return worker.slots
    # An idle engine's KV cache usage tells nothing, so the last estimate is kept.
    return requests_fitting(reading) if reading.running else worker.kv_limited_concurrency


def _allowed(wanted: int | None, heartbeat: Heartbeat, host_limit: int | None) -> int:
    """The `wanted` slots, capped for an untrusted host. Configured slots were capped on arrival."""
    if not wanted:
        return heartbeat.configured_slots
    return wanted if host_limit is None else min(wanted, host_limit)


def _read(worker: Worker, heartbeat: Heartbeat, now: datetime) -> Reading | None:
    telemetry, before = heartbeat.telemetry, worker.telemetry.get("counters", {})
    counters = telemetry.counters
    # The counters' clock stops only while a busy engine takes no step: then the reading ages.
    if not (worker.measured_at and counters and counters.seconds == before.get("seconds")):
        worker.measured_at = now
    if telemetry.running is None or telemetry.waiting is None or telemetry.kv_usage is None:
        return None
    preemptions = (counters.preemptions if counters else None) or 0
    return Reading(
        measured_at=worker.measured_at,
        in_flight=telemetry.in_flight or telemetry.running + telemetry.waiting,
        running=telemetry.running,
        waiting=telemetry.waiting,
        kv_usage=telemetry.kv_usage,
        preempted=preemptions > before.get("preemptions", preemptions),
    )
