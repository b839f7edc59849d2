"""Drives a run, new or interrupted, until it has been recorded."""

import contextlib
import threading
import time
from collections.abc import Iterator

from django.utils import timezone

from billing.errors import ConflictError, DomainError
from experiments.models import Run
from experiments.output import Say
from experiments.runs import plans, sessions, worker_set
from experiments.runs.plans import RunPlan
from providers.guard.status import guard_blocker
from scheduling.jobs.queries import waiting_reasons
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job, ServedModel

POLL_SECONDS = 0.25
PROGRESS_SECONDS = 5
LOCK_SECONDS = 3  # Beat may hold the lock for a moment.
POLICY_SECONDS = 30
HEARTBEAT_SECONDS = 3
DRAIN_SECONDS = 60


class InterruptedRunError(DomainError):
    pass


class Runner:
    def __init__(self, say: Say, stop: threading.Event | None = None) -> None:
        self._say = say
        self._stop = stop or threading.Event()

    def run(self, plan: RunPlan) -> Run:
        """Start the run or resume it, and return it. A finished run is returned as it is."""
        earlier = plans.stored_run(plan)
        if earlier and earlier.finished_at:
            self._say(f"{earlier} has finished already, so nothing runs.")
            return earlier
        model = earlier.served_model if earlier else worker_set.choose_model(plan.model)
        with self._locked(model):
            run = plans.stored_run(plan)
            if run is None or not run.finished_at:
                self._run_session(self._prepare(plan, run, model))
                sessions.clean_up(model.pk)
        return plans.get_run(plan.name)

    def cancel(self, run: Run) -> None:
        with self._locked(run.served_model):
            job = run.job
            if job is None or job.status not in (Job.Status.VALIDATING, Job.Status.IN_PROGRESS):
                raise ConflictError(f"{run} has no job to cancel.")
            cancel_job(job.pk)

    @contextlib.contextmanager
    def _locked(self, model: ServedModel) -> Iterator[None]:
        for _ in _ticks(LOCK_SECONDS):
            with sessions.try_model(model.pk) as ours:
                if not ours:
                    continue
                if not any(sessions.clean_up(model.pk) for _ in _ticks(DRAIN_SECONDS)):
                    raise ConflictError("An interrupted run still has requests in flight: wait.")
                yield
                return
        raise ConflictError(f"Another experiment is running on {model}: wait for it to end.")

    def _prepare(self, plan: RunPlan, run: Run | None, model: ServedModel) -> Run:
        if run and run.policy_faults:
            raise _invalid(run)
        if run and not run.job and not run.revision.is_current:
            raise ConflictError(f"{model} has a new revision since {run} began: use a new name.")
        found = worker_set.find_workers(run.revision if run else model.current_revision)
        if not plan.allow_traffic:
            worker_set.require_quiet(model)
        if found.instance and (unguarded := guard_blocker(found.instance.provider_id)):
            # Refusing would leave the pod just as unguarded, and idle too.
            self._say(f"Warning: {unguarded}")
        if run is None:
            return plans.store_run(plan, found)
        worker_set.require_same(run, found)
        self._say(f"Resuming {run}.")
        return run

    def _run_session(self, run: Run) -> None:
        sessions.begin(run)
        try:
            self._await_policy(run)
            self._say(f"The workers run {run.policy_label}: {run.setting_label}.")
            sessions.resume_job(run)
            self._follow(run, plans.submit(run))
            self._await_last_samples(run)
        finally:
            if not any(sessions.try_end(run) for _ in _ticks(DRAIN_SECONDS)):
                self._say("Requests are still in flight. Beat restores the settings when they end.")

    def _await_policy(self, run: Run) -> None:
        began = timezone.now()
        for _ in _ticks(POLICY_SECONDS):
            self._check_stop(run)
            reporting = worker_set.workers_of(run.revision).filter(last_seen_at__gt=began)
            found = {worker.name: worker_set.deviation(run, worker) for worker in reporting}
            problems = [found.get(name, f"{name} is not ready") for name in run.workers]
            if not any(problems):
                return
        raise DomainError(
            f"The workers do not run {run.policy_label} after {POLICY_SECONDS} s "
            f"({'; '.join(filter(None, problems))}), so nothing more was run."
        )

    def _follow(self, run: Run, job: Job) -> None:
        said_at = time.monotonic()
        while job.status in Job.ACTIVE:
            self._check_stop(run)
            _check_workers(run)
            if time.monotonic() - said_at >= PROGRESS_SECONDS:
                said_at, reason = time.monotonic(), waiting_reasons([job]).get(job.pk, "")
                done = f"{job.answered_requests:,} of {run.corpus.requests:,} answered."
                self._say(f"{done} {reason}".strip())
            time.sleep(POLL_SECONDS)
            job.refresh_from_db()

    def _await_last_samples(self, run: Run) -> None:
        job = run.job
        if job and job.finalizing_at:
            pending = worker_set.workers_of(run.revision).filter(last_seen_at__lt=job.finalizing_at)
            any(not pending.exists() for _ in _ticks(HEARTBEAT_SECONDS))

    def _check_stop(self, run: Run) -> None:
        if self._stop.is_set():
            self._say("Stopping once the requests in flight have ended.")
            raise InterruptedRunError(f"{run} was interrupted: the same command resumes it.")


def _check_workers(run: Run) -> None:
    if run.instance:
        run.instance.refresh_from_db()
        if not run.instance.is_open:
            raise DomainError(f"{run.instance.name} is gone, so {run} cannot finish.")
    workers = list(worker_set.workers_of(run.revision))
    problems = [f"{w} joined" for w in workers if w.name not in run.workers]
    problems += [
        f"{w} is {w.engine} on {w.hardware}"
        for w in workers
        if (w.engine, w.hardware) != (run.engine, run.hardware)
    ]
    problems += filter(None, (worker_set.deviation(run, worker) for worker in workers))
    if not sessions.is_in_force(run, run.served_model):
        problems.append("the served model's slots were changed")
    if problems:
        run.policy_faults += problems
        run.save(update_fields=["policy_faults"])
        raise _invalid(run)


def _invalid(run: Run) -> ConflictError:
    problems = "; ".join(run.policy_faults)
    return ConflictError(f"{run} is invalid ({problems}): cancel it, and use a new name.")


def _ticks(seconds: float) -> Iterator[None]:
    """Yield at once, then every POLL_SECONDS for that many seconds."""
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        yield
