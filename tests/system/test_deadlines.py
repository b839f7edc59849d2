"""From a new deployment to a promise, through the command line."""

import json

from tests.stacks import chat_line
from tests.system.running import Running

SWITCHES_OFF = {"SCHEDULER_V2_ENABLED": "false", "ADAPTIVE_DISPATCH_ENABLED": "false"}


def test_a_calibrated_stack_promises_and_keeps_its_word_with_the_switches_off(
    start_stack, cli, tmp_path
):
    stack = start_stack(simulated_speed=2000)
    running, file = Running(stack), tmp_path / "requests.jsonl"
    lines = [chat_line(f"r{n}", max_tokens=64, ignore_eos=True) for n in range(400)]
    file.write_text("".join(lines))
    strict = {"extra_body": {"admission": "strict"}}

    early = running.wait(running.submit(lines[:1], **strict))
    assert early.errors.data[0].code == "estimator_uncalibrated"
    assert "is calibrated" in cli("calibrate", "--seconds", 14).stdout

    quotes = json.loads(cli("quote", file, "--json").stdout)
    assert [(each["completion_window"], each["strict_available"]) for each in quotes] == [
        ("1h", True),
        ("6h", True),
        ("24h", True),
    ]
    assert "simulated" in quotes[0]["prediction"]["source"]
    refused = cli("run", file, "--strict", "--window", "10s")
    assert (refused.code, "run it again with --window" in refused.stderr) == (1, True)

    promised = running.submit(lines, window="1h", **strict)
    promised = running.wait(promised, lambda batch: batch.request_counts.completed > 0)
    assert promised.inferenceflow["prediction"]["calibrated"]
    stack.stop()
    running = Running(start_stack(env=SWITCHES_OFF))
    kept = running.wait(promised)

    assert kept.status == "completed"
    for field in ("deadline_at", "first_prediction"):
        assert kept.inferenceflow[field] == promised.inferenceflow[field]
    assert kept.inferenceflow["cost_micro_usd"] == quotes[0]["worst_cost_micro_usd"]
    assert len(running.client.batches.list().data) == 3
    assert running.wait(running.submit(lines[:1], **strict)).status == "failed"
    assert running.wait(running.submit(lines[:1])).inferenceflow["prediction"] is None
    running.assert_reconciled()
