import io
import json

import pytest
from django.core import management
from django.core.management import CommandError

from experiments.tiny_model import write_tiny_model
from inferenceflow.celery import app
from inferenceflow.operations.renting import catalog
from providers import cache, guard
from providers.costs import Measurement
from scheduling.catalog.served_models import register_model
from tests.factories import CHAT_TEMPLATE, chat_line, jsonl, make_embedding_model
from tests.providers.stand_ins.runpod import RTX_4090
from tests.providers.test_costs import QWEN3_4B

RENT = ("rent", RTX_4090, "--model", "tiny", "--image", "worker", "--for", "1h", "--budget", "2")
TOKENS = ("--input-tokens", "8000000", "--output-tokens", "2000000")


def run(*arguments):
    out = io.StringIO()
    management.call_command(*map(str, arguments), stdout=out)
    return out.getvalue()


@pytest.fixture
def all_providers(runpod, vast, lambda_cloud):
    return runpod, vast, lambda_cloud


@pytest.fixture
def qwen(db, tmp_path):
    folder = write_tiny_model(tmp_path / "qwen", CHAT_TEMPLATE)
    (folder / "config.json").write_text(json.dumps(QWEN3_4B | {"max_position_embeddings": 40_960}))
    return register_model(str(folder), context_length=10_240).current_revision


def test_with_default_settings_every_command_and_task_sends_only_reads(
    all_providers, runpod, harness, qwen, monkeypatch
):
    pod = runpod.add_pod("inferenceflow-0123456789abcdef", createdAt="2020-01-01T00:00:00Z")
    for arguments in (
        ["offers"],
        ["compare_costs", "--model", "qwen", *TOKENS],
        ["instances"],
        ["watchdog"],
    ):
        assert run(*arguments)
    for arguments, cause in [
        (RENT, "PROVISIONING_ENABLED"),
        (["release", pod["id"]], "rented no"),
        (["release", pod["name"], "--attest-gone"], "rented no"),
    ]:
        with pytest.raises(CommandError, match=cause):
            run(*arguments)
    app.loader.import_default_modules()
    for entry in app.conf.beat_schedule.values():
        app.tasks[entry["task"]].run()
    for name, value in runpod.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert guard.main([pod["id"], "--budget-usd", "0.01"]) == 1

    for stand_in in all_providers:
        assert stand_in.calls
        assert stand_in.writes == []


def test_an_operator_rents_lists_and_releases(rent, runpod):
    assert "$0.3811 an hour" in run(*RENT, "--key", "monday")
    run(*RENT, "--key", "monday")
    listed = json.loads(run("instances", "--json"))
    (rented,), (pod,) = listed["rented"], listed["at_providers"]
    assert (rented["name"], rented["provider_id"]) == (pod["name"], pod["id"])
    assert "redis" not in json.dumps(listed)

    assert "is gone" in run("release", pod["id"])
    assert run("instances") == "Nothing is rented.\n"
    with pytest.raises(CommandError, match="used up"):
        run(*RENT, "--key", "monday")


def test_complete_leaves_out_unknown_fees(all_providers):
    def ids(*flags):
        return {offer["id"] for offer in json.loads(run("offers", "--json", *flags))["offers"]}

    assert ids() - ids("--complete") == {
        "vast:7100043",
        "lambda:gpu_1x_a10",
        "lambda:gpu_8x_h100_sxm5",
    }


def test_offers_fails_only_if_no_provider_answers(runpod, vast, settings, capsys):
    settings.RUNPOD_API_KEY = "wrong"
    assert "vast:7100042" in run("offers")
    assert "RunPod refused the API key" in capsys.readouterr().err
    settings.VAST_API_KEY = "wrong"
    with pytest.raises(CommandError, match=r"Vast\.ai refused the API key"):
        run("offers")


def test_a_batch_file_is_counted_and_every_offer_accounted_for(all_providers, qwen, tmp_path):
    lines = [chat_line(f"r{n}", model="qwen", max_tokens=50, n=2) for n in range(3)]
    lines.append({"body": {"model": "qwen", "prompt": ["ab", "cde"], "max_tokens": 10}})
    (tmp_path / "batch.jsonl").write_bytes(jsonl(lines))
    measured = Measurement(
        gpu_name="NVIDIA GeForce RTX 4090",
        gpu_count=1,
        input_tokens=800,
        output_tokens=200,
        seconds=1,
        source="trial",
    )
    cache.record_throughput(measured, qwen.repository, qwen.revision)

    report = json.loads(run("compare_costs", tmp_path / "batch.jsonl", "--json"))

    assert report["workload"]["input_tokens"] == 3 * len("user:Hello\n") + 5
    assert report["workload"]["output_tokens"] == 3 * 100 + 20
    assert report["ranked"][0]["offer"]["id"] == RTX_4090
    assert report["ranked"][0]["throughput_basis"] == "measured (trial)"
    assert len(report["ranked"]) + len(report["excluded"]) == 8


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"model": "qwen", "input": "Hello", "max_output_tokens": 7}, (len("user:Hello\n"), 7)),
        ({"model": "encoder", "input": ["ab", "cde"]}, (5, 0)),
    ],
    ids=["responses", "embeddings"],
)
def test_responses_and_embeddings_are_counted_too(runpod, qwen, tmp_path, body, tokens):
    make_embedding_model(tmp_path / "encoder")
    config = QWEN3_4B | {"architectures": ["BertModel"]}
    (tmp_path / "encoder" / "config.json").write_text(json.dumps(config))
    (tmp_path / "batch.jsonl").write_bytes(jsonl([{"body": body}]))

    workload = json.loads(run("compare_costs", tmp_path / "batch.jsonl", "--json"))["workload"]

    assert (workload["input_tokens"], workload["output_tokens"]) == tokens


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (b"", [], "no requests"),
        (b"[1]\n", [], "Line 1"),
        (jsonl([chat_line("a", model="qwen", messages=3)]), [], "Line 1.*messages"),
        (b"{", [*TOKENS, "--model", "qwen", "--from"], "offers --json"),
        (b'[{"id": 3}]', [*TOKENS, "--model", "qwen", "--from"], r"\$\[0\]\.id"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(qwen, tmp_path, content, flags, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(CommandError, match=cause):
        run("compare_costs", *flags, tmp_path / "file")


def test_saved_offers_are_compared_with_no_stack_and_no_key(runpod, cli, tmp_path):
    (tmp_path / "offers.json").write_text(run("offers", "--json"))
    command = cli("compare_costs", "--from", "offers.json", "--billion-parameters", 4, *TOKENS)
    assert command.code == 0, command.stderr
    assert command.stdout.index(RTX_4090) < command.stdout.index("does not fit")


def test_the_planner_gets_the_cheapest_fitting_offer_from_the_cache(
    all_providers, vast, qwen, wait
):
    def cheapest():
        offer = cache.cheapest_fitting_offer(qwen.repository, qwen.revision, 10_240)
        return offer and offer.id

    assert cheapest() is None
    catalog.refresh()
    catalog.refresh()
    # Cheaper ones are too small, or have unknown fees.
    assert (cheapest(), len(vast.calls)) == ("vast:7100042", 1)

    vast.fail("POST", "/api/v0/bundles/", 503, times=100)
    wait(minutes=61)
    catalog.refresh()
    assert cheapest() == RTX_4090
