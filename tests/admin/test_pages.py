import pytest
from django.contrib import admin
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone

from billing.models import Hold, Posting, Rate, Tenant, TopUp, Wallet
from inferenceflow.models import BookCheck, Delivery, WebhookEndpoint
from scheduling.chores import do_chore
from scheduling.models import Job, ServedModel, StoredFile, Worker
from tests.factories import make_model
from tests.jobs import admitted_job

OUR_MODELS = [model for model in admin.site._registry if model._meta.app_label != "auth"]


@pytest.fixture
def job(customer):
    make_model()
    return admitted_job(customer)


@pytest.fixture
def worker(job):
    revision = job.revision
    return Worker.objects.create(
        name="gpu-1",
        served_model=revision.served_model,
        revision=revision,
        state="ready",
        boot_id="boot-marker",
    )


def url(page, model, *args):
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_{page}", args=args)


def test_every_page_opens_and_shows_no_secret_or_markup(operator, customer, worker):
    Job.objects.update(metadata={"<i>": "<i>"}, errors=[{"code": "x", "message": "<i>", "line": 1}])
    StoredFile.objects.update(filename="<i>")
    Tenant.objects.update(name="<i>")
    endpoint = WebhookEndpoint.objects.create(
        tenant=customer.tenant, name="<i>", url="https://a.test/<i>", event_types=[]
    )
    Delivery.objects.create(endpoint=endpoint)
    TopUp.objects.create(tenant=customer.tenant, amount_micro_usd=1, livemode=False)
    BookCheck.objects.create(checked_at=timezone.now(), mismatch_count=1, mismatches=["<i>"])
    secrets = ("boot-marker", customer.tenant.cache_salt, customer.key.digest, endpoint.secret)

    assert len([model for model in OUR_MODELS if model.objects.exists()]) >= 13
    for model in OUR_MODELS:
        listing = url("changelist", model)
        rows = [url("change", model, row.pk) for row in model.objects.all()[:1]]
        for address in (listing, f"{listing}?q=a", *rows):
            page = operator.get(address)
            assert page.status_code == 200, address
            assert not [text for text in (*secrets, "<i>") if text in page.text], address


def test_records_cannot_be_deleted_nor_money_and_jobs_edited(operator, worker):
    for model in set(OUR_MODELS) - {Rate}:
        for row in model.objects.all()[:1]:
            assert operator.post(url("delete", model, row.pk)).status_code == 403
    for model in (Wallet, Posting, Hold, Job):
        assert operator.post(url("add", model)).status_code == 403
        assert operator.post(url("change", model, model.objects.last().pk)).status_code == 403


def test_a_save_writes_only_the_edited_column(operator, customer, worker):
    no_inlines = {"revisions-TOTAL_FORMS": 0, "revisions-INITIAL_FORMS": 0}
    model = worker.served_model
    for row, form, column in [
        (worker, {"paused": "on", "generation": 9}, '"paused" = true'),
        (customer.tenant, {"name": "acme", "weight": 3}, '"weight" = 3'),
        (model, {"default_output_limit": model.default_output_limit}, '"accepts_jobs" = false'),
    ]:
        with CaptureQueriesContext(connection) as queries:
            operator.post(url("change", type(row), row.pk), form | no_inlines)
        (update,) = [query["sql"] for query in queries if query["sql"].startswith("UPDATE")]
        assert f" SET {column} WHERE " in update


def test_an_output_limit_must_fit_the_context(operator, worker):
    form = {"default_output_limit": 10**6, "revisions-TOTAL_FORMS": 0, "revisions-INITIAL_FORMS": 0}

    page = operator.post(url("change", ServedModel, worker.served_model_id), form)

    assert "less than the context" in page.text


def test_a_worker_that_is_not_heard_shows_as_silent(operator, worker):
    assert ">silent<" in operator.get(url("changelist", Worker)).text


def test_a_job_is_cancelled_and_an_ended_one_is_explained(operator, job):
    def cancel():
        action = {"action": "cancel", "_selected_action": job.pk, "index": 0}
        return operator.post(url("changelist", Job), action, follow=True).text

    assert f"Cancelled {job}" in cancel()
    do_chore(job.tenant_id, large=False)

    assert "nothing left to cancel" in cancel()
    assert Job.objects.get().status == "cancelled"
    assert Wallet.objects.get().held_micro_usd == 0
