"""How many requests each worker may run at once."""

from typing import TypedDict

from django.conf import settings
from django.db import transaction

from billing.errors import DomainError
from scheduling.models import ServedModel, Worker
from workers.messages import MAX_SLOTS


class SlotOverride(TypedDict):
    fixed: int | None
    adaptive: bool | None


@transaction.atomic
def set_slot_policy(
    model: ServedModel, *, fixed: int | None = None, adaptive: bool | None = None
) -> SlotOverride:
    """Overrides the setting for one served model, from its workers' next heartbeats on.

    With neither given, the setting counts again. To undo a call, pass on what it returned.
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


def adjust(worker: Worker) -> None:
    """Sets the slots in force after a heartbeat. The caller saves `worker`."""
    worker.slot_policy = policy_of(worker.served_model)
    worker.slots = worker.served_model.fixed_slots or worker.configured_slots
