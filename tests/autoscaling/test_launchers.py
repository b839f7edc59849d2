"""Each launcher, with real workers on the simulated engine."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from django.core.management import call_command
from django.utils import timezone

from inferenceflow.operations.autoscaling import launches
from inferenceflow.operations.autoscaling.local import LocalLauncher
from inferenceflow.operations.autoscaling.runpod import budget_left
from inferenceflow.operations.renting.supervision import supervise
from providers import cache, rentals
from providers.fit import ModelSize
from providers.models import Instance
from scheduling.fleet.hosts import revoke_host
from scheduling.fleet.workers import ready_workers
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Host, Launch, ScalingPlan
from tests.providers.stand_ins.runpod import RTX_4090
from tests.scheduling.harness import fresh
from tests.waiting import wait_until

SLURM = ("--launcher=slurm", "--sbatch-args=--partition=gpu")
RUNPOD = ("--launcher=runpod", "--image=example.com/worker@sha256:0")


@pytest.fixture
def step(harness, settings):
    settings.AUTOSCALE_ENABLED = settings.PROVISIONING_ENABLED = True
    yield lambda *more: call_command("autoscale", "--once", "--engine=simulated", *more)
    for host in Host.objects.all():
        revoke_host(host.name)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    source = Path(__file__).with_name("slurm_stand_in.py").read_text()
    (folder := tmp_path / "slurm").mkdir()
    for name in ("sbatch", "squeue", "scancel"):
        (folder / name).write_text(f"#!{sys.executable} -IS\n{source}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder


def have_ended():
    return not Launch.objects.filter(ended_at=None).exists()


@pytest.mark.parametrize("options", [(), SLURM, (*RUNPOD, f"--offer={RTX_4090}")])
def test_from_no_worker_a_job_starts_one_which_answers_it_and_exits(
    harness, customer, step, slurm, runpod, options
):
    runpod.run_workers()
    job = harness.submit(customer, 5)

    def is_done_and_back_at_zero():
        harness.dispatch()
        if not ready_workers().exists():  # On a slow machine, a step would outlast its idle time.
            step("--idle-seconds=2", *options)
        return fresh(job).answered_requests == 5 and have_ended()

    assert wait_until(is_done_and_back_at_zero, 120)
    launch = Launch.objects.latest("pk")
    assert (bool(launch.ready_at), launch.failed) == (True, False), launch.end_reason
    assert not any([Host.objects.all(), runpod.pods, Instance.objects.open()])


def test_sbatch_is_given_no_secret_outside_the_script_and_an_unneeded_job_is_cancelled(
    harness, customer, step, slurm, monkeypatch
):
    for name in ("SECRET_KEY", "DATABASE_URL", "WORKER_REDIS_URL", "RUNPOD_API_KEY"):
        monkeypatch.setenv(name, "redis://private")
    job = harness.submit(customer, 1)
    options = (*SLURM, "--worker-command=sh -c 'exec sleep 60'")
    step(*options)

    cancel_job(job.pk)

    assert wait_until(lambda: step(*options) or have_ended(), 30)
    [call] = [path.read_text() for path in slurm.glob("*.call")]
    assert "--no-requeue" in call
    assert "redis://" not in call


@pytest.mark.parametrize(
    ("used", "is_stopped"),
    [
        ("0:00", False),
        ("59:59", False),
        ("INVALID", False),
        ("2:00:01", True),
        ("1-00:00:00", True),
    ],
)
def test_a_slurm_job_that_never_joins_is_cancelled_by_its_time_outside_the_queue(
    harness, customer, step, slurm, monkeypatch, wait, used, is_stopped
):
    monkeypatch.setenv("SLURM_STAND_IN_TIME_USED", used)
    job = harness.submit(customer, 1, window="7d")
    options = (*SLURM, "--worker-command=sh -c 'exec sleep 60'")
    step(*options)

    wait(days=2)
    step(*options)

    assert Launch.objects.earliest("pk").failed == is_stopped
    cancel_job(job.pk)
    assert wait_until(lambda: step(*options) or have_ended(), 30)


def test_a_worker_gets_its_servers_key(harness, customer, step, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVER_API_KEY", "sesame")
    monkeypatch.setenv("RUNPOD_API_KEY", "private")
    harness.submit(customer, 1)

    step(f"--worker-command=sh -c 'echo $SERVER_API_KEY $RUNPOD_API_KEY > {tmp_path}/keys'")

    assert wait_until(lambda: _words(tmp_path / "keys"), 30)
    assert _words(tmp_path / "keys") == ["sesame"]


def test_a_refusal_by_sbatch_reaches_the_operator(harness, customer, step, slurm, wait):
    harness.submit(customer, 1)

    for _ in range(2):
        step("--launcher=slurm", "--sbatch-args=--partition=none")
        wait(seconds=31)

    assert "invalid partition specified" in ScalingPlan.objects.get().blocker


def test_a_local_worker_that_cannot_start_gives_its_last_line(harness, customer, step):
    harness.submit(customer, 1)

    assert wait_until(lambda: step("--worker-args=--slots none") or have_ended(), 60)

    assert "--slots: must be a whole number" in ScalingPlan.objects.get().blocker


def test_local_workers_get_gpus_of_their_own_and_are_killed_if_they_do_not_stop(
    harness, model, step, tmp_path, wait
):
    script = f'trap "" TERM; echo $CUDA_VISIBLE_DEVICES >> {tmp_path}/gpus; sleep 60 & wait'
    launcher = LocalLauncher(["sh", "-c", script], [["0", "1"], ["2", "3"]])
    for place in range(2):
        launches.start(launcher, model.current_revision, [], "A test.", place)
    assert wait_until(lambda: len(set(_words(tmp_path / "gpus"))) == 2, 30)

    for launch in Launch.objects.all():
        launches.begin_stop(launch, "A test.", timezone.now())
    launches.settle(launcher, timezone.now())
    assert len(launcher.running(Launch.objects.all())) == 2
    wait(minutes=1)

    assert wait_until(lambda: launches.settle(launcher, timezone.now()) or have_ended(), 30)
    assert sorted(_words(tmp_path / "gpus")) == ["0,1", "2,3"]


def _words(path):
    return path.read_text().split() if path.exists() else []


@pytest.fixture
def rent(step, runpod, harness, customer, model, monkeypatch, wait):
    """A job waits, at 23:00, for a model that an RTX 4090 fits."""
    now = timezone.now()
    wait(seconds=(now.replace(hour=23, minute=0) - now).total_seconds())
    revision = model.current_revision
    cache.cache_size(revision.repository, revision.revision, ModelSize.from_parameters(7 * 10**9))
    harness.submit(customer, 1)
    return lambda: step(*RUNPOD, "--max-workers=4")


def test_the_cheapest_offer_that_fits_is_rented_within_the_days_budget(
    rent, runpod, settings, wait
):
    settings.AUTOSCALE_DAILY_BUDGET_MICRO_USD, settings.RENTAL_START_SECONDS = 250_000, 10**6

    rent()
    instance = Instance.objects.get()
    assert (instance.offer_id, instance.budget_micro_usd) == (RTX_4090, 250_000)
    assert budget_left(timezone.now()) == 0
    wait(minutes=40)
    supervise()
    for _ in range(2):
        rent()
        wait(minutes=1)

    assert (len(runpod.created), runpod.pods) == (1, {})
    assert "AUTOSCALE_DAILY_BUDGET_USD" in ScalingPlan.objects.get().blocker
    wait(minutes=20)
    rent()
    assert len(runpod.created) == 2


def test_a_rental_over_midnight_counts_against_the_new_day_from_then_on(rent):
    rent()
    instance = Instance.objects.get()
    tomorrow = instance.created_at + timedelta(hours=2)

    set_aside = 20_000_000 - budget_left(tomorrow)

    assert set_aside / instance.all_in_hourly_micro_usd == pytest.approx(3, abs=0.02)


def test_the_ceiling_on_gpus_and_a_missing_watchdog_each_prevent_a_rental(
    rent, runpod, settings, monkeypatch
):
    settings.MAX_RENTED_GPUS = 0
    rent()
    assert "limit" in ScalingPlan.objects.get().blocker

    settings.MAX_RENTED_GPUS, settings.HOST_REDIS_URL = 1, "rediss://redis.example.com"
    monkeypatch.setattr("inferenceflow.operations.renting.service.is_rehearsal", lambda: False)
    rent()

    assert "No watchdog" in ScalingPlan.objects.get().blocker
    assert (runpod.created, Launch.objects.count()) == ([], 0)


def test_a_pod_that_was_created_just_before_a_crash_is_kept_and_not_doubled(
    rent, runpod, settings, monkeypatch
):
    settings.MAX_RENTED_GPUS = 4
    with monkeypatch.context() as patch:
        patch.setattr(rentals, "record_pod", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            rent()

    rent()
    supervise()
    rent()

    assert len(runpod.created) == 1
    assert (Instance.objects.get().state, Launch.objects.get().state) == ("active", "running")
