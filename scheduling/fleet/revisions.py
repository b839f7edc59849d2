"""Which revision of a served model each worker should load."""

from datetime import datetime
from functools import cached_property

from django.db.models import F

from scheduling.fleet.workers import live_workers
from scheduling.models import Job, ServedModel, Worker


class RevisionDemand:
    """Which of a model's revisions have jobs, and which have workers. Each is queried once."""

    def __init__(self, model: ServedModel, now: datetime) -> None:
        self._model, self._now = model, now

    def unserved(self, worker: Worker) -> list[int]:
        """Ids of the revisions with running jobs and no worker but this one, oldest first."""
        served = {revision for revision, name in self._workers if name != worker.name}
        return sorted(self._running.keys() - served)

    def should_move(self, worker: Worker) -> bool:
        """Whether the worker's revision has no job, while the current or an unserved one has."""
        if any(revision == worker.revision_id for revision, _, _ in self._active):
            return False
        return any(self._running.values()) or bool(self._running and self.unserved(worker))

    @cached_property
    def _running(self) -> dict[int, bool]:
        """The revisions with running jobs, and whether each is the current one."""
        running = Job.Status.IN_PROGRESS
        return {key: is_current for key, is_current, status in self._active if status == running}

    @cached_property
    def _active(self) -> list[tuple[int, bool, str]]:
        """(Revision id, is current, status) of active jobs, except those waiting for credit."""
        jobs = Job.objects.filter(
            status__in=Job.ACTIVE,
            revision__served_model=self._model,
            credit_needed_micro_usd__lte=F("tenant__wallet__available_micro_usd"),
        )
        return list(jobs.values_list("revision", "revision__is_current", "status").distinct())

    @cached_property
    def _workers(self) -> list[tuple[int, str]]:
        workers = live_workers(self._now).filter(served_model=self._model, is_outdated=False)
        return list(workers.values_list("revision", "name"))
