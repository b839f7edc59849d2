from django.contrib import admin
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from billing.models import Hold, Posting, Rate, Tenant, TopUp, Wallet
from inferenceflow.admin import sidebar
from inferenceflow.models import BookCheck, Delivery, WebhookEndpoint
from scheduling.models import Job, ServedModel, StoredFile, Worker
from tests.admin.pages import url

OUR_MODELS = [model for model in admin.site._registry if model._meta.app_label != "auth"]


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
    overview = operator.get("/admin/")
    assert (overview.status_code, "<i>" in overview.text) == (200, False)
    for model in OUR_MODELS:
        listing = url("changelist", model)
        rows = [url("change", model, row.pk) for row in model.objects.all()[:1]]
        for address in (listing, f"{listing}?q=a", *rows):
            page = operator.get(address)
            assert page.status_code == 200, address
            assert not [text for text in (*secrets, "<i>") if text in page.text], address


def test_no_list_is_filtered_by_a_secret(operator):
    for model, field, status in [
        (WebhookEndpoint, "secret", 400),
        (WebhookEndpoint, "old_secret", 400),
        (Worker, "boot_id", 400),
        (Tenant, "cache_salt", 400),
        (Tenant, "name", 200),
    ]:
        page = operator.get(url("changelist", model), {f"{field}__startswith": "a"})
        assert page.status_code == status, field


def test_records_cannot_be_deleted_nor_money_and_jobs_edited(operator, worker):
    stored = {model for model in set(OUR_MODELS) - {Rate} if model.objects.exists()}
    assert stored >= {Tenant, Wallet, Posting, Hold, Job, ServedModel, Worker}
    for model in stored:
        assert operator.post(url("delete", model, model.objects.first().pk)).status_code == 403
    for model in (Wallet, Posting, Hold, Job):
        assert operator.post(url("add", model)).status_code == 403
        assert operator.post(url("change", model, model.objects.last().pk)).status_code == 403


def test_a_save_writes_only_the_edited_column(operator, customer, worker):
    no_inlines = {"revisions-TOTAL_FORMS": 0, "revisions-INITIAL_FORMS": 0}
    model = worker.served_model
    for row, form, column in [
        (
            worker,
            {"hourly_cost_micro_usd": "2", "generation": 9},
            '"hourly_cost_micro_usd" = 2000000',
        ),
        (
            customer.tenant,
            {"name": "acme", "weight": 3, "monthly_allowance_micro_usd": "0.00"},
            '"weight" = 3',
        ),
        (
            model,
            {
                "default_output_limit": model.default_output_limit,
                "reorders_requests": "on",
                "runs_repeats_once": "on",
                "thinks_by_default": "false",
            },
            '"accepts_jobs" = false',
        ),
    ]:
        with CaptureQueriesContext(connection) as queries:
            operator.post(url("change", type(row), row.pk), form | no_inlines)
        (update,) = [query["sql"] for query in queries if query["sql"].startswith("UPDATE")]
        assert f" SET {column} WHERE " in update


def test_an_output_limit_must_fit_the_context(operator, worker):
    form = {"default_output_limit": 10**6, "revisions-TOTAL_FORMS": 0, "revisions-INITIAL_FORMS": 0}

    page = operator.post(url("change", ServedModel, worker.served_model_id), form)

    assert "less than the context" in page.text


def test_a_worker_without_heartbeats_shows_as_silent(operator, worker):
    Worker.objects.update(last_seen_at=None)

    assert ">silent<" in operator.get(url("changelist", Worker)).text


def test_the_sidebar_has_every_page_that_one_may_view(staff):
    listed = {label for pages in sidebar.PAGES.values() for label, *_ in pages}
    page = staff("view_job").get("/admin/").text

    assert listed == {model._meta.label for model in admin.site._registry}
    assert url("changelist", Job) in page
    assert url("changelist", Wallet) not in page


def test_an_empty_list_says_what_fills_it(operator):
    assert all(admin.site.get_model_admin(model).empty_hint for model in OUR_MODELS)
    assert "<code>inferenceflow register_model" in operator.get(url("changelist", ServedModel)).text
    assert "No jobs match" in operator.get(url("changelist", Job), {"q": "x"}).text


def test_whoever_may_only_view_reads_amounts_in_dollars(staff, customer, worker):
    Tenant.objects.update(monthly_allowance_micro_usd=1_250_000)
    Worker.objects.update(hourly_cost_micro_usd=1_250_000)
    ServedModel.objects.update(hourly_cost_micro_usd=1_250_000)
    viewer = staff("view_tenant", "view_worker", "view_servedmodel")

    for row in (customer.tenant, worker, worker.served_model):
        assert "$1.25" in viewer.get(url("change", type(row), row.pk)).text
