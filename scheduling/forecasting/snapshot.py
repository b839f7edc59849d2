"""A snapshot of one revision's workers and backlog, on which predictions and admission run."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

from scheduling.backlog.leases import in_flight
from scheduling.backlog.open_jobs import Backlog, read_backlog, scheduling_rules
from scheduling.fleet.workers import ready_workers
from scheduling.forecasting.speeds import SpeedModel, learn_speeds, speed_model_of
from scheduling.models import Job, ModelRevision, ServedModel
from scheduling.policy.admission import AdmissionTest
from scheduling.policy.backlog import OpenJob, TenantUsage
from scheduling.policy.estimator import DeadlineEstimator
from scheduling.policy.lengths import Lengths


class Forecast(NamedTuple):
    median: float  # Seconds from now.
    contention_delay: float  # Seconds that later jobs could add; see `policy.bounds`.


@dataclass(frozen=True, slots=True)
class Snapshot:
    now: datetime
    model: ServedModel
    backlog: Backlog
    has_workers: bool
    speed_model: SpeedModel | None

    @classmethod
    def read(cls, revision: ModelRevision, now: datetime) -> Self:
        model = ServedModel.objects.get(pk=revision.served_model_id)
        workers = list(ready_workers(now).filter(revision=revision))
        learn_speeds(workers)
        backlog = read_backlog(model, revision.pk, in_flight(model), now)
        return cls(now, model, backlog, bool(workers), speed_model_of(workers, now))

    def as_open_job(self, new: Job) -> OpenJob:
        """A job that is not admitted yet, in the form that the policies take."""
        count, worst = new.requests_to_run, new.worst_case_to_run
        if new.strict:  # Copying an answer takes time too, so a promise books its repeats.
            count, worst = new.open_requests, new.open_worst_case
        return OpenJob(
            id=new.pk or 0,
            tenant_id=new.tenant_id,
            time_left=(new.deadline_at - self.now).total_seconds(),
            promised=new.strict,
            queued=count,
            mean_input=worst.input / count,
            longest_input=new.longest_input,
            lengths=Lengths(**new.lengths),
        )

    def forecast(self, speed_model: SpeedModel, new: Sequence[Job] = ()) -> dict[int, Forecast]:
        """Forecasts by job id. A job whose tenant has a concurrency limit of 0 gets none."""
        tenants = self._tenants(new)
        jobs = [*self.backlog.jobs, *map(self.as_open_job, new)]
        runnable = [job for job in jobs if tenants[job.tenant_id].limit != 0]
        estimator = DeadlineEstimator(speed_model.capacity, scheduling_rules())
        medians = estimator.medians(runnable, tenants, self.model.virtual_time)
        contended = estimator.medians(runnable, tenants, self.model.virtual_time, contended=True)
        return {key: Forecast(end, max(0, contended[key] - end)) for key, end in medians.items()}

    def admission_test(self, speed_model: SpeedModel, new: Job) -> AdmissionTest:
        tenants = self._tenants([new])
        return AdmissionTest(self.backlog.jobs, tenants, speed_model.capacity, scheduling_rules())

    def _tenants(self, new: Sequence[Job]) -> dict[int, TenantUsage]:
        arriving = {
            job.tenant_id: TenantUsage(
                weight=job.tenant.weight, limit=job.tenant.max_concurrent_requests
            )
            for job in new
        }
        return arriving | self.backlog.tenants
