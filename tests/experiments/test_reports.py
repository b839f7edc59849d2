import re
from pathlib import Path

import pytest
from django.core.management import CommandError

from experiments.models import Invoice, Run
from scheduling.models import ModelRevision
from tests.experiments.played import experiment, experiment_json


def test_the_table_and_the_report_name_the_engine_and_load_nothing(lab, worker):
    lab.run("one", worker, "sequential")
    lab.run("many", worker)
    Run.objects.update(hardware="<script>")

    text = experiment("compare", "one", "many", "-o", "report.html")
    assert "Simulated engine" in text
    assert re.search(r"Policy +sequential +fixed at 8", text)
    assert "GPU power" not in text
    page = Path("report.html").read_text()
    assert page.count("<svg") == 4
    assert "Slot policies on the simulated engine" in page
    assert not re.search(r"<script|<link|<img|href=\"[^#]|url\([^#]", page)


def test_a_machines_cost_is_unknown_without_a_price(lab, worker):
    lab.run("a", worker)
    (unpriced,) = experiment_json("compare", "a")
    (priced,) = experiment_json("compare", "a", "--hourly-usd", "3.60")

    assert unpriced["machine_micro_usd_per_million_tokens"] is None
    cost = priced["machine_micro_usd_per_million_tokens"]
    assert cost == pytest.approx(1e9 / priced["tokens_per_second"], abs=1)
    assert experiment_json("economics", "a")["estimate"] is None


def test_runs_that_differ_are_not_compared(lab, worker):
    lab.run("base", worker)
    lab.run("size", worker, requests=5)
    lab.run("corpus", worker, seed=1)
    other = ModelRevision.objects.create(served_model=lab.model, revision="2", context_length=9)
    changes = {
        "model": {"revision": other},
        "engine": {"engine": "vllm"},
        "hardware": {"workers": ["w1", "w2"]},
    }
    for aspect, change in changes.items():
        Run.objects.filter(pk=lab.run(aspect, worker).pk).update(**change)

    for aspect in ("size", "corpus", *changes):
        with pytest.raises(CommandError, match=f"differ in {aspect}"):
            experiment("compare", "base", aspect)
    assert not Path("comparison.html").exists()


def test_an_estimate_and_an_invoice_share_no_figure(lab, worker):
    job = lab.run("a", worker).job
    machine = ("--hourly-usd", "0.40", "--uptime", "2h", "--reference-price", "2,4")
    alone = experiment_json("economics", "a", *machine, "--storage-usd", "0.15")["estimate"]
    assert (alone["cost_micro_usd"], alone["is_lower_bound"]) == (950_000, True)
    assert alone["fees_micro_usd"]["ancillary"] is None
    assert alone["tiers"]["24h"]["margin_micro_usd"] == job.hold.cost_micro_usd - 950_000
    assert alone["saving"]["reference_micro_usd"] == 2 * job.hold.cost_micro_usd

    experiment("economics", "a", "--invoice-usd", "1.25", "--attested-by", "ops", "--uptime", "3h")
    both = experiment_json("economics", "a", *machine, "--storage-usd", "0.15")
    assert both["estimate"] == alone
    assert (both["invoice"]["cost_micro_usd"], both["invoice"]["paid_seconds"]) == (
        1_250_000,
        10800,
    )
    text = experiment("economics", "a", *machine)
    assert re.search("Simulated engine.*Estimate, a lower bound.*attested by ops", text, re.S)


def test_bad_economics_store_no_invoice(lab, worker):
    lab.run("a", worker)
    attested = ("--invoice-usd", "1", "--attested-by", "ops")
    for arguments, complaint in {
        ("--invoice-usd", "1"): "needs --attested-by",
        ("--attested-by", "ops"): "goes with --invoice-usd",
        (*attested, "--storage-usd", "1"): "never mixed",
        (*attested, "--uptime", "0s"): "uptime is less",
        (*attested, "--reference-price", "1"): "not a price",
        ("--hourly-usd", "nan"): "not an amount",
    }.items():
        with pytest.raises(CommandError, match=complaint):
            experiment("economics", "a", *arguments)
    assert not Invoice.objects.exists()
