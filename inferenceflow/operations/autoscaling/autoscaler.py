"""The loop of `autoscale`: settle the launches, plan, store the plans, and act on them."""

import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from django.db import connection
from django.db.models import QuerySet
from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.operations.autoscaling import launches
from inferenceflow.operations.autoscaling.launcher import Launcher
from scheduling.dispatcher.outages import SERVER_ERRORS
from scheduling.forecasting import scaling
from scheduling.forecasting.planning import GUESSED_RENTING_SECONDS
from scheduling.locks import try_task_lock
from scheduling.models import ModelRevision, ScalingPlan, ServedModel
from scheduling.policy.scaling import IDLE_SECONDS, Load, Plan, plan_together, plan_workers

logger = logging.getLogger(__name__)

KEDA = "keda"
_AT_THE_LIMIT = "It waits for another model's worker to end, or for a higher limit."


@dataclass(frozen=True, slots=True)
class Decision:
    revision: ModelRevision
    load: Load
    plan: Plan
    blocker: str


@dataclass(frozen=True, kw_only=True)
class Autoscaler:
    launcher: Launcher | None  # None only plans, for KEDA to act on the metric.
    model_names: Sequence[str] = ()  # Empty for every served model.
    most_workers: int = 1
    start_seconds: float | None = None  # None to measure it.
    idle_seconds: float = IDLE_SECONDS
    engine: str = "vllm"
    worker_arguments: Sequence[str] = ()

    def run(self, stop: threading.Event, interval: float) -> None:
        """Until `stop` is set. Workers go on afterwards, and exit when they are idle."""
        while not stop.is_set():
            try:
                self.step()
            except SERVER_ERRORS as error:
                logger.warning("waiting for PostgreSQL or Redis: %s", str(error).partition("\n")[0])
                connection.close()
            stop.wait(interval)
        self._plans().delete()

    def step(self) -> bool:
        """Decide and act once. Returns False if another `autoscale` holds the lock."""
        with try_task_lock("autoscale") as acquired:
            if not acquired:
                return False
            blocker, now = self._settle(), timezone.now()
            for decision in self.decide(now, blocker):
                self._store(decision, now)
                if self.launcher:
                    self._act(self.launcher, decision)
        return True

    def decide(self, now: datetime, blocker: str = "") -> list[Decision]:
        """What to do for each revision. It starts, stops and stores nothing."""
        revisions = {each.pk: each for each in scaling.revisions_to_scale(self._models())}
        loads = {key: self._load(revision, now) for key, revision in revisions.items()}
        plans = {key: plan_workers(load) for key, load in loads.items()}
        blockers = dict.fromkeys(revisions, "")
        if launcher := self.launcher:
            for key, plan in plans.items():
                if plan.start or plan.next_start_in < math.inf:
                    blockers[key] = blocker or _blocker(launcher, revisions[key], loads[key], now)
            ours = launches.open_launches(launcher).filter(revision__in=revisions)
            plans |= plan_together(
                {key: load for key, load in loads.items() if not blockers[key]},
                room=min(self.most_workers - ours.count(), launcher.room()),
                stopping=ours.exclude(stopping_at=None).count(),
                idle_seconds=self.idle_seconds,
            )
        for key, plan in plans.items():
            if blockers[key]:
                plans[key] = replace(plan, start=0)
            elif plan.wanted and not (plan.start or loads[key].fleet):
                blockers[key] = _AT_THE_LIMIT
        return [Decision(each, loads[k], plans[k], blockers[k]) for k, each in revisions.items()]

    def _models(self) -> list[ServedModel]:
        models = ServedModel.objects.all()
        return list(models.filter(name__in=self.model_names) if self.model_names else models)

    @property
    def _launcher_name(self) -> str:
        return self.launcher.name if self.launcher else KEDA

    def _plans(self) -> QuerySet[ScalingPlan]:
        plans = ScalingPlan.objects.filter(launcher=self._launcher_name)
        return plans.filter(revision__served_model__in=self._models())

    def _settle(self) -> str:
        """Returns why the launcher cannot be seen, if so. Nothing may start until it can."""
        try:
            if self.launcher:
                launches.settle(self.launcher, timezone.now())
        except DomainError as error:
            logger.warning("%s", error)
            return str(error)
        return ""

    def _load(self, revision: ModelRevision, now: datetime) -> Load:
        guess = self.launcher.machine_seconds if self.launcher else GUESSED_RENTING_SECONDS
        startup = self.start_seconds or scaling.startup_seconds(
            revision.served_model, self._launcher_name, guess
        )
        load = scaling.read_load(revision, engine=self.engine, startup=startup, now=now)
        if not self.launcher:
            return load
        ours = launches.open_launches(self.launcher).filter(revision=revision, stopping_at=None)
        return replace(load, launched=min(ours.count(), len(load.fleet)))

    def _store(self, decision: Decision, now: datetime) -> None:
        plan = decision.plan
        is_planned = plan.next_start_in < math.inf
        fields = {
            "launcher": self._launcher_name,
            "engine": self.engine,
            "most_workers": self.most_workers,
            "startup_seconds": decision.load.startup_seconds,
            "wanted": plan.wanted,
            "starts_at": now + timedelta(seconds=plan.next_start_in) if is_planned else None,
            "reason": plan.reason,
            "blocker": decision.blocker,
            "made_at": now,
        }
        stored = ScalingPlan.objects.filter(revision=decision.revision)
        before = stored.values_list("reason", "blocker").first()
        after, _ = stored.update_or_create(revision=decision.revision, defaults=fields)
        if before != (after.reason, after.blocker):
            level = logging.WARNING if after.blocker else logging.INFO
            logger.log(level, "%s: %s", decision.revision.served_model, after)

    def _act(self, launcher: Launcher, decision: Decision) -> None:
        revision, plan = decision.revision, decision.plan
        ours = launches.open_launches(launcher).filter(revision=revision, stopping_at=None)
        for launch in ours.order_by("-pk")[: plan.stop]:
            launches.begin_stop(launch, plan.reason, timezone.now())
        for _ in range(plan.start):
            # The start before this one may have failed, or taken the last of a budget.
            if _blocker(launcher, revision, decision.load, timezone.now()):
                break
            place = self._free_place(launcher)
            launches.start(launcher, revision, self._arguments(revision), plan.reason, place)

    def _free_place(self, launcher: Launcher) -> int:
        """The number of a place that no open launch has.

        A local worker's GPUs are chosen by this number modulo the limit. So it prefers a remainder
        that its own launches lack, since another `autoscale` may hold the numbers in between.
        """
        every, most = launches.open_launches(launcher), self.most_workers
        taken = {*every.values_list("place", flat=True)}
        ours = every.filter(revision__served_model__in=self._models())
        shares = {place % most for place in ours.values_list("place", flat=True)}
        free = (place for place in range(max(taken, default=0) + most + 1) if place not in taken)
        return min(free, key=lambda place: place % most in shares)

    def _arguments(self, revision: ModelRevision) -> list[str]:
        own = [f"--exit-when-idle={self.idle_seconds:g}", f"--engine={self.engine}"]
        # Of two revisions with the same weights, --revision can name only the current one.
        twins = revision.served_model.revisions.filter(revision=revision.revision)
        if revision.is_current or twins.count() == 1:
            own.append(f"--revision={revision.revision}")
        return [*own, *self.worker_arguments]


def _blocker(launcher: Launcher, revision: ModelRevision, load: Load, now: datetime) -> str:
    failed = launches.retry_blocker(launcher, revision.served_model, now)
    return failed or launcher.blocker(revision, load.startup_seconds)
