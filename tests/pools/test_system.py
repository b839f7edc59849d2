"""Pooled workers on whole stacks."""

import json

import psutil
import pytest

from experiments.tiny_model import write_tiny_model
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.options import CPU_MODEL, ModelOptions, StackOptions
from inferenceflow.stack.stack import Stack
from tests.stacks import chat_line, survivors
from tests.system.running import AS_ON_ONE_GPU, Running
from tests.system.test_vllm_embeddings import MODEL as EMBEDDING_MODEL
from tests.waiting import wait_until

LOADS = """SELECT name FROM scheduling_modelload AS load
    JOIN scheduling_servedmodel AS model ON model.id = served_model_id
    WHERE load_seconds IS NOT NULL ORDER BY load.id"""


def tiny_models(folder, *names):
    return tuple(ModelOptions(model=str(write_tiny_model(folder / name))) for name in names)


def is_on_time(batch):
    return batch.status == "completed" and batch.completed_at <= batch.inferenceflow["deadline_at"]


@pytest.mark.slow
def test_one_pooled_worker_serves_two_models_past_a_broken_one_and_unloads(start_stack, tmp_path):
    stack = start_stack(
        pool=1,
        models=tiny_models(tmp_path, "a", "b", "broken"),
        worker_args=("--simulated-fail-to-load=broken",),
        env={"POOL_IDLE_SECONDS": "4"},
    )
    running, worker = Running(stack), psutil.Process(stack.workers[0].pid)

    stuck, *batches = (
        running.submit([chat_line(f"r{n}", model=model) for n in range(5)])
        for model in ("broken", "b", "a", "b")
    )

    assert all(is_on_time(running.wait(batch)) for batch in batches)
    running.wait(stuck, lambda b: "failed to load" in (b.inferenceflow["waiting_reason"] or ""))
    running.client.batches.cancel(stuck.id)
    messages = [{"role": "user", "content": "Hello"}]
    assert running.client.chat.completions.create(model="a", messages=messages).choices
    assert wait_until(lambda: not survivors(worker.children()), 60)
    assert worker.is_running()


@pytest.mark.slow
def test_a_pool_that_can_load_nothing_does_not_start(start_stack, tmp_path):
    with pytest.raises(StackError, match=r"can load none.* a cannot be loaded"):
        start_stack(
            pool=1, models=tiny_models(tmp_path, "a"), worker_args=("--simulated-fail-to-load=a",)
        )


@pytest.mark.slow
def test_a_calibrated_pool_keeps_a_promise_on_an_unloaded_model_across_a_restart(
    start_stack, cli, tmp_path
):
    options = {"pool": 1, "models": tiny_models(tmp_path, "a", "b"), "simulated_speed": 1000}
    stack = start_stack(**options, simulated_load_seconds=3)
    assert cli("calibrate", "--seconds", 14).stdout.count("is calibrated") == 2
    running = Running(stack)

    def submit(model, count, **options):
        lines = [
            chat_line(f"r{n}", model=model, max_tokens=200, ignore_eos=True) for n in range(count)
        ]
        return running.submit(lines, **options)

    long = running.wait(submit("a", 700), lambda batch: batch.request_counts.completed > 0)
    promised = submit("b", 30, window="90s", extra_body={"admission": "strict"})
    running.wait(promised, lambda batch: batch.status == "in_progress")
    for name in ("dispatcher", "control"):
        stack.kill(name)

    assert is_on_time(running.wait(promised))
    assert running.client.batches.retrieve(long.id).status == "in_progress"
    assert running.wait(long).request_counts.completed == 700
    assert [name for (name,) in running.query(LOADS)] == ["a", "b", "a", "b", "a"]
    running.assert_reconciled()


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.timeout(1800)
def test_one_pooled_worker_finishes_three_real_models_jobs_by_their_deadlines(tmp_path):
    larger = "HuggingFaceTB/SmolLM2-360M-Instruct"
    names = (CPU_MODEL, larger, EMBEDDING_MODEL)
    models = tuple(ModelOptions(model=name) for name in names)
    options = StackOptions(pool=1, models=models, durable=False, env=AS_ON_ONE_GPU)
    question = [{"role": "user", "content": "What is the capital of France?"}]

    def chats(model):
        return [chat_line(f"r{n}", model=model, messages=question, temperature=0) for n in range(4)]

    embedding = json.dumps({"custom_id": "r0", "body": {"model": EMBEDDING_MODEL, "input": "Hi"}})
    with Stack(tmp_path, options) as stack:
        running = Running(stack)
        submitted = [
            running.submit(chats(CPU_MODEL), window="20m"),
            running.submit([embedding], endpoint="/v1/embeddings", window="20m"),
            running.submit(chats(larger), window="10m"),
            running.submit(chats(larger), window="1h"),
        ]
        batches = [running.wait(batch, seconds=1200) for batch in submitted]

        assert all(map(is_on_time, batches))
        small, vector, large, _ = (running.bodies(each.output_file_id)["r0"] for each in batches)
        assert [each["model"] for each in (small, large, vector)] == list(names)
        assert all("Paris" in each["choices"][0]["message"]["content"] for each in (small, large))
        assert len(vector["data"][0]["embedding"]) == 384
        # The last job can end before the dispatcher's next tick records its model's load.
        wait_until(lambda: len(running.query(LOADS)) >= len(names), 30)
        assert [name for (name,) in running.query(LOADS)] == list(names)
        running.assert_reconciled()
