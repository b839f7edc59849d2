"""A running stack, as its customer and its operator see it."""

import contextlib
import json
import subprocess
import sys

import psycopg

from inferenceflow.stack.options import StackOptions
from inferenceflow.stack.stack import Stack
from tests.stacks import client_of
from tests.waiting import wait_until

FINAL = {"completed", "failed", "expired", "cancelled"}
# The model then runs in the engine core's process. On a CPU, vLLM would start one more for it.
AS_ON_ONE_GPU = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}


def comparable(value):
    """Without what differs between two runs. Sums in other batches are rounded in another way."""
    if isinstance(value, dict):
        return {key: comparable(v) for key, v in value.items() if key not in ("id", "created")}
    if isinstance(value, list):
        return list(map(comparable, value))
    return Near(value) if isinstance(value, float) else value


class Near(float):
    def __eq__(self, other):
        return abs(self - other) < 1e-3


class Running:
    def __init__(self, stack):
        self.stack, self.client = stack, client_of(stack)

    def submit(self, lines, endpoint="/v1/chat/completions", window="24h", **options):
        file = self.client.files.create(file="".join(lines).encode(), purpose="batch")
        return self.client.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=window, **options
        )

    def wait(self, batch, until=lambda batch: batch.status in FINAL, seconds=400):
        def reached():
            nonlocal batch
            batch = self.client.batches.retrieve(batch.id)
            return until(batch)

        assert wait_until(reached, seconds), batch
        return batch

    def lines(self, file_id):
        text = self.client.files.content(file_id).text if file_id else ""
        return [json.loads(line) for line in text.splitlines()]

    def bodies(self, file_id):
        return {line["custom_id"]: line["response"]["body"] for line in self.lines(file_id)}

    def query(self, sql):
        with psycopg.connect(self.stack.env["DATABASE_URL"]) as connection:
            return connection.execute(sql).fetchall()

    @contextlib.contextmanager
    def workers_paused(self):
        self.query("UPDATE scheduling_worker SET paused = true RETURNING id")
        try:
            yield
        finally:
            self.query("UPDATE scheduling_worker SET paused = false RETURNING id")

    def run_altered(self, lines, change, **options):
        """The answers, without their ids and times, after a SQL change to the queued requests."""
        self.query("UPDATE billing_tenant SET cache_salt = gen_random_uuid() RETURNING id")
        with self.workers_paused():
            batch = self.wait(self.submit(lines, **options), lambda b: b.status != "validating")
            changed = self.query(f"UPDATE scheduling_request SET {change} RETURNING id")
        assert len(changed) == len(lines)
        bodies = self.bodies(self.wait(batch).output_file_id)
        assert len(bodies) == len(lines)
        return comparable(bodies)

    def assert_token_ids_change_no_answer(self, lines, feature, **options):
        """The text is replaced in the run from ids, so only the ids can have given its answers."""
        from_text = self.run_altered(lines, "token_ids = NULL", **options)
        self.wait(self.submit(lines, **options))  # The worker checks the ids of each kind once.
        features = "SELECT jsonb_array_elements_text(features) FROM scheduling_worker"
        assert wait_until(lambda: (feature,) in self.query(features), 30)

        assert (
            self.run_altered(lines, "body = replace(body, 'France', 'X')", **options) == from_text
        )

    def assert_billed_for_its_answers(self, batch):
        """At the default 24h rates, of 0.05 and 0.20 USD a million tokens."""
        usages = [body["usage"] for body in self.bodies(batch.output_file_id).values()]
        assert len(usages) == batch.request_counts.completed > 0
        prompt = sum(usage.get("prompt_tokens") or usage["input_tokens"] for usage in usages)
        completion = sum(usage["total_tokens"] for usage in usages) - prompt
        assert (batch.usage.input_tokens, batch.usage.output_tokens) == (prompt, completion)
        assert batch.inferenceflow["cost_micro_usd"] == -(-(prompt + 4 * completion) // 20) > 0
        assert batch.inferenceflow["held_micro_usd"] == 0

    def assert_reconciled(self):
        command = [sys.executable, "-m", "inferenceflow", "reconcile"]
        subprocess.run(command, env=self.stack.env, check=True)


@contextlib.contextmanager
def running_vllm(home, model):
    """A stack with one worker on real vLLM. Its books must balance at the end."""
    with Stack(home, StackOptions(model=model, durable=False, env=AS_ON_ONE_GPU)) as stack:
        running = Running(stack)
        yield running
        running.assert_reconciled()
