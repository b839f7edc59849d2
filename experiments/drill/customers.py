"""The drill's tenants, who use only the public API."""

import contextlib
import json
import random
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx

from experiments import tiny_model
from experiments.drill.errors import DrillError
from experiments.drill.target import Target

CHAT = "/v1/chat/completions"
FINAL = ("completed", "failed", "expired", "cancelled")


@dataclass(frozen=True, slots=True)
class Line:
    custom_id: str
    prompt: str
    max_tokens: int
    choices: int = 1

    def as_json(self, model: str) -> str:
        messages = [{"role": "user", "content": self.prompt}]
        body = {"model": model, "messages": messages, "max_tokens": self.max_tokens}
        line = {"custom_id": self.custom_id, "method": "POST", "url": CHAT}
        return json.dumps(line | {"body": body | {"n": self.choices}})


Lines = tuple[Line, ...]


def make_lines(rng: random.Random, count: int) -> Lines:
    return tuple(
        Line(
            f"line-{number}",
            f"Question {rng.getrandbits(64):x}" + " and more" * rng.randrange(10),
            max_tokens=rng.randint(16, 48),
            choices=rng.choice([1, 1, 1, 2]),
        )
        for number in range(1, count + 1)
    )


@dataclass(slots=True)
class Batch:
    id: str
    customer: "Customer"
    lines: Lines
    poison: str | None = None  # The custom id of a line that is meant to fail.
    answered_when_cancelled: int | None = None


@dataclass(frozen=True, slots=True)
class BatchResults:
    """What a customer receives for a batch that has ended."""

    batch: dict[str, Any]
    answers: list[dict[str, Any]]
    errors: list[dict[str, Any]]


@dataclass
class Customer:
    target: Target
    name: str
    key: str
    batches: list[Batch] = field(default_factory=list)

    def __post_init__(self) -> None:
        # No connection is kept open: the server would wait for it whenever it stops.
        headers = {"Authorization": f"Bearer {self.key}", "Connection": "close"}
        self._http = httpx.Client(
            base_url=self.target.stack.base_url, headers=headers, timeout=60, trust_env=False
        )
        self.opening_micro_usd: int = self.wallet()["available_micro_usd"]

    def submit(
        self, lines: Lines, *, poison: str | None = None, model: str = tiny_model.NAME
    ) -> Batch:
        content = "".join(f"{line.as_json(model)}\n" for line in lines).encode()
        file = self.call("POST", "files", files={"file": content}, data={"purpose": "batch"})
        order = {"input_file_id": file.json()["id"], "endpoint": CHAT, "completion_window": "24h"}
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        created = self.call("POST", "batches", json=order, headers=headers)
        self.batches.append(Batch(created.json()["id"], self, lines, poison))
        return self.batches[-1]

    def cancel(self, batch: Batch) -> None:
        """Cancel a batch. A 409 is allowed, since the batch's last answer may come first."""
        response = self.call("POST", f"batches/{batch.id}/cancel", allowed=[409])
        if response.is_success:
            batch.answered_when_cancelled = response.json()["request_counts"]["completed"]

    def collect(self, batch: Batch) -> BatchResults:
        found = self.call("GET", f"batches/{batch.id}").json()
        answers, errors = (self._lines(found[f"{k}_file_id"]) for k in ("output", "error"))
        return BatchResults(found, answers, errors)

    def wallet(self) -> dict[str, int]:
        return dict(self.call("GET", "wallet").json())

    def _lines(self, file_id: str | None) -> list[dict[str, Any]]:
        text = self.call("GET", f"files/{file_id}/content").text if file_id else ""
        return [json.loads(line) for line in text.splitlines()]

    def call(
        self, method: str, path: str, *, allowed: Sequence[int] = (), **content: Any
    ) -> httpx.Response:
        """Call the API, retrying where the OpenAI SDK would, but for longer."""
        attempt = partial(self.attempt, method, path, **content)
        response = self.target.wait(f"the API to answer {method} {path}", attempt)
        if response.is_error and response.status_code not in allowed:
            raise DrillError(f"{method} {path} gave {response.status_code}: {response.text}")
        return response

    def attempt(self, method: str, path: str, **content: Any) -> httpx.Response | None:
        """Call the API once. Returns None where the OpenAI SDK would retry."""
        with contextlib.suppress(httpx.TransportError):
            response = self._http.request(method, path, **content)
            if not response.is_server_error and response.status_code != 429:
                return response
        return None


def create_customer(target: Target, name: str) -> Customer:
    created = target.manage("create_tenant", name, "--credit", "1")
    if created.returncode:
        raise DrillError(f"The tenant {name} could not be created: {created.stderr.strip()}")
    return Customer(target, name, created.stdout.split()[-1])


def wait_for_end(target: Target, batches: Sequence[Batch]) -> None:
    sql = "SELECT 1 FROM scheduling_job WHERE public_id = ANY(%s) AND status <> ALL(%s)"
    ids = [batch.id for batch in batches]
    target.wait(f"{len(ids)} batches to end", lambda: not target.query(sql, ids, list(FINAL)))
