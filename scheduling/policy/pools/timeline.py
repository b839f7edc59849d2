"""One worker's planned work in order, with the swaps between, and the gaps that more could fill."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, groupby
from typing import NamedTuple

from scheduling.policy.pools.values import REACTION_SECONDS, PoolWorker, Reason, Turn

TINY = 1e-6  # Seconds of work that count as none.


class Booking(NamedTuple):
    """Some of a model's work, on one worker."""

    model: int
    seconds: float
    target: float  # When it should end.
    limit: float  # When it must.
    reason: Reason
    due_in: float | None = None
    likely_share: float = 1  # Of its seconds. A promise books more than it is likely to use.


class Gap(NamedTuple):
    """A place on a timeline at which a model could run."""

    timeline: "Timeline"
    position: int
    start: float  # When the model would be ready.
    room: float  # Seconds for which it could run before a later booking would end too late.
    loads: int  # How many more loads the worker would make.
    is_last: bool
    precedes_own_model: bool


class Timeline:
    def __init__(self, worker: PoolWorker, tails: Mapping[int, float]) -> None:
        """`tails` has each model's `ModelBacklog.tail_seconds`."""
        self.worker = worker
        self.bookings: list[Booking] = []
        self._swap_seconds = cache(partial(_swap_seconds, worker, tails))

    def gaps(
        self, model: int, end_of: Callable[[Booking], float], *, by: float, may_load: bool
    ) -> Iterator[Gap]:
        """The gaps in which the model could run, the last first.

        It must end `by` that time, and no booking may be put off beyond its `end_of`.
        """
        bookings, swap, slack = self.bookings, self._swap_seconds, math.inf
        if not (may_load or model == self.worker.model or any(b.model == model for b in bookings)):
            return
        models = [None, *(booking.model for booking in bookings), None]
        steps = (
            swap(before, b.model) + b.seconds for before, b in zip(models, bookings, strict=False)
        )
        ends = list(accumulate(steps, initial=0.0))
        for position in reversed(range(len(ends))):
            before, after = models[position], models[position + 1]
            held = self.worker.model if before is None else before
            loads = int(held != model)
            if after is not None:
                if (slack := min(slack, end_of(bookings[position]) - ends[position + 1])) <= 0:
                    return
                loads += (model != after) - (held != after)
            if may_load or not loads:
                wait = swap(before, model)
                delay = wait if after is None else wait + swap(model, after) - swap(before, after)
                start = ends[position] + wait
                if (room := min(slack - delay, by - start)) > TINY:
                    yield Gap(self, position, start, room, loads, after is None, after == model)

    def turns(self) -> list[Turn]:
        """The bookings by model, at their likely times."""
        worker, at = self.worker, 0.0
        turns: list[Turn] = []
        for model, group in groupby(self.bookings, lambda booking: booking.model):
            bookings, ability = list(group), worker.models[model]
            is_held = model == worker.model and not turns
            ready_in = at + (worker.ready_in if is_held else ability.load_seconds)
            first = min(bookings, key=lambda b: math.inf if b.due_in is None else b.due_in)
            turn = Turn(
                model=model,
                starts_in=at,
                ready_in=ready_in,
                ends_in=ready_in + sum(each.seconds * each.likely_share for each in bookings),
                reason=first.reason,
                due_in=first.due_in,
                speed=ability.speed,
            )
            turns.append(turn)
            at = turn.ends_in
        return [*turns[:-1], replace(turns[-1], ends_in=math.inf)] if turns else []


def _swap_seconds(
    worker: PoolWorker, tails: Mapping[int, float], before: int | None, model: int
) -> float:
    """The bound on the time between two bookings. `before` is None for the first."""
    if before == model:
        return 0
    if before is None and model == worker.model:
        ability = worker.models[model]
        return worker.ready_in and worker.ready_in + ability.load_bound - ability.load_seconds
    held = worker.model if before is None else before
    drain = worker.models[held].drain_seconds if held is not None else 0
    tail = tails.get(before, 0) if before is not None else 0
    return REACTION_SECONDS + max(drain, tail) + worker.models[model].load_bound
