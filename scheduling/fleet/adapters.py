"""When a worker must reload its model, to make room for adapters that were registered since."""

from datetime import datetime, timedelta
from functools import cached_property

from django.conf import settings
from django.db.models import Max, Q

from scheduling.models import Adapter, Job, ServedModel, Worker
from workers.messages import Feature, WorkerState


class AdapterDemand:
    """What a model's adapters ask of its workers, in one pass. Each fact is queried once."""

    def __init__(self, model: ServedModel, now: datetime) -> None:
        self._model, self._now = model, now

    @cached_property
    def highest_rank(self) -> int:
        """Of the adapters that take jobs or still have some. 0 if there are none."""
        if not self._model.has_adapters:
            return 0
        used = Job.objects.filter(status__in=Job.ACTIVE).values("adapter")
        wanted = Q(is_current=True, served_model__accepts_jobs=True) | Q(pk__in=used)
        adapters = Adapter.objects.filter(wanted, served_model__base=self._model)
        return int(adapters.aggregate(rank=Max("rank", default=0))["rank"])

    def should_reload(self, worker: Worker) -> bool:
        """Whether a job waits for room in this worker. Workers go one at a time, in the order of
        their ids, and not while a promise may need them."""
        if not (self._model.has_adapters and self._lacks_room(worker)):
            return False
        if any(strict and rank <= worker.adapter_rank for rank, strict in self._jobs_of(worker)):
            return False
        others = [each for each in self._workers if each.revision_id == worker.revision_id]
        if any(each.state not in (WorkerState.READY, WorkerState.STANDBY) for each in others):
            return False
        return worker == next(filter(self._lacks_room, others), None)

    def _lacks_room(self, worker: Worker) -> bool:
        if worker.state != WorkerState.READY or Feature.ADAPTERS not in worker.features:
            return False
        return any(rank > worker.adapter_rank for rank, _ in self._jobs_of(worker))

    def _jobs_of(self, worker: Worker) -> list[tuple[int, bool]]:
        return [
            (rank or 0, strict) for key, rank, strict in self._jobs if key == worker.revision_id
        ]

    @cached_property
    def _jobs(self) -> list[tuple[int, int | None, bool]]:
        """(Revision id, adapter's rank, is a promise) of the running jobs."""
        jobs = Job.objects.filter(status=Job.Status.IN_PROGRESS, revision__served_model=self._model)
        return list(jobs.values_list("revision", "adapter__rank", "strict").distinct())

    @cached_property
    def _workers(self) -> list[Worker]:
        """Those heard from lately. One that has just stopped may be about to load."""
        since = self._now - timedelta(seconds=settings.WORKER_SILENT_SECONDS)
        return list(self._model.workers.filter(last_seen_at__gte=since).order_by("pk"))
