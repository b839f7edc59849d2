"""The drill's single requests, which are open at each fault, and the audit of their bill."""

import uuid
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

from billing.pricing import Tokens
from billing.rates import DEFAULT_TIERS
from experiments import tiny_model
from experiments.drill.customers import Customer
from experiments.drill.errors import DrillError

Response = dict[str, Any]

_OUTPUT_TOKENS = 90  # Over a second, so that the fault finds them open.
_COSTS_AFTER_REFUNDS = """SELECT job.id, captured_micro_usd - refunded_micro_usd
    FROM scheduling_job job JOIN billing_hold hold ON hold.id = job.hold_id
    WHERE refunded_micro_usd > 0"""


class SingleCalls:
    """One tenant's calls. It must pay once for each answer that it got, and for nothing else."""

    def __init__(self, customer: Customer) -> None:
        self.customer, self._target = customer, customer.target
        self._answers: list[Response] = []
        self._background: list[str] = []  # Ids.
        self._given_up: dict[str, Response] = {}  # Bodies, by idempotency key.
        self._job_ids: dict[str, int] = {}  # By response id.
        self.count = 0

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """Make one call of each kind, run the block once they are queued, then wait for them."""
        taken_in = "SELECT 1 FROM scheduling_singlerequest WHERE created_at > %s"
        kinds = (self._retry_as_the_sdk, self._retry_by_key, self._try_once, self._in_background)
        since = self._target.now()
        with ThreadPoolExecutor(len(kinds)) as pool:
            calls: list[Future[None]] = [pool.submit(kind, _new_body()) for kind in kinds]
            self._target.wait(
                "single requests to be queued",
                lambda: (
                    len(self._target.query(taken_in, since)) >= len(calls)
                    or all(call.done() for call in calls)
                ),
            )
            yield
        for call in calls:
            call.result()
        self.count += len(calls)

    def collect(self) -> int:
        """Fetch what can still be fetched, and return the micro-USD due for all answers so far."""
        unsettled = "SELECT 1 FROM scheduling_singlerequest WHERE status IN ('open', 'unsent')"
        self._target.wait("single requests to end", lambda: not self._target.query(unsettled))
        kept = "SELECT idempotency_key FROM scheduling_singlerequest WHERE status = 'answered'"
        for key in self._given_up.keys() & self._target.query(kept):
            self._answers.append(self._post(self._given_up[key], key))
        for response_id in self._background:
            self._answers.append(self.customer.call("GET", f"responses/{response_id}").json())
        self._given_up, self._background = {}, []
        self._job_ids |= self._target.query(
            "SELECT public_id, job_id FROM scheduling_singlerequest"
        )
        return self._bill()

    def _bill(self) -> int:
        """Each answer at its tier's list price. A rolling job's total is rounded up once, but
        after a refund, which is rounded too, it may cost one micro-USD less."""
        usage = defaultdict[tuple[int, timedelta], Tokens](Tokens)
        for answer in self._answers:
            if not answer["usage"]:
                raise DrillError(f"{answer['id']} is {answer['status']}: {answer['error']}")
            tier = timedelta(hours=24 if answer["background"] else 1)
            used = Tokens(answer["usage"]["input_tokens"], answer["usage"]["output_tokens"])
            usage[self._job_ids[answer["id"]], tier] += used
        due = {job_id: DEFAULT_TIERS[tier].cost(used) for (job_id, tier), used in usage.items()}
        refunded = self._target.query(_COSTS_AFTER_REFUNDS)
        rounded_down = [job_id for job_id, cost in refunded if due.get(job_id) == cost + 1]
        return sum(due.values()) - len(rounded_down)

    def _retry_as_the_sdk(self, body: Response) -> None:
        attempts = count()

        def attempt() -> Any:
            headers = {"X-Stainless-Retry-Count": str(next(attempts))}
            return self.customer.attempt("POST", "responses", json=body, headers=headers)

        response = self._target.wait("a call that waits", attempt)
        if response.is_error:
            raise DrillError(f"A call that waits gave {response.status_code}: {response.text}")
        self._answers.append(response.json())

    def _retry_by_key(self, body: Response) -> None:
        self._answers.append(self._post(body, uuid.uuid4().hex))

    def _try_once(self, body: Response) -> None:
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        response = self.customer.attempt("POST", "responses", json=body, headers=headers)
        if response and response.is_success:
            self._answers.append(response.json())
        else:
            self._given_up[headers["Idempotency-Key"]] = body

    def _in_background(self, body: Response) -> None:
        options = {"background": True, "background_options": {"completion_window": "24h"}}
        self._background.append(self._post(body | options, uuid.uuid4().hex)["id"])

    def _post(self, body: Response, key: str) -> Response:
        headers = {"Idempotency-Key": key}
        return dict(self.customer.call("POST", "responses", json=body, headers=headers).json())


def _new_body() -> Response:
    length = {"max_output_tokens": _OUTPUT_TOKENS, "ignore_eos": True}
    return {"model": tiny_model.NAME, "input": f"Question {uuid.uuid4().hex}", **length}
