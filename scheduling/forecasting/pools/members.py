"""Reads the workers that can run the pools' models, and how long their loads have taken."""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import msgspec
from django.conf import settings
from django.db.models import F, Q, Window
from django.db.models.functions import RowNumber

from scheduling.fleet.pools import failures_of, paused_names
from scheduling.fleet.workers import TAKES_IMAGES, is_ready, live_workers
from scheduling.models import Job, ModelLoad, PooledWorker, ServedModel, Worker
from scheduling.policy.pools.values import LOAD_MARGIN, Ability, PoolWorker
from workers.pool_messages import Offer, PoolState

GUESSED_LOAD_SECONDS = 5 * 60
RECENT_LOADS = 3
_SWAP_BEFORE_EXIT_SECONDS = 20  # For the last call's rolling job to end, and a plan to follow.
_OVERDUE_LOADS = 2  # A load that takes this many times its bound no longer keeps its worker.

Kind = tuple[int, str, str]  # A served model's id, an engine and its hardware.


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """A pooled worker, or a worker of one of the pools' models."""

    worker: PoolWorker  # Its abilities know its load times, and not yet its speeds.
    # By model id: the `Worker` that it is with that model, or an unsaved one like it.
    rows: Mapping[int, Worker]
    pooled: PooledWorker | None = None


def read_members(
    pooled: Sequence[PooledWorker], models: Mapping[str, ServedModel], now: datetime
) -> list[Member]:
    """The workers that are not drained. `models` are those that `pooled` offer, by name."""
    paused, names = paused_names(pooled), [worker.name for worker in pooled]
    reader = _Reader(models, names, now)
    others = live_workers(now).filter(served_model__in=models.values(), paused=False)
    # A worker that cannot run all of its model's jobs must not keep the pool from loading it.
    with_images = Job.objects.filter(status=Job.Status.IN_PROGRESS, has_images=True)
    others = others.filter(TAKES_IMAGES | ~Q(revision__in=with_images.values("revision")))
    others = others.filter(is_outdated=False).exclude(name__in=names).order_by("pk")
    return [
        *map(reader.of_one_model, _for_their_adapters(list(others))),
        *(reader.of_pooled(worker) for worker in pooled if worker.name not in paused),
    ]


def _for_their_adapters(workers: list[Worker]) -> Iterator[Worker]:
    """Those that can run all of their revision's jobs. One that can run only its promises counts
    until they end, or they would take the time of the pool's other promises."""
    running = Job.objects.filter(
        status=Job.Status.IN_PROGRESS,
        revision__in={worker.revision_id for worker in workers},
        revision__served_model__has_adapters=True,
    )
    kind = ("revision", "adapter", "strict")
    jobs = list(running.select_related("adapter").only(*kind).order_by().distinct(*kind))
    for worker in workers:
        own = [job for job in jobs if job.revision_id == worker.revision_id]
        needed = [job.adapter for job in [job for job in own if job.strict] or own if job.adapter]
        if all(worker.takes_adapter(each) or worker.would_reload_for(each) for each in needed):
            yield worker


def has_failed(worker: PooledWorker) -> bool:
    return worker.state == PoolState.FAILED and worker.order_taken == worker.order


class _Reader:
    def __init__(self, models: Mapping[str, ServedModel], names: list[str], now: datetime) -> None:
        self._models, self._now = models, now
        rows = Worker.objects.filter(served_model__in=models.values()).exclude(last_seen_at=None)
        self._own = {(w.name, w.served_model_id): w for w in rows.filter(name__in=names)}
        kind = ("served_model_id", "engine", "hardware")
        latest = rows.order_by(*kind, "-last_seen_at").distinct(*kind)
        self._alike = {_kind_of(row): row for row in latest}
        loads = ModelLoad.objects.filter(served_model__in=models.values(), load_seconds__gte=0)
        rank = Window(RowNumber(), partition_by=[F(name) for name in kind], order_by=F("pk").desc())
        self._loads = defaultdict[Kind, list[float]](list)
        for model, engine, hardware, seconds in (
            loads.annotate(rank=rank)
            .filter(rank__lte=RECENT_LOADS)
            .values_list(*kind, "load_seconds")
        ):
            self._loads[model, engine, hardware].append(seconds or 0)

    def of_one_model(self, row: Worker) -> Member:
        model, is_up = row.served_model_id, is_ready(row, self._now)
        load = self._ability(_kind_of(row)).load_seconds
        worker = PoolWorker(
            name=f"{row.name}:{model}",
            models={model: Ability(can_promise=is_up)},
            model=model,
            ready_in=0 if is_up else _left(load, self._since(row.started_at)),
        )
        return Member(worker=worker, rows={model: row})

    def of_pooled(self, pooled: PooledWorker) -> Member:
        failures, rows, abilities = failures_of(pooled), {}, {}
        held = pooled.wanted_id if pooled.planned_at and not has_failed(pooled) else None
        offers = msgspec.convert(pooled.offers, list[Offer])
        for offer in offers:
            served, failure = self._models.get(offer.model), failures.get(offer.model)
            if served and (failure is None or failure.retry_at <= self._now):
                model = served.pk
                rows[model] = self._row(pooled, model, offer)
                abilities[model] = self._ability(_kind_of(rows[model]), has_failed=bool(failure))
        if held is None or held not in abilities:
            worker = PoolWorker(name=pooled.name, models=abilities, is_new=not pooled.ready_at)
        else:
            exits_after = min(offer.idle_seconds or math.inf for offer in offers)
            worker = self._holding(pooled, held, abilities, exits_after)
        return Member(worker=worker, rows=rows, pooled=pooled)

    def _holding(
        self, pooled: PooledWorker, held: int, abilities: Mapping[int, Ability], exits_after: float
    ) -> PoolWorker:
        ability, has_it = abilities[held], pooled.model_id == held
        stays_for, unloads_in = ability.load_seconds, math.inf
        if has_it and pooled.state == PoolState.READY:
            ready_in, ready_for = 0.0, self._since(pooled.ready_at)
            stays_for -= ready_for
            unloads_in = settings.POOL_IDLE_SECONDS - min(ready_for, self._since(pooled.busy_at))
        elif has_it and pooled.state == PoolState.LOADING:
            loading_for = self._since(pooled.loading_at)
            ready_in = _left(ability.load_seconds, loading_for)
            stays_for *= loading_for < _OVERDUE_LOADS * ability.load_bound
        else:
            ready_in = ability.load_seconds
        # A worker that waited for more calls until it exited would leave other models' jobs behind.
        linger_seconds = min(ability.load_seconds, exits_after - _SWAP_BEFORE_EXIT_SECONDS)
        return PoolWorker(
            name=pooled.name,
            models=abilities,
            model=held,
            ready_in=ready_in,
            stays_for=stays_for,
            lingers_for=max(0, linger_seconds - self._since(pooled.called_at)),
            unloads_in=unloads_in,
        )

    def _row(self, pooled: PooledWorker, model: int, offer: Offer) -> Worker:
        kind = (model, offer.engine, offer.hardware)
        own = self._own.get((pooled.name, model))
        if own and _kind_of(own) == kind:
            return own
        blank = Worker(served_model_id=model, engine=offer.engine, hardware=offer.hardware)
        row = copy.copy(self._alike.get(kind, blank))
        row.pk, row.slots, row.revision_id = -pooled.pk, offer.slots, None
        return row

    def _ability(self, kind: Kind, *, has_failed: bool = False) -> Ability:
        """Until a load is measured, it is taken to be as slow as any other on that engine."""
        measured = self._loads.get(kind)
        others = [s for other, each in self._loads.items() if other[1] == kind[1] for s in each]
        seconds = measured or [max(others, default=GUESSED_LOAD_SECONDS)]
        return Ability(
            load_seconds=statistics.median(seconds),
            load_bound=LOAD_MARGIN * max(seconds),
            can_promise=bool(measured) and not has_failed,
        )

    def _since(self, moment: datetime | None) -> float:
        return max(0, (self._now - moment).total_seconds()) if moment else math.inf


def _left(load_seconds: float, loading_for: float) -> float:
    """The rest of a load. One that is overdue may hang, and is taken to need as long again."""
    return abs(load_seconds - loading_for)


def _kind_of(row: Worker) -> Kind:
    return row.served_model_id, row.engine, row.hardware
