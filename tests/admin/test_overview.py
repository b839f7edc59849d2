from datetime import UTC, datetime, timedelta

import pytest
from django.contrib import admin
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from inferenceflow.admin.overview.throughput import throughput_plot
from inferenceflow.models import BookCheck
from inferenceflow.operations.reconciliation import reconcile_and_record
from providers.models import Finding
from scheduling.forecasting.planning import refresh_recommendations
from scheduling.models import (
    Job,
    ModelRevision,
    Recommendation,
    ServedModel,
    Worker,
    WorkerSample,
    WorkerStart,
)
from tests.admin.pages import panel, predict, rent, sample, url
from tests.factories import make_customer, make_model
from tests.jobs import admitted_job

PANELS = {
    "view_job": {"backlog", "promises", "jobs", "backlogs", "accuracy"},
    "view_worker": {"speed", "throughput", "workers"},
    "view_servedmodel": {"planner"},
    "view_posting": {"margin", "money"},
    "view_finding": {"watchdog"},
    "view_bookcheck": {"reconciliation"},
}


def ago(**span):
    return timezone.now() - timedelta(**span)


def find(kind, when):
    Finding.objects.create(
        kind=kind, subject=str(when), message="Pod 7.", first_seen_at=when, last_seen_at=when
    )


@pytest.fixture
def all_well(worker):
    reconcile_and_record()
    refresh_recommendations(timezone.now())


def test_a_new_operator_is_told_what_to_do(operator):
    page = operator.get("/admin/")

    assert "Nothing is served yet Register a model" in panel(page, "health")
    assert "inferenceflow add_host" in panel(page, "workers")
    assert "inferenceflow run" in panel(page, "jobs")


def test_a_healthy_service_shows_its_figures(operator, job, worker, all_well):
    Job.objects.update(total_requests=5000, answered_requests=800, deadline_at=ago(hours=-9))
    Worker.objects.update(telemetry={"in_flight": 24, "kv_usage": 0.62, "counters": {}})
    sample(worker, ago(seconds=-60), seconds=3, output_tokens=4500)
    predict(job, 2 * 3600 + 25)
    find("deleted", ago(seconds=1))
    find("stranger", ago(hours=1))

    page = operator.get("/admin/")

    assert panel(page, "health").startswith("All is well")
    assert panel(page, "backlog") == "Backlog 4,200 requests, done in 2h"
    assert "tiny 1 4,200 1 in 2h" in panel(page, "backlogs")
    assert f"{job} acme in progress 800 of 5,000 in 2h in 9h" in panel(page, "jobs")
    assert "gpu-1 tiny ready 24 of 32 62% 1,500" in panel(page, "workers")
    assert "tiny Keep 1 worker." in panel(page, "planner")
    assert panel(page, "watchdog").count("Pod 7.") == 2
    assert "The books balance" in panel(page, "reconciliation")


def test_what_a_worker_does_not_measure_is_not_shown_as_zero(operator, worker):
    assert "gpu-1 tiny ready - - -" in panel(operator.get("/admin/"), "workers")


TROUBLES = {
    "1 promise is at risk": lambda: Job.objects.update(strict=True, deadline_at=ago(seconds=1)),
    "1 best-effort job is late": lambda: predict(Job.objects.get(), 7200),
    "jobs waiting, and no ready worker": lambda: Worker.objects.update(paused=True),
    "is retrying 1 job": lambda: Job.objects.update(status="finalizing", last_failure="Error"),
    "gpu-1 is silent": lambda: Worker.objects.update(last_seen_at=ago(minutes=11)),
    "gpu-1 crashed": lambda: Worker.objects.update(state="crashed"),
    "tiny: Add 2 workers": lambda: Recommendation.objects.update(action="add", count=2),
    "planner is not running": lambda: Recommendation.objects.update(made_at=ago(minutes=3)),
    "Pod 7": lambda: find("unconfirmed", ago(seconds=1)),
    "The books do not balance": lambda: BookCheck.objects.update(mismatch_count=1),
    "Reconciliation is overdue": lambda: BookCheck.objects.update(checked_at=ago(hours=1)),
}


@pytest.mark.parametrize("words", TROUBLES)
def test_each_problem_is_named_and_leads_to_a_page(operator, all_well, words):
    TROUBLES[words]()

    page = operator.get("/admin/")

    assert words in panel(page, "health")
    (link,) = [problem.link for problem in page.context["problems"] if words in problem.text]
    followed = operator.get(link)
    assert followed.status_code == 200
    assert " match</h2>" not in followed.text


def test_a_beat_that_never_ran_is_not_taken_for_health(operator, worker):
    ServedModel.objects.update(created_at=ago(minutes=3))

    assert "Check that beat" in panel(operator.get("/admin/"), "health")


def test_a_promise_at_risk_is_listed_first(operator, customer, job, worker):
    promise = admitted_job(customer)
    Job.objects.filter(pk=promise.pk).update(strict=True)
    predict(promise, 7200)

    page = operator.get("/admin/")

    assert f"Deadline {promise} acme in progress promise at risk" in panel(page, "jobs")
    assert panel(page, "promises") == "Promises at risk 1 of 1 running"


def test_first_predictions_are_compared_with_real_finishes(operator, customer, job):
    start = ago(hours=1)
    for predicted, stop in [(90, ""), (130, ""), (40, ""), (1, "max_cost_reached")]:
        done = admitted_job(customer)
        predict(done, predicted, first=True, made_at=start)
        predict(done, 100, made_at=start)
        ending = {"status": "completed", "completed_at": start + timedelta(seconds=100)}
        Job.objects.filter(pk=done.pk).update(stop=stop, **ending)

    page = operator.get("/admin/")

    assert "2 of 3 within the 95% bound beyond it Median error 30%" in panel(page, "accuracy")


def test_a_steady_speed_is_plotted_flat(worker):
    now = datetime(2025, 3, 1, 12, 0, 7, tzinfo=UTC)
    for back in range(0, 60, 3):
        sample(worker, now - timedelta(seconds=back), seconds=3, output_tokens=300)

    assert throughput_plot([worker], now)["models"]["tiny"][-7:] == [0, 30, *[100] * 5]


def test_an_embedding_model_is_plotted_by_its_input(worker):
    now = datetime(2025, 3, 1, 12, 0, 7, tzinfo=UTC)
    sample(worker, now - timedelta(seconds=17), seconds=10, output_tokens=0)
    WorkerSample.objects.update(input_tokens=5000)
    ModelRevision.objects.update(embedding_size=384)

    assert max(throughput_plot([Worker.objects.get()], now)["models"]["tiny (input)"]) == 500


def test_staff_see_only_the_panels_whose_pages_they_may_view(staff, all_well):
    every = set().union(*PANELS.values())
    for permission, allowed in [*PANELS.items(), ("view_user", set())]:
        page = staff(permission).get("/admin/")

        assert {name for name in every if panel(page, name)} == allowed
        assert "All is well" not in page.text


def test_no_page_reads_a_request_and_none_asks_more_of_a_bigger_service(operator, job, worker):
    def grow(name):
        model = make_model(name)
        predict(admitted_job(make_customer(name)), 60, first=True)
        fields = {"served_model": model, "revision": job.revision, "last_seen_at": timezone.now()}
        new = Worker.objects.create(name=name, state="ready", **fields)
        WorkerStart.objects.create(worker=new, generation=1, started_at=ago(hours=1))
        sample(new, ago(seconds=30), seconds=3, output_tokens=1)
        rent(f"rented-{name}", ago(hours=1))
        find("stranger", timezone.now())
        refresh_recommendations(timezone.now())

    def queries_by_page():
        lists = [url("changelist", model) for model in admin.site._registry]
        for address in ("/admin/", url("change", Job, job.pk), *lists):
            with CaptureQueriesContext(connection) as queries:
                assert operator.get(address).status_code == 200
            sql = " ".join(query["sql"] for query in queries)
            assert "scheduling_request" not in sql
            assert "scheduling_outcome" not in sql
            assert "billing_posting" not in sql or "posting" in address
            yield address, len(queries)

    grow("a")
    operator.get(url("change", Job, job.pk))  # Django looks its content type up only once.
    small = dict(queries_by_page())
    for name in "bcd":
        grow(name)

    assert dict(queries_by_page()) == small
