"""A simulated GPU worker: continuous batching, with prefill that stalls decoding."""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Container, Set
from typing import NamedTuple

import simpy

from scheduling.policy.capacity import WorkerSpeed
from scheduling.policy.speed import Sample, Speed

NOISE = 0.1  # The relative spread of a worker's speed, which is drawn anew for each sample.
SAMPLE_SECONDS = 3
_SPARE_SLOTS = 2  # Beyond what a full KV cache holds, as adaptive slots allow.


def gpu(
    *, step: float, input: float, output: float, slots: int, kv: float = math.inf
) -> WorkerSpeed:
    speed = Speed(
        step=step, input=input, output=output, largest_batch=slots, margin=1, best_pace=step
    )
    return WorkerSpeed(speed, slots, kv_tokens=kv)


# Synthetic speeds: of the order of a small model on a modest GPU, and on a fast one.
SMALL_GPU = gpu(step=0.008, input=1 / 15_000, output=0.0004, slots=32)
LARGE_GPU = gpu(step=0.006, input=1 / 40_000, output=0.00008, slots=256, kv=400_000)


class SimRequest(NamedTuple):
    """One request, with its true token counts."""

    job_id: int
    input: int
    output: int


class Engine:
    """Each step gives every running request a token. A request starts once it has a slot and room
    in the KV cache, and all others wait while its prompt is read."""

    def __init__(
        self,
        env: simpy.Environment,
        spec: WorkerSpeed,
        noise: random.Random | None = None,
        on_end: Callable[[SimRequest], None] = lambda _: None,
        on_sample: Callable[[Sample], None] = lambda _: None,
    ) -> None:
        self.spec = spec
        self.by_job = Counter[int]()
        self.busy_seconds = 0.0
        self.lost_seconds = 0.0  # To protection: aborted work, and steps of a batch kept small.
        self._env, self._noise, self._on_end, self._on_sample = env, noise, on_end, on_sample
        self._waiting: list[tuple[int, int, SimRequest]] = []  # A heap, by priority.
        self._running: list[
            tuple[float, int, SimRequest]
        ] = []  # A heap, by the step at which each ends.
        self._reading: SimRequest | None = None  # The request whose prompt is being read.
        self._order = itertools.count()
        self._timer: simpy.Event | None = None
        self._step = self._since = self._kv_tokens = 0.0
        self._slowness = 1.0
        self._sample = [0.0] * 4
        self._is_dead = self._is_held = False

    @property
    def leased(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def slots(self) -> int:
        """Its slots as adaptive slots would set them: about as many as the KV cache holds."""
        fitting = (
            len(self._running) * self.spec.kv_tokens / self._kv_tokens if self._running else 1e9
        )
        return int(min(self.spec.slots, fitting + _SPARE_SLOTS))

    def take(self, request: SimRequest, priority: int) -> None:
        heapq.heappush(self._waiting, (priority, next(self._order), request))
        self.by_job[request.job_id] += 1
        if not self._reading and self._can_start():
            self._advance()
            self._go_on()

    def take_back(self, excluded: Set[int], abort: Set[int]) -> list[SimRequest]:
        """Removes the waiting requests of the `excluded` jobs, and the running ones in `abort`."""
        if self._is_dead or not (excluded or abort):
            return []
        waiting = [request for *_, request in self._waiting if request.job_id in excluded]
        if not waiting and not abort:
            return []
        self._advance()
        aborted = [(end, each) for end, _, each in self._running if each.job_id in abort]
        self._waiting = sorted(each for each in self._waiting if each[2].job_id not in excluded)
        self._running = sorted(each for each in self._running if each[2].job_id not in abort)
        for end, request in aborted:
            self._kv_tokens -= request.input + request.output
            generated = request.output - (end - self._step)
            self.lost_seconds += (
                request.input * self.spec.speed.input + generated * self.spec.output
            )
        removed = waiting + [request for _, request in aborted]
        self.by_job -= Counter(request.job_id for request in removed)
        if not self._reading or self._reading.job_id in abort:
            self._reading = None
            self._go_on()
        return removed

    def hold(self, is_held: bool) -> None:
        """Says whether protection is keeping queued work out."""
        if is_held != self._is_held:
            self._advance()
            self._is_held = is_held

    def die(self) -> None:
        """Stops working. Its requests stay until they are taken back."""
        self._advance()
        self._is_dead, self._timer = True, None

    def lose(self, job_ids: Container[int]) -> list[SimRequest]:
        """Removes these jobs' requests from a dead engine."""
        lost = [
            request for *_, request in (*self._waiting, *self._running) if request.job_id in job_ids
        ]
        self._waiting = [each for each in self._waiting if each[2].job_id not in job_ids]
        self._running = [each for each in self._running if each[2].job_id not in job_ids]
        return lost

    def _can_start(self) -> bool:
        if not self._waiting or len(self._running) >= self.spec.slots:
            return False
        request = self._waiting[0][2]
        return (
            not self._running
            or self._kv_tokens + request.input + request.output <= self.spec.kv_tokens
        )

    def _step_seconds(self) -> float:
        speed = self.spec.speed
        return (speed.step + len(self._running) * speed.output) * self._slowness

    def _advance(self) -> None:
        """Accounts for the time since the last call."""
        seconds, self._since = self._env.now - self._since, self._env.now
        if self._is_held and not self._running:
            self.lost_seconds += seconds
        if not (seconds and self._running) or self._is_dead:
            return
        self.busy_seconds += seconds
        self._sample[0] += seconds
        if self._reading:
            self._sample[2] += seconds / (self.spec.speed.input * self._slowness)
            return
        steps, batch = seconds / self._step_seconds(), len(self._running)
        self._step += steps
        self._sample[1] += steps
        self._sample[3] += steps * batch
        if self._is_held:
            self.lost_seconds += steps * self.spec.speed.step * max(0, 1 - batch / self.slots)

    def _go_on(self) -> None:
        """Begins the next prompt or, if there is none, decodes until the next request ends."""
        self._timer = None
        if self._is_dead:
            return
        if self._sample[0] >= SAMPLE_SECONDS and self._sample[1]:
            self._on_sample(Sample(*self._sample))
            self._sample = [0.0] * 4
            self._slowness = self._noise.lognormvariate(0, NOISE) if self._noise else 1
        if self._can_start():
            _, order, request = heapq.heappop(self._waiting)
            heapq.heappush(self._running, (self._step + request.output, order, request))
            self._reading = request
            self._kv_tokens += request.input + request.output
            seconds = request.input * self.spec.speed.input * self._slowness
        elif self._running:
            seconds = max(0, self._running[0][0] - self._step) * self._step_seconds()
        else:
            return
        self._timer = self._env.timeout(seconds)
        self._timer.callbacks.append(self._on_timer)

    def _on_timer(self, timer: simpy.Event) -> None:
        if timer is not self._timer:
            return
        self._advance()
        self._reading = None
        while self._running and self._running[0][0] <= self._step + 1e-4:
            request = heapq.heappop(self._running)[2]
            self._kv_tokens -= request.input + request.output
            self.by_job[request.job_id] -= 1
            if not self.by_job[request.job_id]:
                del self.by_job[request.job_id]
            self._on_end(request)
        self._go_on()
