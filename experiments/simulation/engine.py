"""A simulated GPU worker. Its speed is synthetic, of the order of a small model on one GPU."""

import heapq
import itertools
import random
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import simpy

from scheduling.policy.speed import Sample, Speed

SLOTS = 32
TRUE_SPEED = Speed(step=0.008, input=1 / 15_000, output=0.0004, largest_batch=SLOTS, margin=1)
NOISE = 0.1  # The spread of a worker's speed, which is drawn anew for each sample.
SAMPLE_SECONDS = 3


class SimRequest(NamedTuple):
    job_id: int
    input: int
    output: int


class Engine:
    """Continuous batching: each step gives every running request a token; prefill stalls them."""

    def __init__(
        self,
        env: simpy.Environment,
        noise: random.Random | None,
        on_end: Callable[[SimRequest], None],
        on_sample: Callable[[Sample], None],
    ) -> None:
        self._env, self._noise, self._on_end, self._on_sample = env, noise, on_end, on_sample
        self._waiting: list[tuple[int, int, SimRequest]] = []  # By priority.
        self._running: list[tuple[float, int, SimRequest]] = []  # By the step that each ends at.
        self._order = itertools.count()
        self._step = 0.0
        self._slowness = 1.0
        self._sample = Sample(0, 0, 0, 0)
        self._wake = env.event()
        env.process(self._run())

    @property
    def leased(self) -> int:
        return len(self._waiting) + len(self._running)

    def take(self, request: SimRequest, priority: int) -> None:
        heapq.heappush(self._waiting, (priority, next(self._order), request))
        if len(self._running) < SLOTS and not self._wake.triggered:
            self._wake.succeed()

    def lose(self) -> list[SimRequest]:
        requests = [request for *_, request in (*self._waiting, *self._running)]
        self._waiting, self._running = [], []
        return requests

    def _run(self) -> Generator[simpy.Event, Any, None]:
        while True:
            self._wake = self._env.event()
            if self._waiting and len(self._running) < SLOTS:
                yield from self._prefill()
            elif self._running:
                yield from self._decode()
            else:
                yield self._wake

    def _prefill(self) -> Generator[simpy.Event, Any, None]:
        tokens = 0
        while self._waiting and len(self._running) < SLOTS:
            _, order, request = heapq.heappop(self._waiting)
            heapq.heappush(self._running, (self._step + request.output, order, request))
            tokens += request.input
        seconds = tokens * TRUE_SPEED.input * self._slowness
        yield self._env.timeout(seconds)
        self._record(Sample(seconds, 0, tokens, 0))

    def _decode(self) -> Generator[simpy.Event, Any, None]:
        batch, began = len(self._running), self._env.now
        step_seconds = (TRUE_SPEED.step + batch * TRUE_SPEED.output) * self._slowness
        timeout = self._env.timeout((self._running[0][0] - self._step) * step_seconds)
        yield timeout if batch == SLOTS else timeout | self._wake
        steps = (self._env.now - began) / step_seconds
        self._step += steps
        self._record(Sample(self._env.now - began, steps, 0, steps * batch))
        while self._running and self._running[0][0] <= self._step + 1e-4:
            self._on_end(heapq.heappop(self._running)[2])

    def _record(self, more: Sample) -> None:
        self._sample = Sample(*map(sum, zip(self._sample, more, strict=True)))
        if self._sample.busy_seconds >= SAMPLE_SECONDS and self._sample.steps:
            self._on_sample(self._sample)
            self._sample = Sample(0, 0, 0, 0)
            self._slowness = self._noise.lognormvariate(0, NOISE) if self._noise else 1
