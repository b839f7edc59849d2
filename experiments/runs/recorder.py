"""Copies the traces and samples of a run whose job has ended."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import msgspec
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from experiments.models import Run
from experiments.records.recording import Recording, Sample, Timing
from experiments.runs.figures import Segment, Timeline, segments_of
from providers.cache import record_throughput
from providers.costs import Measurement
from scheduling.models import Job, Lease, Request, RequestTrace, WorkerSample
from workers.messages import machine_of

# Fewer requests than this are mostly start and tail, and would understate a GPU.
ENOUGH_FOR_THROUGHPUT = 100
_LAST_SAMPLE_DELAY = timedelta(seconds=5)
_GAUGES = Sample.__struct_fields__[Sample.__struct_fields__.index("seconds") :]


@transaction.atomic
def record(run: Run, job: Job) -> None:
    recording = Recording(sittings=run.sittings, timings=read_timings(job))
    segments = segments_of(recording)
    recording = msgspec.structs.replace(
        recording,
        samples=[sample for segment in segments for sample in _samples(run, segment)],
        foreign_requests=_foreign_requests(run, job, Timeline(segments)),
    )
    run.recording_json, run.finished_at = msgspec.json.encode(recording).decode(), timezone.now()
    run.save(update_fields=["recording_json", "finished_at"])
    _publish_throughput(run, job, segments)


def read_timings(job: Job) -> list[Timing]:
    return [
        Timing(
            line=trace.line,
            worker=trace.worker.name,
            generation=trace.generation,
            input_tokens=trace.input_tokens,
            output_tokens=trace.output_tokens,
            leased=trace.leased_at.timestamp(),
            settled=trace.settled_at.timestamp(),
            taken=trace.taken,
            started=trace.started,
            finished=trace.finished,
        )
        for trace in job.traces.prefetch_related("worker").order_by("line").iterator(2000)
    ]


def _samples(run: Run, segment: Segment) -> Iterator[Sample]:
    first, last = map(_moment, segment.span)
    samples = WorkerSample.objects.filter(
        revision=run.revision,
        worker__name=segment.worker,
        generation=segment.generation,
        ended_at__gt=first,
        ended_at__lte=last + _LAST_SAMPLE_DELAY,
        busy_seconds__gt=0,
    )
    for sample in samples.order_by("ended_at"):
        yield Sample(
            worker=segment.worker,
            generation=segment.generation,
            window=sample.counter_epoch,
            ended=sample.ended_at.timestamp(),
            **{gauge: getattr(sample, gauge) for gauge in _GAUGES},
        )
        if sample.ended_at >= last:
            return


def _foreign_requests(run: Run, job: Job, timeline: Timeline) -> int:
    """Count other jobs' requests during the run: those traced, and those still running."""
    traced = leased = Q(pk__in=[])
    for first, last in timeline.spans:
        traced |= Q(settled_at__gt=_moment(first), leased_at__lt=_moment(last))
        leased |= Q(created_at__lt=_moment(last))
    traces = RequestTrace.objects.filter(traced, job__revision=run.revision).exclude(job=job)
    leases = Lease.objects.filter(leased, job__revision=run.revision).exclude(job=job)
    running = Request.objects.filter(job__in=leases.values("job"), lease__in=leases)
    return traces.count() + running.count()


def _publish_throughput(run: Run, job: Job, segments: list[Segment]) -> None:
    """Record the run's throughput for `compare_costs`, if it is that of an undisturbed GPU."""
    gpus = re.fullmatch(r"(\d+) x ([^,]+)", machine_of(run.hardware))
    undisturbed = len(segments) == len(run.workers) and not (
        run.recording.foreign_requests or run.policy_faults
    )
    whole = job.answered_requests == run.corpus.requests >= ENOUGH_FOR_THROUGHPUT
    if gpus and undisturbed and whole and not run.is_simulated and run.slots != 1:
        measured = Measurement(
            gpu_name=gpus[2],
            gpu_count=int(gpus[1]),
            input_tokens=job.input_tokens,
            output_tokens=job.output_tokens,
            seconds=Timeline(segments).seconds * len(run.workers),
            source=run.name,
        )
        record_throughput(measured, run.revision.repository, run.revision.revision)


def _moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
