"""Fits and stores a speed for each kind of worker: a revision, an engine and its hardware."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings

from scheduling.models import SpeedFit, Worker, WorkerSample
from scheduling.policy.capacity import Capacity, Overhead, WorkerSpeed
from scheduling.policy.speed import KindSpeed, Sample, Speed, fit_kind

_MAX_SAMPLES = 1000
# A fit is calibrated after this much busy time or, on a very fast engine, this many tokens.
ENOUGH_BUSY_SECONDS = 10
ENOUGH_OUTPUT_TOKENS = 100_000
ENOUGH_EMBEDDED_TOKENS = 1_000_000
ENOUGH_SAMPLES = 3
MAX_FIT_AGE = timedelta(days=7)


@dataclass(frozen=True, slots=True)
class SpeedModel:
    """The speed of one revision's ready workers. Those of an unmeasured kind are not counted."""

    capacity: Capacity
    workers: int
    fits: list[SpeedFit]
    has_enough_samples: bool
    gives_way: bool = False  # All of the counted workers do.

    @property
    def calibrated(self) -> bool:
        return bool(settings.ESTIMATOR_CALIBRATED) and self.has_enough_samples

    @property
    def basis(self) -> str:
        """A digest of the fits used. Only predictions with the same basis share their errors."""
        ids = sorted(fit.pk for fit in self.fits)
        return hashlib.sha256(str(ids).encode()).hexdigest() if self.has_enough_samples else ""

    def provenance(self, now: datetime) -> list[dict[str, Any]]:
        return [
            {
                "engine": fit.engine,
                "hardware": fit.hardware,
                "samples": fit.samples,
                "busy_seconds": round(fit.busy_seconds, 1),
                "age_seconds": round((now - fit.newest_sample_at).total_seconds()),
                "speed": fit.speed,
            }
            for fit in self.fits
        ]


def speed_model_of(workers: Sequence[Worker], now: datetime) -> SpeedModel | None:
    """The speed model of these workers of one revision, from stored fits. None without any."""
    stored = SpeedFit.objects.filter(revision__in={worker.revision_id for worker in workers})
    fits = {(fit.engine, fit.hardware): fit for fit in stored}
    measured = [(w, fit) for w in workers if (fit := fits.get((w.engine, w.hardware)))]
    # A new kind of worker must not take away the calibration of the others.
    calibrated = [(worker, fit) for worker, fit in measured if _has_enough_samples(fit, now)]
    if not (counted := calibrated or measured):
        return None
    kinds = {fit: _stored_speed(fit) for _, fit in counted}
    speeds = {worker.pk: _worker_speed(worker, kinds[fit]) for worker, fit in counted}
    overhead = Overhead(1 / settings.CONTROL_REQUESTS_PER_SECOND, settings.ROUND_TRIP_SECONDS)
    used = sorted(kinds, key=lambda fit: fit.pk)
    gives_way = all(speed.gives_way for speed in speeds.values())
    capacity = Capacity.of(speeds, overhead)
    return SpeedModel(capacity, len(counted), used, bool(calibrated), gives_way)


def _stored_speed(fit: SpeedFit) -> KindSpeed:
    return KindSpeed(Speed(**fit.speed), {int(key): each for key, each in fit.slowness.items()})


def _worker_speed(worker: Worker, kind: KindSpeed) -> WorkerSpeed:
    return WorkerSpeed(
        speed=kind.of_worker(worker.pk),
        # A pause for KV pressure ends by itself, so it does not count as having no slots.
        slots=worker.slots or worker.configured_slots or 1,
        kv_limited_concurrency=worker.kv_limited_concurrency,
        kv_tokens=worker.telemetry.get("kv_tokens") or math.inf,
        kv_block_tokens=worker.telemetry.get("kv_block_tokens") or math.inf,
        gives_way="usable_slots" in worker.telemetry,
    )


def learn_speeds(workers: Sequence[Worker]) -> None:
    """Refits the speed of each kind among these workers that has new samples."""
    for revision_id, engine, hardware in {(w.revision_id, w.engine, w.hardware) for w in workers}:
        _learn({"revision_id": revision_id, "engine": engine, "hardware": hardware})


def _learn(kind: dict[str, Any]) -> None:
    samples = WorkerSample.objects.filter(
        **kind, busy_seconds__gt=0, steps__gt=0, input_tokens__gte=0, output_tokens__gte=0
    ).order_by("-ended_at")
    newest = samples.values_list("ended_at", flat=True).first()
    earlier = SpeedFit.objects.filter(**kind).first()
    if newest is None or (earlier and earlier.newest_sample_at == newest):
        return
    latest = samples.values_list("worker", *Sample._fields)[:_MAX_SAMPLES]
    by_worker = [(worker_id, Sample(*row)) for worker_id, *row in latest]
    if fit := fit_kind(by_worker, _stored_speed(earlier) if earlier else None):
        rows = [sample for _, sample in by_worker]
        fields = {
            "speed": asdict(fit.speed),
            "slowness": fit.slowness,
            "samples": len(rows),
            "busy_seconds": sum(row.busy_seconds for row in rows),
            "input_tokens": int(sum(row.input_tokens for row in rows)),
            "output_tokens": int(sum(row.output_tokens for row in rows)),
            "newest_sample_at": newest,
        }
        SpeedFit.objects.bulk_create(
            [SpeedFit(**kind, **fields)],
            update_conflicts=True,
            unique_fields=["revision", "engine", "hardware"],
            update_fields=list(fields),
        )


def _has_enough_samples(fit: SpeedFit, now: datetime) -> bool:
    embedded = 0 if fit.output_tokens else fit.input_tokens
    worked = fit.output_tokens >= ENOUGH_OUTPUT_TOKENS or embedded >= ENOUGH_EMBEDDED_TOKENS
    return (
        (fit.busy_seconds >= ENOUGH_BUSY_SECONDS or worked)
        and fit.samples >= ENOUGH_SAMPLES
        and now - fit.newest_sample_at <= MAX_FIT_AGE
    )
