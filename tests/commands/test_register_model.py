import json
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command

from billing.pricing import Price
from billing.rates import tiers_of
from scheduling.models import ServedModel
from tests.factories import make_customer, make_embedding_model, make_model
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


@pytest.mark.parametrize(
    ("architecture", "files", "described"),
    [
        ("BertModel", {}, "context of 100 tokens and vectors of 8 dimensions"),
        ("BertModel", {"2_Dense/config.json": {"out_features": 4}}, "vectors of 4 dimensions"),
        ("Qwen3ForCausalLM", {"modules.json": [{"type": "models.Pooling"}]}, "/v1/embeddings."),
        ("GPT2LMHeadModel", {}, "It serves /v1/completions."),
        (
            "XLMRobertaModel",
            {"sentence_bert_config.json": {}, "tokenizer_config.json": {"model_max_length": 510}},
            "context of 510 tokens",
        ),
    ],
)
def test_a_models_own_files_say_what_it_serves(
    db, tmp_path, capsys, architecture, files, described
):
    make_embedding_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"architectures": [architecture]}
    for name, content in {"config.json": config, **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))

    call_command("register_model", str(tmp_path), "--name", "other")

    assert described in capsys.readouterr().out


def test_a_refusal_names_its_cause_and_registers_nothing(folder, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertForSequenceClassification"]}')
    for arguments, cause in [
        ([str(tmp_path)], "gives scores"),
        ([folder, "--rate", "1h=0.10"], "is not a rate"),
        ([folder, "--rate", "soon=1,1"], "is not a duration"),
        ([folder, "--rate", "0s=1,1"], "at least 1s"),
        ([folder, "--rate", "1h=free,1"], "not an amount"),
        ([folder, "--rate", "1h=1,10001"], "at most"),
        ([folder, "--rate", "1h=1,1", "60m=2,2"], "same window"),
        ([folder, "--context-length", "1"], "from 2 to 16,777,215 tokens, not 1\\."),
        ([folder, "--context-length", str(2**24)], "16,777,215 tokens, not 16,777,216"),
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
