"""The loop's steps, with a launcher whose machines are only names."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import redis
from django.core.management import CommandError, call_command
from django.db import connections
from django.utils import timezone

from billing.errors import DomainError
from billing.models import Tenant
from inferenceflow.admin.overview import stalls
from inferenceflow.operations.autoscaling.autoscaler import Autoscaler
from inferenceflow.operations.autoscaling.launcher import CommandLauncher
from scheduling.fleet.hosts import revoke_host
from scheduling.forecasting.predictions import refresh_forecasts
from scheduling.forecasting.scaling import desired_workers
from scheduling.intake.quotes import quote
from scheduling.jobs.queries import waiting_reasons
from scheduling.jobs.stopping import cancel_job
from scheduling.locks import try_task_lock
from scheduling.models import Host, Launch, ScalingPlan, Worker
from tests.factories import chat_line, make_model
from tests.scheduling.test_planning import start_worker, submit_an_hours_work
from workers.messages import WorkerState

HOUR = timedelta(hours=1)


class Killed(BaseException):
    pass


class Names(CommandLauncher):
    name = "names"
    grace = timedelta(seconds=30)

    def __init__(self):
        super().__init__(["worker"])
        self.machines, self.urls, self.before, self.after, self.blind = {}, [], None, None, None

    def start(self, launch, arguments):
        self.urls.append(self.redis_url(launch))
        if self.before:
            raise self.before
        self.machines[launch.name] = self.command(launch, arguments)
        if self.after:
            raise self.after
        return "7"

    def running(self, launches):
        if self.blind:
            raise self.blind
        return set(self.machines)

    def stop(self, launch, *, force):
        del self.machines[launch.name]

    def end_reason(self, launch):
        return "It is gone."


@pytest.fixture
def launcher(harness):
    yield Names()
    for host in Host.objects.all():
        revoke_host(host.name)


@pytest.fixture
def step(launcher, settings):
    settings.SCHEDULER_V2_ENABLED = True
    defaults = {"launcher": launcher, "engine": "simulated", "start_seconds": 300}
    return lambda **changes: Autoscaler(**defaults | changes).step()


@pytest.fixture
def measured(harness):
    """A worker that has run before, and stopped."""
    start_worker(harness, took=timedelta(minutes=1))
    Worker.objects.update(state=WorkerState.STOPPED)


def reason(job):
    return waiting_reasons([job])[job.pk]


def test_a_job_waits_for_a_late_start_and_says_so(
    harness, customer, launcher, step, measured, wait
):
    step()
    job = submit_an_hours_work(harness, customer, "24h")
    first = job.predictions.get(is_first=True)
    step()
    refresh_forecasts()

    plan, latest = ScalingPlan.objects.get(), job.predictions.get(is_first=False)
    assert not launcher.machines
    assert 19.8 * HOUR < plan.starts_at - job.created_at < 20.1 * HOUR
    assert f"A worker starts at {plan.starts_at:%Y-%m-%d %H:%M:%S} UTC" in reason(job)
    for prediction in (first, latest):
        assert "starts late" in prediction.source
        assert 1.0 < (prediction.finish_at - plan.starts_at) / HOUR < 1.2
        assert prediction.finish_at < prediction.finish_by < job.deadline_at
    assert desired_workers(timezone.now()) == {"tiny": 0}
    assert list(stalls.of_jobs(timezone.now())) == []

    wait(hours=20.1)
    step()
    step()

    [command] = launcher.machines.values()
    assert command[:5] == ["worker", "--model", "tiny", "--name", "auto-1"]
    assert "--exit-when-idle=60" in command
    assert reason(job) == "No worker is ready for this model yet; one is starting."
    assert desired_workers(timezone.now()) == {"tiny": 1}


def test_a_quote_counts_on_the_start_that_each_window_would_get(harness, customer, step, measured):
    job = harness.submit(customer, 8, admit=False)
    cancel_job(job.pk)
    step()

    soon, late = quote(customer.tenant, job.input_file.public_id, job.endpoint)

    assert 0.5 * HOUR < soon.prediction.finish_at - timezone.now() < HOUR
    assert 20 * HOUR < late.prediction.finish_at - timezone.now() < 24 * HOUR
    assert not soon.strict_available


def test_without_autoscale_nothing_is_said_to_start_and_the_metric_still_follows_deadlines(
    harness, customer, launcher, step, measured, wait
):
    job = submit_an_hours_work(harness, customer, "24h")
    step()
    wait(minutes=3)
    refresh_forecasts()

    assert reason(job) == "No worker is ready for this model."
    assert not job.predictions.filter(is_first=False).exists()
    assert desired_workers(timezone.now()) == {"tiny": 0}
    wait(hours=20)
    assert desired_workers(timezone.now()) == {"tiny": 1}

    stop = threading.Event()
    stop.set()
    Autoscaler(launcher=launcher).run(stop, 1)
    assert not ScalingPlan.objects.exists()


def test_the_speed_of_another_engine_defers_nothing(harness, customer, launcher, step, measured):
    harness.submit(customer, 1)

    step(engine="vllm")

    assert len(launcher.machines) == 1


def test_no_worker_starts_for_a_job_that_could_not_run(harness, customer, launcher, step):
    harness.submit(customer, 1)
    Tenant.objects.update(max_concurrent_requests=0)

    step()

    assert not launcher.machines


def test_a_worker_runs_the_job_exits_and_leaves_its_name_and_its_start_up_time(
    harness, customer, launcher, step
):
    harness.submit(customer, 3)
    step()
    worker = harness.start_worker("auto-1")
    harness.run(worker)
    step()
    assert len(launcher.machines) == 1

    worker.beat(WorkerState.STOPPED)
    harness.dispatch()
    step()
    step(start_seconds=None)

    launch = Launch.objects.get()
    assert (launch.state, launcher.machines, Host.objects.count()) == ("ended", {}, 0)
    took = (launch.ready_at - launch.created_at).total_seconds()
    assert ScalingPlan.objects.get().startup_seconds == max(1, took)

    Launch.objects.update(failed=False)
    harness.submit(customer, 3, window="1m")
    step()
    step()
    harness.start_worker("auto-1")
    step()
    assert len(launcher.machines) == 1
    assert not Worker.objects.get().paused


@pytest.mark.parametrize("failure", [Killed(), DomainError("No reply.")])
def test_a_start_with_an_unclear_outcome_is_found_and_not_repeated(
    harness, customer, launcher, step, wait, failure
):
    harness.submit(customer, 1)
    launcher.after = failure
    with contextlib.suppress(Killed):
        step()
    launcher.after = None

    wait(minutes=1)
    step()

    launch = Launch.objects.get()
    assert (launch.state, launch.failed) == ("running", False)
    assert list(launcher.machines) == [launch.name]


def test_an_intent_with_no_machine_is_given_up_and_a_late_machine_is_fenced_and_stopped(
    harness, customer, launcher, step, wait
):
    harness.submit(customer, 1)
    launcher.before = Killed()
    with pytest.raises(Killed):
        step()
    launcher.before, lost = None, Launch.objects.get()
    step()
    assert Launch.objects.count() == 1

    for _ in range(2):
        wait(seconds=31)
        step()
    launcher.machines[lost.name] = []
    step()

    assert list(launcher.machines) == [Launch.objects.get(ended_at=None).name]
    with pytest.raises(redis.AuthenticationError), redis.Redis.from_url(launcher.urls[0]) as host:
        host.ping()


def test_failed_launches_are_retried_less_and_less_often(harness, customer, launcher, step, wait):
    job = harness.submit(customer, 1)
    launcher.before = DomainError("No such partition.")

    for _ in range(40):
        step()
        wait(seconds=20)

    times = list(Launch.objects.order_by("pk").values_list("created_at", flat=True))
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert 3 < len(times) < 8
    assert gaps == sorted(gaps)
    assert "none can be started just now" in reason(job)
    assert "No such partition" in next(stalls.of_jobs(timezone.now())).text


def test_nothing_starts_or_ends_while_the_launcher_cannot_be_seen(
    harness, customer, launcher, step, wait
):
    make_model("other")
    harness.submit(customer, 1)
    step(most_workers=2)
    harness.submit(customer, [chat_line("a", model="other")])
    launcher.blind = DomainError("squeue failed.")

    wait(minutes=5)
    step(most_workers=2)

    assert Launch.objects.get().state == "running"


def test_workers_get_different_gpus_beside_an_autoscale_of_other_models(harness, customer, step):
    own = {"model_names": ["tiny", "third"], "most_workers": 2}
    harness.submit(customer, 1)
    step(**own)
    for name in ("other", "third"):
        make_model(name)
        harness.submit(customer, [chat_line("a", model=name)])

    step(model_names=["other"], most_workers=2)
    step(**own)

    places = dict(Launch.objects.values_list("revision__served_model__name", "place"))
    assert len(places) == 3
    assert {places[name] % 2 for name in own["model_names"]} == {0, 1}


def test_a_launch_from_a_host_that_is_gone_stops_counting_and_is_closed(
    harness, customer, launcher, step, wait
):
    harness.submit(customer, 1, window="7d")
    step()
    launcher.site, launcher.machines = "another host", {}

    wait(minutes=3)
    step()
    assert len(launcher.machines) == 1
    wait(days=1)
    step()

    assert [host.name for host in Host.objects.all()] == ["auto-2"]
    assert Launch.objects.get(ended_at=None).worker_name == "auto-2"


def test_a_launch_that_is_no_longer_needed_is_cancelled(harness, customer, launcher, step):
    job = harness.submit(customer, 1)
    step()

    cancel_job(job.pk)
    for _ in range(3):
        step()

    assert (launcher.machines, Launch.objects.get().state) == ({}, "ended")
    assert not Launch.objects.get().failed


def test_a_silent_worker_is_not_doubled_and_then_is_replaced(
    harness, customer, launcher, step, wait
):
    harness.submit(customer, 1)
    step()
    harness.start_worker("auto-1")

    wait(seconds=60)
    step(most_workers=2)
    assert Launch.objects.count() == 1
    wait(seconds=61)
    step(most_workers=2)

    assert list(Launch.objects.order_by("pk").values_list("end_reason", flat=True)) == [
        "Its worker went silent.",
        "",
    ]


def test_a_launch_whose_worker_never_joins_is_replaced(harness, customer, launcher, step, wait):
    harness.submit(customer, 1)
    step()
    stuck = Launch.objects.get()

    wait(minutes=119)
    step()
    assert list(launcher.machines) == [stuck.name]
    for _ in range(3):
        wait(minutes=2)
        step()

    stuck.refresh_from_db()
    assert stuck.end_reason == "Its worker never sent a heartbeat. It is gone."
    assert list(launcher.machines) == [Launch.objects.get(ended_at=None).name]


def test_once_says_so_if_another_autoscale_is_deciding(harness, customer, settings):
    settings.AUTOSCALE_ENABLED = True
    harness.submit(customer, 1)

    def once():
        with pytest.raises(CommandError, match="Another `autoscale`"):
            call_command("autoscale", "--once", "--launcher=keda")

    with try_task_lock("autoscale"), ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(once).result()
        finally:
            pool.submit(connections.close_all).result()

    assert not ScalingPlan.objects.exists()


def test_a_worker_finishes_its_leases_before_it_makes_room_for_another_model(
    harness, customer, launcher, step, measured
):
    make_model("other")
    submit_an_hours_work(harness, customer, "24h")
    harness.submit(customer, 1, window="1m")
    step()
    worker = harness.start_worker("auto-1")
    worker.answer_all(output_tokens=100)
    harness.dispatch()
    harness.run_background_tasks()
    other = harness.submit(customer, [chat_line("a", model="other")], window="10m")

    step()
    step()
    assert "none can be started just now" in reason(other)
    assert [command[2] for command in launcher.machines.values()] == ["tiny"]
    harness.run(worker, output_tokens=100)
    step()
    step()

    assert [command[2] for command in launcher.machines.values()] == ["other"]


def test_it_is_off_by_default_and_a_dry_run_only_explains(harness, customer, measured, capsys):
    submit_an_hours_work(harness, customer, "24h")
    with pytest.raises(CommandError, match="AUTOSCALE_ENABLED"):
        call_command("autoscale", "--once")

    call_command("autoscale", "--dry-run", "--engine=simulated")
    submit_an_hours_work(harness, customer, "1h")
    call_command("autoscale", "--dry-run", "--worker-args=--engine simulated", "--max-workers=2")

    waits, facts, starts, _ = capsys.readouterr().out.splitlines()
    assert waits.startswith("tiny: would start a worker at ")
    assert "1m30s for a start" in facts
    assert starts == "tiny: would start 1 worker now. A deadline allows no later start."
    assert not any(table.objects.exists() for table in (Launch, ScalingPlan, Host))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--launcher=runpod", "--image=x"], "PROVISIONING_ENABLED"),
        (["--sbatch-args=--time=5"], "needs --launcher slurm"),
        (["--launcher=slurm", "--sbatch-args=--time=5 -M other"], "cannot have -M"),
        (["--launcher=slurm", "--sbatch-args=--array=1-4"], "cannot have --array"),
        (["--model=unknown"], "unknown"),
        (["--max-workers=0"], "whole number"),
    ],
)
def test_a_wrong_option_is_named(model, settings, arguments, cause):
    settings.AUTOSCALE_ENABLED = True

    with pytest.raises(CommandError, match=cause):
        call_command("autoscale", "--once", *arguments)
