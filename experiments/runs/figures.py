"""Computes throughput, latency, idle time and overlap from a recording. No I/O.

Time counts only inside segments. A segment is one generation of one worker in one session, from
its first lease to its last settlement, so no figure spans a restart or an interruption.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from experiments.records.recording import Recording, Sample, Timing

Span = tuple[float, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Segment:
    session: int
    worker: str
    generation: int
    timings: list[Timing]

    @property
    def span(self) -> Span:
        return min(t.leased for t in self.timings), max(t.settled for t in self.timings)

    def in_engine(self) -> list[tuple[float, int]]:
        """How many requests were in the engine from each moment on, by the worker's clock."""
        spans = _engine_spans(self.timings)
        changes = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
        counts = itertools.accumulate(change for _, change in changes)
        return [(moment, count) for (moment, _), count in zip(changes, counts, strict=True)]


class Timeline:
    """The control plane's clock, with the time between segments cut out."""

    def __init__(self, segments: Iterable[Segment]) -> None:
        self.spans: list[Span] = []
        for start, end in sorted(segment.span for segment in segments):
            if self.spans and start <= self.spans[-1][1]:
                start, earlier_end = self.spans.pop()
                end = max(end, earlier_end)
            self.spans.append((start, end))
        self.seconds = self.at(math.inf)

    def at(self, moment: float) -> float:
        return sum(max(0.0, min(moment, end) - start) for start, end in self.spans)


@dataclass(frozen=True, slots=True, kw_only=True)
class SegmentFigures:
    sitting: int  # The session's number, under its JSON key.
    worker: str
    generation: int
    requests: int
    seconds: float
    busy_seconds: float  # With a request in the engine.
    overlap_seconds: float  # With two or more.
    request_seconds: float
    most_in_engine: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Figures:
    requests: int
    input_tokens: int
    output_tokens: int
    seconds: float
    requests_per_second: float
    output_tokens_per_second: float
    tokens_per_second: float
    engine_seconds_p50: float | None
    engine_seconds_p95: float | None
    answered_after_seconds_p50: float | None
    answered_after_seconds_p95: float | None
    idle_share: float
    overlap_share: float
    mean_in_engine: float
    most_in_engine: int
    fewest_slots: int | None
    most_slots: int | None
    preemptions: int | None
    most_kv_usage: float | None
    gpu_utilization: float | None
    gpu_power_watts: float | None
    windows: list[SegmentFigures]  # The segments, under their JSON key.


def segments_of(recording: Recording) -> list[Segment]:
    groups: dict[tuple[int, str, int], list[Timing]] = defaultdict(list)
    for timing in recording.timings:
        session = bisect.bisect_right(recording.sittings, timing.leased)
        groups[session, timing.worker, timing.generation].append(timing)
    return [
        Segment(session=session, worker=worker, generation=generation, timings=timings)
        for (session, worker, generation), timings in sorted(groups.items())
    ]


def measure_segment(segment: Segment) -> SegmentFigures:
    steps = segment.in_engine()
    stretches = [(count, end - start) for (start, count), (end, _) in itertools.pairwise(steps)]
    first, last = segment.span
    return SegmentFigures(
        sitting=segment.session,
        worker=segment.worker,
        generation=segment.generation,
        requests=len(segment.timings),
        seconds=last - first,
        busy_seconds=sum(seconds for count, seconds in stretches if count >= 1),
        overlap_seconds=sum(seconds for count, seconds in stretches if count >= 2),
        request_seconds=sum(count * seconds for count, seconds in stretches),
        most_in_engine=max((count for _, count in steps), default=0),
    )


def measure(recording: Recording, *, workers: int) -> Figures:
    """Compute the figures of a recording, which must have at least one timing."""
    timings, samples, segments = recording.timings, recording.samples, segments_of(recording)
    timeline, parts = Timeline(segments), [measure_segment(segment) for segment in segments]
    seconds = timeline.seconds
    inputs, outputs = sum(t.input_tokens for t in timings), sum(t.output_tokens for t in timings)
    in_engine, answered = engine_seconds(timings), sorted(timeline.at(t.settled) for t in timings)
    preemptions = _known(samples, "preemptions")
    return Figures(
        requests=len(timings),
        input_tokens=inputs,
        output_tokens=outputs,
        seconds=seconds,
        requests_per_second=len(timings) / seconds,
        output_tokens_per_second=outputs / seconds,
        tokens_per_second=(inputs + outputs) / seconds,
        engine_seconds_p50=_percentile(in_engine, 50),
        engine_seconds_p95=_percentile(in_engine, 95),
        answered_after_seconds_p50=_percentile(answered, 50),
        answered_after_seconds_p95=_percentile(answered, 95),
        idle_share=max(0.0, 1 - sum(part.busy_seconds for part in parts) / seconds / workers),
        overlap_share=min(1.0, sum(part.overlap_seconds for part in parts) / seconds / workers),
        mean_in_engine=sum(part.request_seconds for part in parts) / seconds / workers,
        most_in_engine=max(part.most_in_engine for part in parts),
        fewest_slots=min((sample.slots for sample in samples), default=None),
        most_slots=max((sample.slots for sample in samples), default=None),
        preemptions=round(sum(preemptions)) if preemptions else None,
        most_kv_usage=max(_known(samples, "kv_usage"), default=None),
        gpu_utilization=_mean_while_busy(samples, "gpu_utilization"),
        gpu_power_watts=_mean_while_busy(samples, "gpu_power_watts"),
        windows=parts,
    )


def engine_seconds(timings: Iterable[Timing]) -> list[float]:
    return sorted(end - start for start, end in _engine_spans(timings))


def _engine_spans(timings: Iterable[Timing]) -> list[Span]:
    return [
        (t.started, t.finished) for t in timings if t.started is not None and t.finished is not None
    ]


def _percentile(ordered: Sequence[float], percent: int) -> float | None:
    """The nearest-rank percentile, which is always a value that was measured."""
    return ordered[-(-len(ordered) * percent // 100) - 1] if ordered else None


def _known(samples: Iterable[Sample], gauge: str) -> list[float]:
    return [value for sample in samples if (value := getattr(sample, gauge)) is not None]


def _mean_while_busy(samples: Iterable[Sample], gauge: str) -> float | None:
    weighted = [
        (value, sample.busy_seconds)
        for sample in samples
        if (value := getattr(sample, gauge)) is not None and sample.busy_seconds
    ]
    total = sum(seconds for _, seconds in weighted)
    return sum(value * seconds for value, seconds in weighted) / total if total else None
