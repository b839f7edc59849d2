"""Why the jobs of a pooled model wait, in words for a customer, who is not told of other models."""

from datetime import datetime

from scheduling.fleet.pools import (
    PlannedTurn,
    failures_of,
    live_pooled_workers,
    planned_turns,
    pool_served_models,
)
from scheduling.models import ModelRevision
from scheduling.models.scaling import format_moment

LOADING_REASON = "No worker is ready for this model yet; one is loading it."
_FAILED = "No worker is ready for this model: it failed to load, and will be tried again."


def pool_waits(revision_ids: set[int | None], now: datetime) -> dict[int | None, str]:
    """A sentence for each of these revisions that a pool may load, to use while none is ready."""
    workers = list(live_pooled_workers(now))
    if not workers:
        return {}
    served, turns = pool_served_models(now), planned_turns(now)
    failed = {name for worker in workers for name in failures_of(worker)}
    revisions = ModelRevision.objects.filter(pk__in=revision_ids)
    reasons: dict[int | None, str] = {}
    for key, model_id, name in revisions.values_list("pk", "served_model", "served_model__name"):
        if name in served:
            reasons[key] = _coming_turn(next(iter(turns.get(model_id, ())), None), now)
        elif name in failed:
            reasons[key] = _FAILED
    return reasons


def _coming_turn(turn: PlannedTurn | None, now: datetime) -> str:
    if turn and turn.starts_at <= now:
        return LOADING_REASON
    when = f", at about {format_moment(turn.starts_at)}" if turn else ""
    return f"This model takes turns with others in a pool. A worker will load it{when}."
