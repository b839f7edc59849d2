"""A snapshot of one revision's workers and backlog, on which predictions and admission run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from scheduling.backlog.leases import in_flight
from scheduling.backlog.open_jobs import (
    Backlog,
    finishing_seconds,
    read_backlog,
    scheduling_rules,
    split_off_suspects,
)
from scheduling.fleet.pools import pooled_workers_of
from scheduling.fleet.workers import ready_workers
from scheduling.forecasting.history import recent_traffic
from scheduling.forecasting.pools.snapshot import PoolOutlook, PoolSnapshot
from scheduling.forecasting.speeds import SpeedModel, learn_speeds, speed_model_of
from scheduling.models import Adapter, Job, ModelRevision, ServedModel
from scheduling.policy.admission import AdmissionTest
from scheduling.policy.backlog import OpenJob, TenantUsage
from scheduling.policy.bounds import Forecast
from scheduling.policy.estimator import DeadlineEstimator
from scheduling.policy.lengths import Lengths


@dataclass(frozen=True, slots=True)
class Snapshot:
    now: datetime
    model: ServedModel
    revision_id: int
    backlog: Backlog
    has_workers: bool
    speed_model: SpeedModel | None
    # Set if a pool serves the model. Its workers then count, whichever model they hold now.
    pools: PoolSnapshot | None = None

    @classmethod
    def read(
        cls,
        revision: ModelRevision,
        now: datetime,
        *,
        for_images: bool = False,
        adapter: Adapter | None = None,
        pools: PoolSnapshot | None = None,
    ) -> Self:
        """For images or an adapter, it counts only on the workers that take them. `pools`
        saves reading them again for each of their models."""
        model = ServedModel.objects.get(pk=revision.served_model_id)
        workers = list(ready_workers(now).filter(revision=revision))
        learn_speeds(workers)
        backlog = read_backlog(model, revision.pk, in_flight(model), now)
        if pools is None and pooled_workers_of(model, now).exists():
            pools = PoolSnapshot.read(now)
        able = [worker for worker in workers if worker.takes_adapter(adapter)]
        if able != workers or (adapter and pools and not pools.runs_adapters(model.pk)):
            # Without the pool's plan, a pooled worker's time could be promised twice.
            pooled = {each.worker.name for each in pools.members if each.pooled} if pools else set()
            able = [worker for worker in able if worker.name not in pooled]
            return cls(now, model, revision.pk, backlog, bool(able), speed_model_of(able, now))
        if pools and pools.serves(model.pk):
            speed_model = speed_model_of(pools.workers_for(model.pk, revision.pk), now)
            return cls(now, model, revision.pk, backlog, True, speed_model, pools)
        if revision.image_rule and (newer := [w for w in workers if w.takes_images]) != workers:
            running = Job.objects.filter(pk__in=[job.id for job in backlog.jobs])
            with_images = set(running.filter(has_images=True).values_list("pk", flat=True))
            if for_images or (with_images and newer):
                workers = newer
            else:  # They wait for a newer worker, and so delay no other job.
                backlog = backlog._replace(
                    jobs=[j for j in backlog.jobs if j.id not in with_images]
                )
        return cls(now, model, revision.pk, backlog, bool(workers), speed_model_of(workers, now))

    def as_open_job(self, new: Job, *, with_repeats: bool = False) -> OpenJob:
        """A job that is not admitted yet, in the form that the policies take."""
        count, worst = new.requests_to_run, new.worst_case_to_run
        if with_repeats:
            count, worst = new.open_requests, new.open_worst_case
        lengths = Lengths(**new.lengths)
        output = new.open_requests * lengths.mean_bound
        return OpenJob(
            id=new.pk or 0,
            tenant_id=new.tenant_id,
            time_left=(new.deadline_at - self.now).total_seconds(),
            promised=new.strict,
            queued=count,
            mean_input=worst.input / count,
            shared_input=new.shared_input_share * worst.input / count,
            longest_input=new.longest_input,
            lengths=lengths,
            finishing_seconds=finishing_seconds(
                new.result_bytes + new.result_bytes_per_token * output
            ),
        )

    def backlog_with(self, new: Sequence[Job]) -> Backlog:
        return Backlog([*self.backlog.jobs, *map(self.as_open_job, new)], self._tenants(new))

    def forecast(
        self, speed_model: SpeedModel, new: Sequence[Job] = (), *, of: Collection[int]
    ) -> dict[int, Forecast]:
        """Forecasts for the job ids in `of`, among the running jobs and these new ones.
        A job whose tenant has a concurrency limit of 0 gets none."""
        jobs, tenants = self.backlog_with(new)
        runnable = [job for job in jobs if tenants[job.tenant_id].limit != 0]
        traffic = recent_traffic(self.revision_id, self.now)
        outlook: PoolOutlook | None = PoolOutlook(speed_model.capacity, {})
        if self.pools:
            pools = self.pools.with_backlog(self.model, self.revision_id, Backlog(jobs, tenants))
            outlook = pools.outlook(self.revision_id)
        if outlook is None:
            return {}
        estimator = DeadlineEstimator(outlook.capacity, scheduling_rules(), traffic)
        forecasts = estimator.forecasts(runnable, tenants, self.model.virtual_time, of=of)
        return {key: outlook.after_wait(key, each) for key, each in forecasts.items()}

    def admission_test(self, speed_model: SpeedModel, new: Job) -> AdmissionTest:
        backlog = Backlog(self.backlog.jobs, self._tenants([new]))
        return AdmissionTest(
            backlog.jobs,
            backlog.tenants,
            speed_model.capacity.for_promises,
            scheduling_rules(),
            split_off_suspects(self.backlog)[1],
            self.pools.promise_test(self.model, self.revision_id, backlog) if self.pools else None,
        )

    def _tenants(self, new: Sequence[Job]) -> dict[int, TenantUsage]:
        arriving = {
            job.tenant_id: TenantUsage(
                weight=job.tenant.weight, limit=job.tenant.max_concurrent_requests
            )
            for job in new
        }
        return arriving | self.backlog.tenants
