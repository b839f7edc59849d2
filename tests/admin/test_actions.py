"""Each action asks first, needs the "change" permission, and ends where it began."""

import pytest

from billing.models import ApiKey, Wallet
from billing.tenants import authenticate
from inferenceflow.admin import base
from scheduling.background import run_inline
from scheduling.models import Job, Worker
from tests.admin.pages import panel, press, url
from tests.jobs import admitted_job


def test_a_job_is_cancelled_from_its_page(operator, job):
    shown = operator.get(url("change", Job, job.pk))
    question, in_another_tab = (press(operator, shown, "Cancel job") for _ in range(2))
    assert Job.objects.get().status == "in_progress"

    page = press(operator, question, "Yes, cancel")
    run_inline(job.tenant_id, large=False)

    assert f"Cancelled {job}" in page.text
    assert panel(page, "summary").startswith("cancelling")
    assert Job.objects.get().status == "cancelled"
    assert Wallet.objects.get().held_micro_usd == 0
    assert "nothing left to cancel" in press(operator, in_another_tab, "Yes, cancel").text


def test_a_key_is_revoked_from_its_page(operator, customer):
    question = press(operator, operator.get(url("change", ApiKey, customer.key.pk)), "Revoke key")
    assert authenticate(customer.secret)

    assert "Revoke key" not in press(operator, question, "Yes, revoke").text
    assert authenticate(customer.secret) is None


def test_draining_the_last_worker_names_what_needs_it(operator, job, worker):
    Job.objects.update(strict=True)

    question = press(operator, operator.get("/admin/"), "Drain")
    assert "1 promise at risk" in question.text
    assert job.public_id in question.text
    assert not Worker.objects.get().paused

    drained = press(operator, question, "Drain anyway")
    assert "gpu-1 tiny paused" in panel(drained, "workers")
    assert "gpu-1 tiny ready" in panel(press(operator, drained, "Resume"), "workers")


def test_whoever_may_only_view_gets_no_button_and_cannot_act(staff, customer, job, worker):
    viewer = staff("view_job", "view_worker", "view_apikey")

    for row, action in [(job, "cancel"), (worker, "drain"), (customer.key, "revoke")]:
        assert "_selected_action" not in viewer.get(url("change", type(row), row.pk)).text
        form = {"action": action, "_selected_action": row.pk, "confirmed": "yes"}
        viewer.post(url("changelist", type(row)), form)

    assert Job.objects.get().status == "in_progress"
    assert not Worker.objects.get().paused
    assert authenticate(customer.secret)


@pytest.mark.parametrize("back", ["https://other.test/", "//other.test/", "javascript:void(0)"])
def test_the_return_url_stays_on_this_site(operator, worker, back):
    form = {"action": "resume", "_selected_action": worker.pk, "back": back}

    assert operator.post(url("changelist", Worker), form).url == url("changelist", Worker)


def test_more_rows_than_a_form_can_hold_are_refused(operator, customer, job, monkeypatch):
    monkeypatch.setattr(base, "_MAX_ROWS", 1)
    admitted_job(customer)
    form = {"action": "cancel", "_selected_action": job.pk, "select_across": 1, "index": 0}

    page = operator.post(url("changelist", Job), form, follow=True)

    assert "Select at most 1 at a time" in page.text
