"""Whether a pool can load a model in time for a call that waits."""

from datetime import timedelta

from django.utils import timezone

from billing.errors import BusyError, DomainError, UnavailableError
from scheduling.fleet.pools import planned_turns
from scheduling.forecasting.pools.snapshot import PoolSnapshot
from scheduling.models import ServedModel


def load_refusal(model: ServedModel, *, wait: timedelta, flex: bool) -> DomainError | None:
    """Why a call cannot wait for a pooled worker to load its model, if it cannot."""
    now = timezone.now()
    # The stored plan spares a burst of calls from making one each.
    turns = planned_turns(now).get(model.pk, ())
    if any(turn.starts_at <= now for turn in turns):
        return None
    snapshot = PoolSnapshot.read(now)
    found = snapshot.turn_for_call(model.pk, wait.total_seconds())
    # A load that could begin at once is always tried: the last one may have included a download.
    if found is None or (found[1].starts_in and found[1].ready_in > wait.total_seconds()):
        message = f"No worker can load {model} in time: try later, or send a batch, which can wait."
        return UnavailableError(message, code="no_worker")
    worker, turn = found
    if flex and (turn.starts_in or worker.model in snapshot.backlogs.keys() - {model.pk}):
        return no_room_for_flex(model)
    return None


def no_room_for_flex(model: ServedModel) -> BusyError:
    message = f"{model} has no spare room for a flex call: try later, or drop `service_tier`."
    return BusyError(message)
