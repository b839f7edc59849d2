import re
from datetime import timedelta
from io import StringIO
from pathlib import Path

import pytest
import yaml
from django.core.management import call_command
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from inferenceflow.monitoring.metrics import Metrics
from inferenceflow.operations.reconciliation import reconcile_and_record
from providers.models import Instance
from scheduling.models import Job, Outcome, Request

TOKEN = {"Authorization": "Bearer the-token"}


@pytest.fixture(autouse=True)
def _configured(settings, redis_url):
    settings.METRICS_TOKEN, settings.REDIS_URL = "the-token", redis_url


def scrape():
    """Scrape the metrics with a new client, as if from another web process."""
    families = text_string_to_metric_families(Client().get("/metrics", headers=TOKEN).text)
    return {
        (sample.name.removeprefix("inferenceflow_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_need_the_token_and_are_off_without_one(harness, customer, client, settings):
    wrong = [
        "",
        "Bearer ",
        "Bearer the-toke",
        "Bearer \xe9",
        "the-token",
        f"Bearer {customer.secret}",
    ]
    for header in wrong:
        assert client.get("/metrics", headers={"Authorization": header}).status_code == 401

    settings.METRICS_TOKEN = ""

    assert client.get("/metrics", headers={"Authorization": "Bearer "}).status_code == 404


def test_the_figures_are_those_of_the_jobs_and_no_request_is_read(harness, customer):
    done = harness.submit(customer, 3)
    harness.run(harness.start_worker(), output_tokens=10)
    harness.submit(customer, b"not JSON")
    promise, waiting = harness.submit(customer, 7), harness.submit(customer, 1, admit=False)
    now = timezone.now()
    Job.objects.filter(pk=promise.pk).update(strict=True, deadline_at=now)
    Job.objects.filter(pk=waiting.pk).update(created_at=now - timedelta(hours=2))
    done.refresh_from_db()

    with CaptureQueriesContext(connection) as queries:
        found = scrape()

    assert found.items() >= {
        (("backlog_jobs", "tiny"), 1),
        (("backlog_requests", "tiny"), 7),
        (("promises_at_risk", "tiny"), 1),
        (("ready_workers", "tiny"), 1),
        (("jobs_ended_total", "tiny", "completed"), 1),
        (("jobs_ended_total", "", "failed"), 1),
        (("requests_total", "tiny", "answered"), 3),
        (("tokens_total", "input", "tiny"), done.input_tokens),
        (("tokens_total", "output", "tiny"), 30),
        (("worker_status", "tiny", "ready", "w1"), 1),
        (("redis_up", "workers"), 1),
    }
    assert found["oldest_chore_age_seconds", "validating"] >= 7200
    large = [f'"{model._meta.db_table}"' for model in (Request, Outcome)]
    assert queries.captured_queries
    assert not [q["sql"] for q in queries if any(table in q["sql"] for table in large)]


def test_a_rental_past_its_time_is_counted(harness):
    now = timezone.now()
    for name, hours_left in (("late", -1), ("fine", 1)):
        Instance.objects.create(
            name=name,
            created_at=now - timedelta(hours=2),
            expires_at=now + timedelta(hours=hours_left),
            **dict.fromkeys(["gpu_count", "disk_gb", "hourly_micro_usd"], 1),
            storage_hourly_micro_usd=0,
            budget_micro_usd=100,
        )

    assert scrape().items() >= {(("rented_instances",), 2), (("overdue_instances",), 1)}


def test_server_errors_of_all_processes_add_up(harness, customer, monkeypatch):
    monkeypatch.setattr("billing.tenants.authenticate", lambda _: 1 / 0)
    key = {"Authorization": f"Bearer {customer.secret}"}

    for path in ("/v1/models", "/v1/files", "/nowhere"):
        Client(raise_request_exception=False).get(path, headers=key)

    assert scrape()["server_errors_total",] == 2


def test_the_other_metrics_outlive_redis(harness, settings):
    settings.REDIS_URL = "redis://127.0.0.1:0/0"

    found = scrape()

    assert (found["redis_up", "control"], found["redis_up", "workers"]) == (0, 1)


def test_alerts_name_only_metrics_and_labels_that_exist(harness):
    reconcile_and_record()
    samples = [sample for metric in Metrics().collect() for sample in metric.samples]
    call_command("alert_rules", stdout=(printed := StringIO()))
    [group] = yaml.safe_load(printed.getvalue())["groups"]

    assert len(group["rules"]) > 1
    for rule in group["rules"][1:]:  # The first is of Prometheus's own `up`.
        named = re.findall(r'(inferenceflow_\w+)(?:{(\w+)="(\w+)"})?', rule["expr"])
        grouped = re.findall(r"by \((\w+)\)", rule["expr"])
        assert named
        assert set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))) <= set(grouped)
        of_rule = [s for s in samples if s.name in {name for name, *_ in named}]
        assert set(grouped) <= {label for sample in of_rule for label in sample.labels}
        for name, label, value in named:
            assert [s for s in of_rule if s.name == name and s.labels.get(label, "") == value], name


def test_the_manual_lists_every_metric_and_alert(harness):
    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    call_command("alert_rules", stdout=(printed := StringIO()))
    metrics = [m.name + "_total" * (m.type == "counter") for m in Metrics().collect()]
    names = [name.removeprefix("inferenceflow_") for name in metrics]
    names += re.findall(r"alert: (\w+)", printed.getvalue())

    assert [name for name in names if f"`{name}`" not in page] == []
