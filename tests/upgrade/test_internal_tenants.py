"""The migrations that mark the tenants which the service had made for itself."""

from importlib import import_module

from django.apps import apps

from billing import ledger
from billing.models import Tenant
from experiments.models import Run
from tests.factories import make_customer, make_model
from tests.jobs import admitted_job


def test_they_are_found_by_what_they_did_and_not_by_name(db):
    make_model()
    names = ("renamed", "also renamed", "inferenceflow-calibration", "experiment: x")
    calibration, experiment, *_ = [make_customer(name) for name in names]
    ledger.credit(calibration.tenant.pk, 1, source="calibration:1", memo="Calibration")
    job = admitted_job(experiment)
    plan = {"input_file": job.input_file, "corpus_fields": {}, "workers": []}
    Run.objects.create(tenant=job.tenant, revision=job.revision, **plan)

    import_module("billing.migrations.0002_mark_internal_tenants").mark_calibration(apps, None)
    import_module("experiments.migrations.0002_mark_internal_tenants").mark_experiments(apps, None)

    uses = Tenant.objects.order_by("pk").values_list("internal_use", flat=True)
    assert list(uses) == ["calibration", "experiment", "", ""]
