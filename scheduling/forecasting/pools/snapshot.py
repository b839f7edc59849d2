"""A snapshot of every pool's workers and backlogs, on which placement and its forecasts run.

All pools are planned together, since two of them may share a model.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple, Self

from scheduling.backlog.leases import in_flight
from scheduling.backlog.open_jobs import Backlog, read_backlog, scheduling_rules
from scheduling.fleet.pools import live_pooled_workers
from scheduling.forecasting.pools.members import Member, read_members
from scheduling.forecasting.speeds import SpeedModel, speed_model_of
from scheduling.models import Job, ModelRevision, ServedModel, Worker
from scheduling.policy.backlog import OpenJob
from scheduling.policy.bounds import Forecast
from scheduling.policy.capacity import Capacity
from scheduling.policy.pools.demand import Demand
from scheduling.policy.pools.placement import late_promises, place
from scheduling.policy.pools.values import Ability, ModelBacklog, Plan, PoolJob, PoolWorker, Turn
from workers.messages import Feature


class PoolOutlook(NamedTuple):
    """What the plan gives one revision's jobs."""

    capacity: Capacity  # Of the workers that will run them.
    waits: Mapping[int, float]  # By job id: seconds lost to loads and to other models' turns.

    def after_wait(self, job_id: int, forecast: Forecast) -> Forecast:
        return forecast._replace(median=forecast.median + self.waits.get(job_id, 0))


@dataclass(frozen=True, kw_only=True)
class _RevisionLoad:
    """One revision's jobs, and the speed of the workers that could run them."""

    model: ServedModel
    backlog: Backlog
    speed_model: SpeedModel | None

    @cached_property
    def demand(self) -> Demand:
        jobs, tenants = self.backlog
        return Demand(
            jobs=[job for job in jobs if tenants[job.tenant_id].limit != 0],
            tenants=tenants,
            virtual_time=self.model.virtual_time,
            capacity=self._typical,
            rules=scheduling_rules(),
        )

    @cached_property
    def jobs(self) -> ModelBacklog:
        return self.demand.backlog() if self.demand.jobs else ModelBacklog(jobs=[])

    def apply_speed(self, ability: Ability, row: Worker) -> Ability:
        speeds, typical = self.speed_model, self._typical
        if not (speeds and typical and (own := speeds.capacity.workers.get(row.pk))):
            return replace(ability, can_promise=False)
        is_counted = speeds.has_enough_samples and row.pk in speeds.capacity.for_promises.workers
        speed = self._seconds_on(typical) / self._seconds_on(own)
        return replace(ability, speed=speed, can_promise=ability.can_promise and is_counted)

    @cached_property
    def _typical(self) -> Capacity | None:
        if self.speed_model is None:
            return None
        ranked = sorted(self.speed_model.capacity.workers.values(), key=self._seconds_on)
        return ranked[len(ranked) // 2]

    def _seconds_on(self, capacity: Capacity) -> float:
        seconds = sum(job.requests * job.request_seconds(capacity) for job in self.backlog.jobs)
        return max(seconds, 1e-9)


@dataclass(frozen=True)
class PoolSnapshot:
    now: datetime
    members: Sequence[Member]
    _loads: Mapping[int, _RevisionLoad]  # By revision id.

    @classmethod
    def read(cls, now: datetime) -> Self:
        pooled = list(live_pooled_workers(now).order_by("name"))
        if not pooled:
            return cls(now, [], {})
        names = {name for worker in pooled for name in worker.model_names}
        models = {model.name: model for model in ServedModel.objects.filter(name__in=names)}
        snapshot = cls(now, read_members(pooled, models, now), {})
        running = Job.objects.filter(status=Job.Status.IN_PROGRESS).values("revision")
        revisions = ModelRevision.objects.filter(pk__in=running, served_model__in=models.values())
        for revision in revisions.select_related("served_model"):
            model = revision.served_model
            backlog = read_backlog(model, revision.pk, in_flight(model), now)
            snapshot = snapshot.with_backlog(model, revision.pk, backlog)
        return snapshot

    def with_backlog(self, model: ServedModel, revision_id: int, backlog: Backlog) -> Self:
        """The snapshot with this in place of the revision's backlog."""
        if known := self._loads.get(revision_id):
            load = replace(known, backlog=backlog)
        else:
            speed_model = speed_model_of(self.workers_for(model.pk, revision_id), self.now)
            load = _RevisionLoad(model=model, backlog=backlog, speed_model=speed_model)
        return replace(self, _loads={**self._loads, revision_id: load})

    def serves(self, model_id: int) -> bool:
        return any(member.pooled and model_id in member.rows for member in self.members)

    def runs_adapters(self, model_id: int) -> bool:
        """Whether every worker that has loaded the model said that it takes adapters."""
        rows = [member.rows[model_id] for member in self.members if model_id in member.rows]
        return all(Feature.ADAPTERS in row.features for row in rows if row.last_seen_at)

    def workers_for(
        self, model_id: int, revision_id: int, names: Collection[str] | None = None
    ) -> list[Worker]:
        """The workers that could run the revision, as they would be. They must not be saved."""
        rows = []
        for member in self.members:
            if model_id in member.rows and (names is None or member.worker.name in names):
                rows.append(copy.copy(member.rows[model_id]))
                rows[-1].revision_id = revision_id
        return rows

    @cached_property
    def backlogs(self) -> dict[int, ModelBacklog]:
        return self._by_model(lambda load: load.jobs)

    @cached_property
    def plan(self) -> Plan:
        return place(self._workers, self.backlogs)

    def can_promise_on(self, model_id: int) -> bool:
        """Whether any worker's speed and load time are measured for the model's jobs."""
        return any(w.models[model_id].can_promise for w in self._workers if model_id in w.models)

    def promise_test(
        self, model: ServedModel, revision_id: int, backlog: Backlog
    ) -> Callable[[OpenJob], bool]:
        """Tests whether one more promise can be kept, without breaking any on any model."""
        already_late = self.with_backlog(model, revision_id, backlog)._late_promises()

        def fits(new: OpenJob) -> bool:
            jobs = [*backlog.jobs, replace(new, promised=True)]  # A quote's job is not strict.
            snapshot = self.with_backlog(model, revision_id, backlog._replace(jobs=jobs))
            late = snapshot._late_promises()
            everything = (job for load in snapshot._loads.values() for job in load.backlog.jobs)
            later = {job.id for job in everything if job.time_left >= new.time_left}
            return new.time_left > 0 and late <= already_late and late.isdisjoint(later)

        return fits

    def outlook(self, revision_id: int) -> PoolOutlook | None:
        """None if no worker of a known speed will run the revision's jobs."""
        model = self._loads[revision_id].model.pk
        if model not in self.backlogs:
            return None
        works = {job.id: job.work for job in self.backlogs[model].jobs}
        ends = {key: self.plan.finish_in(model, work) for key, work in works.items()}
        turns = self.plan.turns_of(model)
        speeds = {name: turn.speed for name, turn in turns if turn.ready_in <= max(ends.values())}
        speed_model = speed_model_of(self.workers_for(model, revision_id, speeds), self.now)
        if speed_model is None:
            return None
        together = sum(speeds.values())
        waits = {key: max(0, ends[key] - work / together) for key, work in works.items()}
        return PoolOutlook(speed_model.capacity, waits)

    def turn_for_call(self, model_id: int, wait: float) -> tuple[PoolWorker, Turn] | None:
        """The first turn that the model would get, if a call began to wait for it."""
        call = ModelBacklog(jobs=[PoolJob(id=0, due_in=wait, window=wait, work=1, is_call=True)])
        backlog = call.then(self.backlogs[model_id]) if model_id in self.backlogs else call
        plan = place(self._workers, self.backlogs | {model_id: backlog})
        workers = {worker.name: worker for worker in self._workers}
        turns = [(workers[name], turn) for name, turn in plan.turns_of(model_id)]
        return min(turns, key=lambda pair: pair[1].ready_in, default=None)

    def _late_promises(self) -> set[int]:
        return late_promises(self._workers, self._by_model(lambda load: load.demand.promises()))

    def _by_model(self, read: Callable[[_RevisionLoad], ModelBacklog]) -> dict[int, ModelBacklog]:
        """Each model's backlog. A worker runs one revision's jobs after another's."""
        backlogs: dict[int, ModelBacklog] = {}
        for _, load in sorted(self._loads.items()):
            if (backlog := read(load)).jobs:
                earlier = backlogs.get(load.model.pk)
                backlogs[load.model.pk] = earlier.then(backlog) if earlier else backlog
        return backlogs

    @cached_property
    def _workers(self) -> list[PoolWorker]:
        revisions: dict[int, list[int]] = {}
        for key, load in sorted(self._loads.items()):
            if load.backlog.jobs:
                revisions.setdefault(load.model.pk, []).append(key)
        return [
            self._with_speeds(member, revisions)
            for member in self.members
            # A worker of one model counts only if all of that model's jobs are on its revision.
            if member.pooled
            or all({*revisions.get(m, ())} <= {row.revision_id} for m, row in member.rows.items())
        ]

    def _with_speeds(self, member: Member, revisions: Mapping[int, list[int]]) -> PoolWorker:
        worker, abilities = member.worker, dict(member.worker.models)
        for model in abilities.keys() & revisions.keys():
            row, wanted = member.rows[model], revisions[model]
            ability = self._loads[wanted[0]].apply_speed(abilities[model], row)
            # A worker changes revision by a restart, which no plan orders.
            is_running = model == worker.model and not worker.ready_in
            if len(wanted) > 1 or (is_running and row.revision_id not in wanted):
                ability = replace(ability, can_promise=False)
            abilities[model] = ability
        return replace(worker, models=abilities)
