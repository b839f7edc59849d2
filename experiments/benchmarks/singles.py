"""Single requests on an instant engine, against status reads from the same server."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import httpx
import openai
from django.db.models import Sum

from billing import tenants
from billing.errors import DomainError
from experiments.benchmarks import batches
from experiments.benchmarks.harness import Harness
from experiments.benchmarks.load import MAX_TOKENS, Setup, short_chats
from experiments.benchmarks.ratios import Spread
from scheduling.models import Job

CALLS = 100  # That wait, in each round.
RESPONSES = 1500  # In the background, in each round.
CLIENTS = 8
_PAUSE_SECONDS = 0.05  # Before each timed call, so that the stack is idle.
_PROMPT = "Why is the sky blue by day and red at dusk?"

Send = Callable[[], httpx.Response]


@dataclass(frozen=True, slots=True)
class WaitingCalls:
    """Each round's median seconds."""

    call_seconds: list[float]
    status_seconds: list[float]
    ratio: Spread

    def __str__(self) -> str:
        call, read = map(statistics.median, (self.call_seconds, self.status_seconds))
        return (
            f"A call that waits took {1000 * call:.1f} ms on an instant engine: {self.ratio} times "
            f"an idle status read's {1000 * read:.1f} ms."
        )


@dataclass(frozen=True, slots=True)
class BackgroundResponses:
    responses_per_second: list[float]
    reads_per_second: list[float]
    ratio: Spread

    def __str__(self) -> str:
        ours, reads = map(statistics.median, (self.responses_per_second, self.reads_per_second))
        return (
            f"{ours:,.0f} background responses a second were created, answered and billed: "
            f"{self.ratio} times the {reads:,.0f} status reads a second."
        )


def waiting_calls(setup: Setup) -> WaitingCalls:
    """Alternate one chat completion and one status read, each on an idle stack."""
    setup.say("Timing calls that wait, and status reads")
    model, calls, reads = setup.chat_model("waiting"), [], []
    chat = {"messages": [{"role": "user", "content": _PROMPT}], "max_tokens": MAX_TOKENS}
    with setup.workers(model, [None]) as harness, _client(harness) as http:
        read = _status_read(harness, http)
        call = partial(http.post, "/chat/completions", json={"model": model.name, **chat})
        _send_all(call, 2 * CLIENTS)  # Each web process loads the tokenizer.
        for _ in range(setup.config.rounds):
            pairs = [(_seconds(call), _seconds(read)) for _ in range(setup.config.scaled(CALLS))]
            calls.append(statistics.median(pair[0] for pair in pairs))
            reads.append(statistics.median(pair[1] for pair in pairs))
    return WaitingCalls(calls, reads, Spread.of(a / b for a, b in zip(calls, reads, strict=True)))


def background_responses(setup: Setup) -> BackgroundResponses:
    """Alternate a burst of status reads and one of background responses, timed until billed."""
    setup.say("Timing background responses, and status reads")
    model, count = setup.chat_model("background"), setup.config.scaled(RESPONSES)
    body = {"model": model.name, "input": _PROMPT, "max_output_tokens": MAX_TOKENS}
    rates, reads = [], []
    with setup.workers(model, [None]) as harness, _client(harness) as http:
        read = _status_read(harness, http)
        create = partial(http.post, "/responses", json=body | {"background": True})
        _run_responses(harness, create, 2 * CLIENTS)
        for _ in range(setup.config.rounds):
            reads.append(_rate(partial(_send_all, read), count))
            rates.append(_rate(partial(_run_responses, harness, create), count))
    for job in Job.objects.filter(revision__served_model=model):
        batches.check_billed(job)
    ratio = Spread.of(a / b for a, b in zip(rates, reads, strict=True))
    return BackgroundResponses(rates, reads, ratio)


def _client(harness: Harness) -> httpx.Client:
    headers = {"Authorization": f"Bearer {tenants.issue_key(batches.new_tenant())}"}
    return httpx.Client(base_url=harness.stack.base_url, headers=headers, timeout=60)


def _status_read(harness: Harness, http: httpx.Client) -> Send:
    """Run a small batch of the client's tenant, and return the call that reads its status."""
    key = http.headers["Authorization"].removeprefix("Bearer ")
    with openai.OpenAI(base_url=harness.stack.base_url, api_key=key) as customer:
        job = batches.submit(customer, short_chats(harness.model, 2))
    batches.wait_for_answers(harness, job)
    return partial(http.get, f"/batches/{job.public_id}")


def _seconds(send: Send) -> float:
    time.sleep(_PAUSE_SECONDS)
    return _checked(send).elapsed.total_seconds()


def _rate(run: Callable[[int], None], count: int) -> float:
    began = time.perf_counter()
    run(count)
    return count / (time.perf_counter() - began)


def _send_all(send: Send, count: int) -> None:
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(_checked, [send] * count))


def _checked(send: Send) -> httpx.Response:
    if (response := send()).is_error:
        raise DomainError(f"A call gave {response.status_code}: {response.text}")
    return response


def _run_responses(harness: Harness, create: Send, count: int) -> None:
    """Create responses, and wait until all are answered. They are charged in that transaction."""
    jobs = Job.objects.filter(revision__served_model=harness.model, kind=Job.Kind.BACKGROUND)

    def answered() -> int:
        return int(jobs.aggregate(count=Sum("answered_requests", default=0))["count"])

    before = answered()
    _send_all(create, count)
    harness.wait_for(lambda: not jobs.filter(open_input_tokens__gt=0).exists(), 0.02)
    if answered() != before + count:
        raise DomainError("Not every background response was answered.")
