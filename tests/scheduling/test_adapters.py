"""LoRA adapters: registering them, and running their jobs on their base's workers."""

import json
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from django.core.files.base import ContentFile
from django.core.management import call_command
from msgspec import UNSET

from billing.errors import DomainError
from billing.pricing import Price
from billing.rates import tiers_of
from experiments.tiny_model import write_tiny_model
from scheduling.catalog.served_models import register_model
from scheduling.files.store import save_upload
from scheduling.intake.quotes import quote
from scheduling.jobs.queries import NO_WORKER_FOR_ADAPTER, waiting_reasons
from scheduling.jobs.usage import usage_by
from scheduling.models import ServedModel
from tests.adapters import write_adapter
from tests.factories import CHAT, chat_line, jsonl, make_embedding_model, make_model
from tests.scheduling.harness import fresh
from tests.scheduling.test_promises import report_speed
from workers.messages import Feature, Telemetry

DEAR = {timedelta(hours=24): Price(10_000_000, 20_000_000)}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "tuned"


@pytest.fixture
def tuned(model, folder):
    return register_model(write_adapter(folder), tiers=DEAR, default_output_limit=7)


def lines(model, count=2):
    return [chat_line(f"r{n}", model=model) for n in range(count)]


def start(harness, name="w1", rank=16, **telemetry):
    telemetry = Telemetry(adapter_rank=rank, **telemetry)
    return harness.start_worker(name, features=[Feature.ADAPTERS], telemetry=telemetry)


def beat(harness, *workers):
    for worker in workers:
        worker.beat()
    harness.dispatch()
    for worker in workers:
        worker.take()


def test_adapters_and_their_base_run_together_at_their_own_rates(harness, customer, tuned):
    worker = start(harness)
    jobs = [harness.submit(customer, lines(name), admit=False) for name in ("tiny", "tuned")]
    harness.run_background_tasks()

    harness.dispatch()
    assert len(worker.take()) == 4
    harness.run(worker, output_tokens=5)

    assert worker.assignment.adapter_rank == 8
    of_tuned = [lease for lease in worker.leases if lease.adapter]
    assert {(x.job, x.adapter) for x in of_tuned} == {
        (jobs[1].public_id, tuned.current_adapter.spec)
    }
    assert json.loads(bytes(of_tuned[0].requests[0].body))["max_tokens"] == 7
    report = usage_by(["model"], since=date.min, until=date.max)
    cost = report[0].input_tokens + 2 * 10
    assert [(x.model, x.cost_micro_usd) for x in report] == [("tiny", cost), ("tuned", 10 * cost)]


def test_a_quote_has_the_adapters_rates_and_a_batch_one_model(harness, customer, tuned):
    file = save_upload(customer.tenant, ContentFile(jsonl(lines("tuned", 1))), filename="a.jsonl")

    (quoted,) = quote(customer.tenant, file.public_id, CHAT)
    mixed = harness.submit(customer, [*lines("tuned"), chat_line("base")])

    assert quoted.worst_cost_micro_usd == 10 * len("user:Hello\n") + 20 * 7
    assert mixed.errors[0]["code"] == "model_mismatch"


def test_a_job_keeps_its_weights_when_the_folder_is_retrained(
    harness, customer, tuned, folder, capsys
):
    old = harness.submit(customer, lines("tuned"))

    call_command("register_model", write_adapter(folder, seed=1))

    new = harness.submit(customer, lines("tuned"))
    assert fresh(old).adapter.revision != new.adapter.revision
    printed = capsys.readouterr()
    assert f"tuned is the adapter {new.adapter} on tiny" in printed.out
    assert "need the folder's earlier weights" in printed.err
    assert new.price == DEAR[timedelta(hours=24)]


def test_an_adapter_follows_its_bases_revision(harness, customer, tuned, capsys):
    call_command(
        "register_model", tuned.current_revision.repository, name="tiny", context_length=99
    )

    assert harness.submit(customer, lines("tuned")).revision.context_length == 99
    assert "adapters run on this revision too: tuned" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["released", "missing"])
def test_a_worker_that_cannot_run_an_adapter_gets_the_other_jobs(harness, customer, tuned, kind):
    missing = [tuned.current_adapter.pk]
    unable = (
        start(harness, missing_adapters=missing) if kind == "missing" else harness.start_worker()
    )
    job, plain = (harness.submit(customer, lines(name, 30)) for name in ("tuned", "tiny"))

    harness.run(unable)

    assert (fresh(job).answered_requests, fresh(plain).answered_requests) == (0, 30)
    assert waiting_reasons([fresh(job)]) == {job.pk: NO_WORKER_FOR_ADAPTER}
    assert unable.dismissal is None
    harness.run(start(harness, "w2"), unable)
    assert fresh(job).answered_requests == 30
    assert all(lease.adapter is UNSET for lease in unable.leases)


def test_workers_reload_one_at_a_time_once_a_job_needs_the_room(harness, customer, model, folder):
    first, second = (start(harness, name, rank=None) for name in ("w1", "w2"))
    register_model(write_adapter(folder, rank=32))
    beat(harness, first, second)
    assert (first.assignment.adapter_rank, first.dismissal) == (UNSET, None)

    job = harness.submit(customer, lines("tuned"))
    beat(harness, first, second)
    assert (first.dismissal.reload, second.dismissal) == (True, None)
    assert "reload the base model" in waiting_reasons([job])[job.pk]
    for first.state in ("draining", "stopped"):
        beat(harness, first, second)
        assert second.dismissal is None

    first = start(harness, "w1", rank=32)
    beat(harness, first, second)
    assert (first.assignment.adapter_rank, first.dismissal) == (32, None)
    assert (len(first.held), second.held, second.dismissal.reload) == (2, {}, True)


def test_no_reload_endangers_a_promise_and_none_counts_on_one(harness, customer, tuned, settings):
    settings.SCHEDULER_V2_ENABLED = settings.ESTIMATOR_CALIBRATED = True
    worker = start(harness, rank=None)
    report_speed()

    assert harness.submit(customer, lines("tuned"), strict=True).status == "failed"
    assert harness.submit(customer, lines("tiny"), strict=True).status == "in_progress"
    harness.submit(customer, lines("tuned"))
    beat(harness, worker)
    assert worker.dismissal is None

    harness.run(worker)
    beat(harness, worker)
    assert worker.dismissal.reload


def test_a_worker_of_an_adapters_name_is_told_the_base(harness, tuned, capsys):
    worker = harness.start_worker(model="tuned")
    call_command("add_host", "adapted")
    call_command("revoke_host", "adapted")

    assert "which the workers of tiny run" in worker.dismissal.reason
    assert "--model tiny" in capsys.readouterr().out


def test_the_base_is_found_by_name_or_repository_or_given(model, folder):
    repository = model.current_revision.repository

    assert register_model(write_adapter(folder, f"{repository}/"), name="a").base == model
    other = make_model("other")
    with pytest.raises(DomainError, match=r"with --base \(served: other, tiny\)"):
        register_model(str(folder), name="b")
    assert register_model(str(folder), name="a").base == model
    assert register_model(str(folder), name="b", base="other").base == other
    assert [tier.price for tier in tiers_of("a")] == [tier.price for tier in tiers_of("tiny")]


def test_an_adapter_on_the_hub_is_pinned_to_its_commit(model, folder, monkeypatch):
    files = [SimpleNamespace(rfilename=path.name) for path in Path(write_adapter(folder)).iterdir()]
    info = SimpleNamespace(sha="c0ffee", siblings=files)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda _, name, revision: {"c0ffee": folder / name}[revision],
    )

    assert str(register_model("acme/tuned").current_adapter) == "acme/tuned@c0ffee"


def test_a_config_with_a_byte_order_mark_and_a_template_of_its_own(model, folder, capsys):
    config = Path(write_adapter(folder, rank_pattern={"q_proj": 64}), "adapter_config.json")
    config.write_text(config.read_text().replace(", ", ",\r\n"), "utf-8-sig")
    (folder / "chat_template.jinja").write_text("{{ messages }}")

    call_command("register_model", str(folder))

    assert ServedModel.objects.get(name="tuned").current_adapter.rank == 64
    assert "chat template of its own, but that of tiny is used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"base": "org/other"}, {}, "'org/other', is not served: register it first"),
        ({"base": None}, {}, "Name the adapter's base model with --base"),
        ({}, {"base": "absent"}, "'absent', is not served"),
        ({"base": "encoder"}, {}, "writes no text"),
        ({"base": "wide"}, {}, "hidden size of 8, and wide has 64"),
        ({"use_dora": True}, {}, "sets `use_dora`"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "sets `init_lora_weights`"),
        ({"bias": "all"}, {}, "sets `bias`"),
        ({"modules_to_save": ["lm_head"]}, {}, "sets `modules_to_save`"),
        ({"peft_type": "PREFIX_TUNING"}, {}, "only LoRA"),
        ({"r": 1024}, {}, "not valid.*<= 512"),
        ({"layers": 0}, {}, "has no LoRA weights"),
        ({}, {"name": "tiny"}, "tiny is the name of a whole model"),
        ({}, {"context_length": 50}, "its base's tokenizer and context"),
        ({}, {"default_output_limit": 5000}, "from 1 to 2,047"),
    ],
)
def test_an_adapter_that_cannot_run_is_refused(model, folder, tmp_path, config, options, cause):
    make_embedding_model(tmp_path / "encoder")
    register_model(str(write_tiny_model(tmp_path / "wide", hidden_size=64)))

    with pytest.raises(DomainError, match=cause):
        register_model(write_adapter(folder, **config), **options)

    assert not ServedModel.objects.filter(has_adapters=True).exists()


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("adapter_model.safetensors", lambda data: data[:-1], "damaged or cut short"),
        ("adapter_model.safetensors", lambda data: b"version https://git-lfs", "damaged"),
        ("adapter_model.safetensors", None, "has no adapter_model.safetensors"),
        ("adapter_config.json", lambda data: b"[]", "is not valid"),
        ("adapter_config.json", lambda data: data[:-1], "is not valid"),
    ],
)
def test_a_damaged_adapter_is_refused(model, folder, name, damage, cause):
    path = Path(write_adapter(folder), name)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()

    with pytest.raises(DomainError, match=cause):
        register_model(str(folder))


def test_a_whole_model_takes_neither_an_adapters_name_nor_a_base(tuned):
    with pytest.raises(DomainError, match="tuned is the name of an adapter"):
        make_model("tuned")
    with pytest.raises(DomainError, match="not a LoRA adapter"):
        make_model("other", base="tiny")
