"""What placement takes and returns.

Times are seconds from now. Work is in seconds of one typical worker of its model.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

# A job is planned to end by its *target*, this share of its window before its deadline. The rest
# is left for errors in its estimate, and for jobs that arrive later and are due sooner.
TARGET_SHARE = 0.25
# To save another job, or a swap, it may be put off to this share before its deadline.
LIMIT_SHARE = 0.05
GUESS_SHARE = 0.75  # The target's share for a job of unknown speed, which must run to be measured.
REACTION_SECONDS = 4  # From when a swap is due until the worker has its order.
LOAD_MARGIN = 1.25  # A load is planned at this many times the longest of the last few.
_DRAIN_SHARE = 0.25
_DRAIN_SECONDS = (2, 60)


class Reason(enum.StrEnum):
    """Why a worker holds a model."""

    PROMISE = "promise"
    DEADLINE = "deadline"
    LATE = "late"  # A job that cannot be on time.
    CALL = "call"  # A single request whose caller waits.
    HELP = "help"  # It was idle, and other workers have a long backlog.
    FIRST = "first"  # It has just joined, and has nothing else to do.
    LOADED = "loaded"  # It has the model, and nothing else needs the worker.


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolJob:
    id: int
    due_in: float
    window: float
    # The likely work on its model until it ends, with that of the jobs before and beside it.
    work: float
    booked: float | None = None  # For a promise, the bound on the promised work until it ends.
    is_call: bool = False
    is_guess: bool = False  # Its model's speed is not known.

    @property
    def target(self) -> float:
        return self.due_in - (GUESS_SHARE if self.is_guess else TARGET_SHARE) * self.window

    @property
    def limit(self) -> float:
        return self.due_in - LIMIT_SHARE * self.window


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelBacklog:
    jobs: Sequence[PoolJob]
    tail_seconds: float = 0  # For which a promise's last requests may keep a worker after its work.
    is_divisible: bool = True  # One more worker would get some of its requests.

    def then(self, other: "ModelBacklog") -> "ModelBacklog":
        """Both backlogs, where a job of the other also waits for this one's that are due first."""

        def after(job: PoolJob) -> PoolJob:
            ahead = [each for each in self.jobs if each.due_in <= job.due_in]
            work = job.work + max((each.work for each in ahead), default=0)
            booked = job.booked and job.booked + max((e.booked or 0 for e in ahead), default=0)
            return replace(job, work=work, booked=booked)

        return ModelBacklog(
            jobs=[*self.jobs, *map(after, other.jobs)],
            tail_seconds=max(self.tail_seconds, other.tail_seconds),
            is_divisible=self.is_divisible or other.is_divisible,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Ability:
    """How a worker would load and run one model."""

    load_seconds: float = 0
    load_bound: float = 0  # The pessimistic figure, which plans and promises count on.
    speed: float = 1  # As a multiple of the typical worker's.
    can_promise: bool = True  # Both its load time and its speed have been measured.

    @property
    def drain_seconds(self) -> float:
        """How long a swap waits for this model's running requests."""
        least, most = _DRAIN_SECONDS
        return min(max(_DRAIN_SHARE * self.load_seconds, least), most)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolWorker:
    """A pooled worker. A worker of one model is a pool of that model, and never unloads."""

    name: str
    models: Mapping[int, Ability]  # Those that it may load now, by id.
    model: int | None = None  # The one that it holds, or has been told to load.
    ready_in: float = 0
    stays_for: float = 0  # Until its model has run for as long as it took to load.
    lingers_for: float = 0  # Until no call has come for that long.
    unloads_in: float = math.inf  # If it stays idle.
    is_new: bool = False  # It has not loaded any model yet.


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """A time for which a worker is expected to hold a model."""

    model: int
    starts_in: float  # When the swap begins.
    ready_in: float
    ends_in: float  # Infinite for the worker's last turn.
    reason: Reason
    due_in: float | None = None  # The deadline behind the reason.
    speed: float = 1


@dataclass(frozen=True, kw_only=True)
class Plan:
    turns: Mapping[str, Sequence[Turn]]  # By worker. It should hold the first, or else no model.
    late: frozenset[int]  # The ids of the jobs that may not be on time.

    def model_of(self, worker: str) -> int | None:
        return next((turn.model for turn in self.turns[worker]), None)

    def turns_of(self, model: int) -> Sequence[tuple[str, Turn]]:
        return self._by_model.get(model, ())

    def finish_in(self, model: int, work: float) -> float:
        """When the model's workers will have done this much. Its last turn lasts as needed."""
        turns = [turn for _, turn in self.turns_of(model)]
        last = max((turn.ends_in for turn in turns), default=0)
        changes = [(turn.ready_in, turn.speed) for turn in turns]
        changes += [(turn.ends_in, -turn.speed) for turn in turns if turn.ends_in < last]
        at = speed = 0.0
        work *= 1 - 1e-9  # Rounding must not move a job's end to the next turn.
        for moment, change in sorted(changes):
            if speed > 1e-9 and (moment - at) * speed >= work:
                break
            work -= (moment - at) * speed
            at, speed = moment, speed + change
        return at + work / speed if turns else math.inf

    @cached_property
    def _by_model(self) -> dict[int, list[tuple[str, Turn]]]:
        by_model: dict[int, list[tuple[str, Turn]]] = {}
        for worker, turns in self.turns.items():
            for turn in turns:
                by_model.setdefault(turn.model, []).append((worker, turn))
        return by_model
