"""The overview's first line, through real jobs' lives."""

import errno
import os
import shutil
import sys

import pytest
from django.test import Client
from django.utils import timezone

from billing.models import Rate, Tenant
from billing.rates import DEFAULT_TIERS, set_rates
from scheduling import background
from scheduling.fleet.draining import drain
from scheduling.forecasting.planning import refresh_recommendations
from scheduling.jobs.queries import waiting_reasons
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job, ServedModel, Worker
from tests.admin.pages import panel, url
from tests.factories import make_model
from tests.scheduling.conftest import harness, model
from tests.scheduling.harness import fresh

__all__ = ["harness", "model"]

WELL = "All is well"


@pytest.fixture
def gpu(harness, settings):
    settings.WORKER_SILENT_SECONDS = 600
    return harness.start_worker("gpu-1")


@pytest.fixture
def verdict(operator, gpu):
    """Reads the verdict, having checked that each of its links leads to a page with rows."""

    def read():
        refresh_recommendations(timezone.now())
        page = operator.get("/admin/")
        for link in filter(None, (problem.link for problem in page.context["problems"])):
            followed = operator.get(link)
            assert (followed.status_code, " match</h2>" in followed.text) == (200, False), link
        return panel(page, "health").partition(" As of ")[0]

    return read


@pytest.mark.parametrize("cancelled_while", [None, "validating", "in_progress"])
def test_all_is_well_through_a_healthy_batchs_life(
    harness, gpu, customer, operator, verdict, monkeypatch, cancelled_while
):
    seen = []

    def look():
        job = Job.objects.get()
        is_retried = "retrying" in panel(operator.get(url("change", Job, job.pk)), "summary")
        seen.append((job.status, job.attempts, verdict(), is_retried))
        if job.status == cancelled_while:
            cancel_job(job.pk)

    def watched(step):
        return lambda *args, **kwargs: look() or step(*args, **kwargs)

    for name in ("validate_small_jobs", "admit_jobs", "finish_jobs"):
        monkeypatch.setattr(background, name, watched(getattr(background, name)))

    harness.submit(customer, 20)
    harness.dispatch()
    look()
    harness.run(gpu)
    look()

    ending = ("cancelling", "cancelled") if cancelled_while else ("finalizing", "completed")
    assert {row[:2] for row in seen} >= {("validating", 1), (ending[0], 1), (ending[1], 0)}
    assert {row[2:] for row in seen} == {(WELL, False)}


def test_a_model_with_no_rates_is_a_problem_while_it_accepts_jobs(verdict):
    Rate.objects.all().delete()
    assert "tiny has no rates" in verdict()

    ServedModel.objects.update(accepts_jobs=False)
    assert verdict().startswith("No model accepts jobs")

    ServedModel.objects.update(accepts_jobs=True)
    set_rates("tiny", DEFAULT_TIERS)
    assert verdict() == WELL


def test_a_limit_of_0_is_a_problem_while_it_stalls_a_job(harness, gpu, customer, verdict):
    Tenant.objects.update(max_concurrent_requests=0)
    assert verdict() == WELL

    job = harness.submit(customer, 3)
    harness.run(gpu)
    assert "1 job of acme cannot run: its limit on concurrent requests is 0" in verdict()
    assert "limit on concurrent requests is 0" in waiting_reasons([fresh(job)])[job.pk]

    Tenant.objects.update(internal_use="experiment")  # Which pauses its job on purpose.
    assert verdict() == WELL


def test_a_full_disk_is_named_from_the_first_failed_write(
    harness, gpu, customer, operator, verdict, monkeypatch
):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, "A message that could quote a prompt")

    job = harness.submit(customer, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        harness.run(gpu)

    assert "retrying 1 job (No space left on device)" in verdict()
    assert "No space left" in panel(operator.get(url("change", Job, job.pk)), "summary")
    assert "will try again" in waiting_reasons([fresh(job)])[job.pk]

    Job.objects.update(retry_at=None)
    harness.run_background_tasks()
    assert (fresh(job).status, verdict()) == ("completed", WELL)


def test_a_task_that_killed_its_process_is_a_problem(harness, customer, verdict, monkeypatch):
    harness.submit(customer, 1, admit=False)
    monkeypatch.setattr(background, "validate_small_jobs", lambda jobs: sys.exit())
    for _ in range(2):
        Job.objects.update(retry_at=None)
        with pytest.raises(SystemExit):
            harness.run_background_tasks()

    assert "retrying 1 job (Its process or connection ended)" in verdict()


@pytest.mark.parametrize(
    ("total", "free", "words"),
    [
        (10**12, 0, "is nearly full, with 0 bytes free"),
        (10**12, 2**29, "is nearly full, with 512.0 MB free"),
        (10**12, 2**31, WELL),
        (2**28, 2**27, WELL),
    ],
)
def test_a_full_disk_is_a_problem_with_no_job_at_all(verdict, monkeypatch, total, free, words):
    usage = shutil.disk_usage("/")._replace(total=total, free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    assert words in verdict()


def test_storage_that_refuses_a_write_is_a_problem(verdict, settings, tmp_path):
    (tmp_path / "file").touch()
    settings.MEDIA_ROOT = str(tmp_path / "file")

    assert f"{tmp_path}/file cannot be written: Not a directory" in verdict()


def test_a_failed_call_is_a_problem(verdict, customer, settings, redis_url, monkeypatch):
    settings.REDIS_URL = redis_url
    assert verdict() == WELL

    monkeypatch.setattr("billing.tenants.authenticate", lambda _: 1 / 0)
    key = {"Authorization": f"Bearer {customer.secret}"}
    Client(raise_request_exception=False).get("/v1/files", headers=key)

    assert "status 500 in the last minute" in verdict()


def test_a_job_on_a_revision_that_no_worker_has_is_a_problem(harness, customer, verdict):
    harness.submit(customer, 1)
    Worker.objects.update(revision=make_model(context_length=100).current_revision)

    assert "An earlier revision of tiny has jobs waiting, and no ready worker" in verdict()


def test_a_drained_worker_is_to_be_resumed_and_none_rented(harness, customer, operator, verdict):
    drain(Worker.objects.all())
    harness.submit(customer, 1)

    assert verdict() == "1 thing needs attention tiny has jobs waiting, and no ready worker."
    assert panel(operator.get("/admin/"), "planner").endswith(
        "tiny Jobs are waiting. Resume what is drained: gpu-1."
    )
