"""Counting the engine time that protecting promises costs. The caller holds the model's lock."""

from collections.abc import Sequence
from datetime import datetime

from scheduling.backlog.leases import InFlight
from scheduling.dispatcher.granting import Decision
from scheduling.models import PromiseShare, ServedModel
from scheduling.policy.protection import aborted_seconds, idle_share
from scheduling.policy.stealing import Move

_LONGEST_PASS_GAP = 2  # Seconds. After a longer one, the hold is a new one.


def count_cost(
    model: ServedModel, decision: Decision, aborted: Sequence[Move], leased: InFlight, now: datetime
) -> None:
    """Add this pass's aborts, and the time since the last for which queued work was held off."""
    speeds = decision.capacity.workers if decision.capacity else {}
    jobs = {job.id: job for job in decision.jobs}
    queued = {job.id for job in decision.jobs if job.queued}
    held = [key for key, guard in decision.guards.items() if guard.limits_any(queued)]
    if not (held or aborted):
        return
    share, _ = PromiseShare.objects.get_or_create(served_model=model)
    seconds = (now - share.held_at).total_seconds() if share.held_at else 0
    if 0 < seconds <= _LONGEST_PASS_GAP:
        idle = sum(idle_share(speeds[key], leased.by_worker[key]) for key in held if key in speeds)
        share.held_seconds += seconds * idle
    share.held_at = now if held else None
    share.aborted_requests += sum(move.count for move in aborted)
    for worker_id in speeds.keys() & {move.worker_id for move in aborted}:
        alone = speeds[worker_id]
        moves = [m for m in aborted if m.worker_id == worker_id and m.lease.job_id in jobs]
        used = sum(move.count * aborted_seconds(jobs[move.lease.job_id], alone) for move in moves)
        # Long prompts wait their turn inside the engine, so many have used none of its time yet.
        share.aborted_seconds += min(used, max((move.lease.age for move in moves), default=0))
    share.save()
