"""LoRA adapters on real vLLM, registered while their base's worker runs."""

import subprocess
import sys

import pytest

from inferenceflow.stack.options import CPU_MODEL, StackOptions
from tests.adapters import write_adapter
from tests.stacks import chat_line, prepared_stack
from tests.system.running import Running

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

SMOL = {"base": CPU_MODEL, "size": 576, "layers": 30}
# Micro-USD for a million tokens of input, and of output.
RATES = {
    CPU_MODEL: (50_000, 200_000),
    "first": (10**6, 2 * 10**6),
    "second": (3 * 10**6, 7 * 10**6),
}


def test_two_adapters_and_their_base_differ_on_one_engine_at_their_own_rates(tmp_path):
    def register(name, rate="1,1", **options):
        folder = write_adapter(tmp_path / name, **SMOL | options)
        command = [sys.executable, "-m", "inferenceflow", "register_model", folder]
        subprocess.run([*command, "--rate", f"24h={rate}"], env=stack.env, check=True)

    def submit(model):
        return running.submit([chat_line("rivers", model=model, temperature=0, max_tokens=12)])

    def text_of(batch):
        (body,) = running.bodies(batch.output_file_id).values()
        assert body["model"] == batch.model
        return body["choices"][0]["message"]["content"]

    with prepared_stack(tmp_path / "home", StackOptions(model=CPU_MODEL, durable=False)) as stack:
        running, pid = Running(stack), stack.workers[0].pid
        before = text_of(running.wait(submit(CPU_MODEL)))
        register("first", "1,2", seed=1)
        assert running.wait(submit("first")).request_counts.completed == 1  # After a reload.
        register("second", "3,7", seed=2, rank=16)
        register("misfit", outputs=1000)
        register("moved")
        (tmp_path / "moved").rename(tmp_path / "away")

        with running.workers_paused():
            batches = [submit(model) for model in ("moved", "misfit", *RATES)]
            running.wait(batches[-1], lambda batch: batch.status == "in_progress")
        moved, misfit, *sound = batches[0], *map(running.wait, batches[1:])

        texts = list(map(text_of, sound))
        print(texts)
        assert (len(set(texts)), texts[0]) == (3, before)
        for batch, (per_input, per_output) in zip(sound, RATES.values(), strict=True):
            due = per_input * batch.usage.input_tokens + per_output * batch.usage.output_tokens
            assert batch.inferenceflow["cost_micro_usd"] == -(-due // 10**6)
        assert (misfit.request_counts.failed, misfit.inferenceflow["cost_micro_usd"]) == (1, 0)
        waits = running.wait(
            moved, lambda b: "adapter" in (b.inferenceflow["waiting_reason"] or "")
        )
        assert waits.request_counts.failed == 0
        assert running.query("SELECT generation FROM scheduling_worker") == [(2,)]
        assert stack.workers[0].pid == pid
        running.assert_reconciled()
