"""A launch's life: a stored intent, one start, and an end that its launcher confirms.

Each step is stored before it is acted on, and an unclear outcome is settled by looking. The
caller holds the lock of `autoscale`.
"""

import itertools
import logging
from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.operations.autoscaling.launcher import Launcher
from providers.rentals import new_name
from scheduling.fleet import draining
from scheduling.fleet.hosts import revoke_host
from scheduling.fleet.workers import ENDED_STATES, live_workers
from scheduling.models import Launch, ModelRevision, ServedModel, Worker
from scheduling.models.scaling import format_moment
from workers.messages import WorkerState

logger = logging.getLogger(__name__)

DRAIN = timedelta(minutes=5)
KILL_AFTER = timedelta(minutes=1)
SILENT_LIMIT = timedelta(minutes=2)
LOADING_LIMIT = timedelta(hours=2)
WATCH_ENDED = timedelta(minutes=10)  # For a machine that appears after its launch was given up.
ABANDONED_AFTER = timedelta(days=1)
RETRY_DELAYS = [timedelta(seconds=seconds) for seconds in (10, 30, 60, 120, 300, 900)]

State = Launch.State


def open_launches(launcher: Launcher) -> QuerySet[Launch]:
    return _launches(launcher).filter(ended_at=None)


def start(
    launcher: Launcher, revision: ModelRevision, arguments: Sequence[str], reason: str, place: int
) -> None:
    launch = _store_intent(launcher, revision, reason, place)
    logger.info("starting %s for %s. %s", launch.worker_name, revision.served_model, reason)
    try:
        launch.external_id = launcher.start(launch, arguments)
        launch.state = State.RUNNING
    except DomainError as error:  # It may have started even so, which `settle` will see.
        logger.warning("%s may not have started: %s", launch.worker_name, error)
        launch.end_reason, launch.failed = str(error), True
    launch.save()


def begin_stop(launch: Launch, reason: str, now: datetime, *, failed: bool = False) -> None:
    logger.info("stopping %s. %s", launch.worker_name, reason)
    launch.state, launch.stopping_at = State.STOPPING, now
    launch.end_reason, launch.failed = reason, failed
    launch.save()


def settle(launcher: Launcher, now: datetime) -> None:
    """Brings the launches' rows and the launcher's machines into agreement."""
    watched = _launches(launcher).filter(Q(ended_at=None) | Q(ended_at__gte=now - WATCH_ENDED))
    launches = list(watched.order_by("pk"))
    running = launcher.running(launches) if launches else set()
    for launch in launches:
        try:
            if launch.name in running:
                _tend(launcher, launch, now)
            elif not launch.ended_at and _is_over(launcher, launch, now):
                _close(launcher, launch, now)
        except DomainError as error:
            logger.warning("%s may still be running: %s", launch.worker_name, error)
    _close_abandoned(launcher, now)


def retry_blocker(launcher: Launcher, model: ServedModel, now: datetime) -> str:
    """Why the model's next launch has to wait, if its last ones failed."""
    launches = _launches(launcher).filter(revision__served_model=model).order_by("-pk")
    failures = list(
        itertools.takewhile(lambda launch: launch.failed, launches[: len(RETRY_DELAYS)])
    )
    if not failures:
        return ""
    last = failures[0]
    if last.ended_at is None:
        return f"The last launch failed. {last.end_reason}"
    if (retry_at := last.ended_at + RETRY_DELAYS[len(failures) - 1]) <= now:
        return ""
    return (
        f"The last launch failed, and the next is at {format_moment(retry_at)}. {last.end_reason}"
    )


def _launches(launcher: Launcher) -> QuerySet[Launch]:
    launches = Launch.objects.filter(launcher=launcher.name, site=launcher.site)
    return launches.select_related("revision__served_model")


@transaction.atomic(durable=True)
def _store_intent(launcher: Launcher, revision: ModelRevision, reason: str, place: int) -> Launch:
    name, now = new_name(), timezone.now()
    worker_name = launcher.worker_name(name)
    earlier = Worker.objects.filter(served_model=revision.served_model, name=worker_name)
    earlier.update(paused=False)
    return Launch.objects.create(
        name=name,
        launcher=launcher.name,
        site=launcher.site,
        place=place,
        revision=revision,
        worker_name=worker_name,
        earlier_generation=earlier.values_list("generation", flat=True).first() or 0,
        reason=reason,
        created_at=now,
        seen_at=now,
    )


def _worker_of(launch: Launch) -> Worker | None:
    """The launch's worker, once it has sent a heartbeat. Also notes when it became ready."""
    workers = Worker.objects.filter(served_model=launch.revision.served_model)
    worker = workers.filter(
        name=launch.worker_name, generation__gt=launch.earlier_generation
    ).first()
    if worker and not launch.ready_at:
        starts = worker.starts.filter(generation__gt=launch.earlier_generation)
        launch.ready_at = starts.order_by("ready_at").values_list("ready_at", flat=True).first()
    return worker


def _tend(launcher: Launcher, launch: Launch, now: datetime) -> None:
    """Looks after a launch whose machine exists."""
    if launch.ended_at:
        logger.warning("stopping %s, which appeared after it was given up", launch)
        launcher.stop(launch, force=True)
        return
    worker, launch.seen_at = _worker_of(launch), now
    if launch.state == State.INTENDED:
        logger.info("found %s, whose start was unclear", launch.worker_name)
        launch.state, launch.end_reason, launch.failed = State.RUNNING, "", False
    launch.save()
    if not launch.stopping_at and (reason := _reason_to_stop(launcher, launch, worker, now)):
        begin_stop(launch, reason, now, failed=_was_of_no_use(launch, worker))
    if not launch.stopping_at:
        return
    if worker:
        draining.drain([worker])
    is_working = worker and worker.leases.exists()
    if not is_working or now >= launch.stopping_at + DRAIN:
        launcher.stop(launch, force=now >= launch.stopping_at + KILL_AFTER)


def _reason_to_stop(
    launcher: Launcher, launch: Launch, worker: Worker | None, now: datetime
) -> str:
    if worker is None:
        # The age is checked first, since asking the launcher may run a command.
        is_old = now - launch.created_at > LOADING_LIMIT
        is_stuck = is_old and launcher.time_running(launch, now) > LOADING_LIMIT
        return "Its worker never sent a heartbeat." if is_stuck else ""
    # A provider starts a container again when its command ends, and goes on charging.
    if worker.state in ENDED_STATES or worker.generation > launch.earlier_generation + 1:
        return "Its worker exited."
    if now - (worker.last_seen_at or now) > SILENT_LIMIT:
        return "Its worker went silent."
    if not launch.ready_at and now - (worker.started_at or now) > LOADING_LIMIT:
        return "Its worker never became ready."
    return ""


def _is_over(launcher: Launcher, launch: Launch, now: datetime) -> bool:
    return launch.state != State.INTENDED or now >= launch.created_at + launcher.grace


def _close(launcher: Launcher, launch: Launch, now: datetime) -> None:
    worker = _worker_of(launch)
    revoke_host(launch.worker_name)  # First: a machine that appears later can then never join.
    if not launch.stopping_at:
        launch.failed = _was_of_no_use(launch, worker)
    if launch.failed and launch.stopping_at:
        launch.end_reason += f" {launcher.end_reason(launch)}"
    launch.end_reason = launch.end_reason or launcher.end_reason(launch)
    launch.state, launch.ended_at = State.ENDED, now
    launch.save()
    level = logging.WARNING if launch.failed else logging.INFO
    logger.log(level, "%s has ended. %s", launch.worker_name, launch.end_reason)


def _close_abandoned(launcher: Launcher, now: datetime) -> None:
    """Closes the launches that nothing has looked after for long, once their workers are gone."""
    unseen = Launch.objects.filter(ended_at=None, seen_at__lt=now - ABANDONED_AFTER)
    for launch in unseen.exclude(worker_name__in=live_workers(now).values("name")):
        launch.end_reason = "Its launcher is no longer in use."
        _close(launcher, launch, now)


def _was_of_no_use(launch: Launch, worker: Worker | None) -> bool:
    """Whether it never became ready, or left with no work done, so that the next might too."""
    if not (worker and launch.ready_at):
        return True
    worked = worker.samples.filter(ended_at__gte=launch.ready_at, busy_seconds__gt=0).exists()
    return worker.state == WorkerState.STOPPED and not worked
