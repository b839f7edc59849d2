"""A run's stored measurements. New fields need defaults, so that stored runs still open."""

import msgspec


class Timing(msgspec.Struct, frozen=True, array_like=True):
    """One request's timestamps. The control plane's clock and a worker's are never compared."""

    line: int
    worker: str
    generation: int
    input_tokens: int
    output_tokens: int
    leased: float  # Unix time, at the control plane.
    settled: float
    taken: float | None  # Seconds on the monotonic clock of this generation of the worker.
    started: float | None
    finished: float | None


class Sample(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A `WorkerSample`. A missing measurement is None, never 0."""

    worker: str
    generation: int
    window: int  # The sample's counter epoch.
    ended: float  # Unix time, at the control plane.
    seconds: float
    slots: int
    busy_seconds: float | None = None
    output_tokens: int | None = None
    preemptions: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    gpu_utilization: float | None = None
    gpu_power_watts: float | None = None


class Recording(msgspec.Struct, frozen=True, kw_only=True):
    sittings: list[float]  # The Unix time at which each session began.
    timings: list[Timing]
    samples: list[Sample] = []
    foreign_requests: int = 0  # Other jobs' requests that shared its workers.
