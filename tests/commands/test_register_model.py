from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command

from billing.pricing import Price
from billing.rates import tiers_of
from scheduling.models import ServedModel
from tests.factories import make_customer, make_model
from tests.jobs import admitted_job


@pytest.fixture
def folder(db):
    return make_model().current_revision.repository


def test_rates_are_given_in_dollars_for_a_million_tokens(folder, capsys):
    limits = ["--context-length", "128", "--default-output-limit", "32"]
    rates = ["--rate", "10m=0.50,2", "1h=0.10,0.40", "--rate", "2d=0,0.000001"]

    call_command("register_model", folder, "--name", "org/other", *limits, *rates)

    model = ServedModel.objects.get(name="org/other")
    assert (model.current_revision.context_length, model.default_output_limit) == (128, 32)
    assert [(rate.window, rate.price) for rate in tiers_of("org/other")] == [
        (timedelta(minutes=10), Price(500_000, 2_000_000)),
        (timedelta(hours=1), Price(100_000, 400_000)),
        (timedelta(days=2), Price(0, 1)),
    ]
    assert "10m  $0.50 input, $2.00 output" in capsys.readouterr().out


def test_a_refusal_names_its_cause_and_registers_nothing(folder, tmp_path):
    for arguments, cause in [
        ([folder, "--rate", "1h=0.10"], "is not a rate"),
        ([folder, "--rate", "soon=1,1"], "is not a duration"),
        ([folder, "--rate", "0s=1,1"], "at least 1s"),
        ([folder, "--rate", "1h=free,1"], "not an amount"),
        ([folder, "--rate", "1h=1,10001"], "at most"),
        ([folder, "--rate", "1h=1,1", "60m=2,2"], "same window"),
        ([str(tmp_path / "missing")], "cannot be read"),
    ]:
        with pytest.raises(CommandError, match=cause):
            call_command("register_model", *arguments, "--name", "other")
    assert ServedModel.objects.count() == 1


def test_repointing_warns_of_the_jobs_that_it_leaves_behind(folder, capsys):
    admitted_job(make_customer("acme", 1_000_000))

    call_command("register_model", folder, "--name", "tiny")
    assert "Warning" not in capsys.readouterr().err

    call_command("register_model", folder, "--name", "tiny", "--context-length", "100")
    assert "Warning: 1 unfinished job" in capsys.readouterr().err
