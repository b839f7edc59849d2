"""A running stack, as its customer and its operator see it."""

import json
import subprocess
import sys

import psycopg

from inferenceflow.stack.part import wait_until
from tests.stacks import client_of

FINAL = {"completed", "failed", "expired", "cancelled"}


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

    def assert_billed_for_its_answers(self, batch):
        """At the default 24h rates, of 0.05 and 0.20 USD a million tokens."""
        usages = [body["usage"] for body in self.bodies(batch.output_file_id).values()]
        prompt = sum(usage.get("prompt_tokens") or usage["input_tokens"] for usage in usages)
        completion = sum(usage["total_tokens"] for usage in usages) - prompt
        assert (batch.usage.input_tokens, batch.usage.output_tokens) == (prompt, completion)
        assert batch.inferenceflow["cost_micro_usd"] == -(-(prompt + 4 * completion) // 20)
        assert batch.inferenceflow["held_micro_usd"] == 0

    def assert_books_balance(self):
        command = [sys.executable, "-m", "inferenceflow", "reconcile"]
        subprocess.run(command, env=self.stack.env, check=True)
