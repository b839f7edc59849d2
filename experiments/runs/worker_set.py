"""The workers that a run measures, and the checks that they stay the same throughout."""

from dataclasses import dataclass

from django.db.models import QuerySet

from billing.errors import ConflictError, DomainError
from experiments.models import Run
from experiments.proposals.approvals import authorise
from providers.models import Instance
from scheduling.catalog.served_models import get_model
from scheduling.fleet.workers import ready_workers
from scheduling.models import Job, ModelRevision, ServedModel, Worker


@dataclass(frozen=True, slots=True)
class WorkerSet:
    revision: ModelRevision
    workers: list[Worker]
    instance: Instance | None

    @property
    def identity(self) -> dict[str, object]:
        """The fields of a run that say where it ran."""
        return {
            "engine": self.workers[0].engine,
            "hardware": self.workers[0].hardware,
            "workers": [worker.name for worker in self.workers],
            "instance": self.instance,
        }


def choose_model(name: str | None) -> ServedModel:
    if name:
        return get_model(name)
    models = list(ServedModel.objects.filter(workers__in=ready_workers()).distinct())
    if not models:
        raise DomainError("No worker is ready: start one, or wait until it has loaded its model.")
    if len(models) > 1:
        names = ", ".join(model.name for model in models)
        raise DomainError(f"Several models have workers ({names}): choose one with --model.")
    return models[0]


def workers_of(revision: ModelRevision) -> QuerySet[Worker]:
    return ready_workers().filter(revision=revision).order_by("name")


def find_workers(revision: ModelRevision) -> WorkerSet:
    """Find every worker that would get the run's requests. A rented one needs its approval."""
    workers = list(workers_of(revision))
    if not workers:
        raise DomainError(
            f"No worker is ready for {revision}: start one, or wait until it has loaded its model."
        )
    rented = Instance.objects.open().filter(model_name=revision.served_model.name)
    instance = rented.filter(name__in=[worker.name for worker in workers]).first()
    if len({(w.engine, w.hardware) for w in workers}) > 1 or (instance and len(workers) > 1):
        listing = "; ".join(f"{w} is {w.engine} on {w.hardware}" for w in workers)
        raise DomainError(
            f"A run measures workers of one kind, or one rented instance ({listing}): pause the "
            "others in the admin."
        )
    if instance:
        authorise(instance, workers[0])
    return WorkerSet(revision, workers, instance)


def require_same(run: Run, measured: WorkerSet) -> None:
    for field, value in measured.identity.items():
        if getattr(run, field) != value:
            raise ConflictError(
                f"{run} began with the {field} {getattr(run, field)}, and would now have {value}: "
                "bring the same workers back, or use a new name."
            )


def require_quiet(model: ServedModel) -> None:
    others = Job.objects.filter(revision__served_model=model, status=Job.Status.IN_PROGRESS)
    if count := others.exclude(tenant__in=Run.objects.values("tenant")).count():
        raise ConflictError(
            f"{count} other job(s) are running on {model}. They would skew the figures, and the "
            "policy would slow them: wait, or give --allow-traffic."
        )


def deviation(run: Run, worker: Worker) -> str | None:
    """How a worker, by its last heartbeat, differs from the run's policy."""
    wanted = Worker.SlotPolicy.FIXED if run.slots else Worker.SlotPolicy.ADAPTIVE
    if worker.slot_policy != wanted:
        return f"{worker} has {worker.slot_policy} slots"
    if run.slots and worker.reported_slots != run.slots:
        return f"{worker} reports {worker.reported_slots} slots"
    return None
