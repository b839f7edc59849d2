"""Polls a batch until it ends, with a progress bar in a terminal or notebook, else plain lines."""

import contextlib
import html
import importlib
import time
from collections import deque
from collections.abc import Callable, Iterator

import openai
from openai.types import Batch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from billing.money import format_usd
from inferenceflow.client.batches import FINAL, Totals, extension
from inferenceflow.client.connection import Connection
from inferenceflow.client.errors import ClientError
from inferenceflow.output.terminal import say

RETRY_SECONDS = 60  # How long to retry a service that does not answer.
PLAIN_LINE_SECONDS = 5
SPEED_SECONDS = 30


def follow(connection: Connection, batch: Batch) -> Batch:
    began = time.monotonic()
    meter = RateMeter()
    with _display() as show:
        while True:
            show(batch, _describe(batch, meter))
            if batch.status in FINAL:
                return batch
            # Poll quickly at first, so that a small job returns promptly.
            time.sleep(min(1, 0.1 + (time.monotonic() - began) / 20))
            batch = _retrieve(connection, batch.id)


def _retrieve(connection: Connection, batch_id: str) -> Batch:
    give_up_at = time.monotonic() + RETRY_SECONDS
    while True:
        if connection.own_stack:
            connection.own_stack.check()
        try:
            return connection.client.batches.retrieve(batch_id, timeout=30)
        except (openai.APIConnectionError, openai.InternalServerError, openai.RateLimitError):
            if time.monotonic() > give_up_at:
                raise ClientError(
                    f"{connection.client.base_url} stopped answering; {batch_id} is kept,"
                    " so run the same command again to go on with it."
                ) from None
            time.sleep(1)


class RateMeter:
    """Measures tokens per second over a sliding window, reaching back to the last progress."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def read(self, now: float, tokens: int) -> float:
        samples = self._samples
        if not samples or tokens != samples[-1][1]:
            samples.append((now, tokens))
        while len(samples) > 1 and samples[1][0] < now - SPEED_SECONDS:
            samples.popleft()
        since, before = samples[0]
        return (tokens - before) / (now - since) if now > since else 0


def _describe(batch: Batch, meter: RateMeter) -> str:
    totals = Totals.of(batch)
    tokens = totals.output_tokens or totals.input_tokens  # Embeddings have no output.
    speed = meter.read(time.monotonic(), tokens)
    if not totals.lines:
        return batch.status
    facts = [f"{totals.ended:,}/{totals.lines:,} lines"]
    facts += [f"{totals.failed:,} failed"] if totals.failed else []
    facts.append(f"{speed:,.0f} tokens/s")
    facts.append(format_usd(totals.cost_micro_usd))
    if batch.status == "in_progress" and (prediction := extension(batch).get("prediction")):
        facts.append(f"predicted to finish at {_clock(prediction['finish_at'])}")
        facts.append(f"by {_clock(prediction['finish_by'])}")
    return ", ".join(facts)


def _clock(unix_time: int) -> str:
    day = "%b %d " if unix_time > time.time() + 12 * 3600 else ""
    return time.strftime(f"{day}%H:%M:%S", time.localtime(unix_time))


@contextlib.contextmanager
def _display() -> Iterator[Callable[[Batch, str], None]]:
    console = Console(stderr=True, markup=False, highlight=False)
    with contextlib.ExitStack() as cleanup:
        if console.is_jupyter:
            draw = _notebook_bar()
        else:
            draw = (
                cleanup.enter_context(_bar(console)) if console.is_interactive else _plain_lines()
            )
        last_reason = None

        def show(batch: Batch, text: str) -> None:
            nonlocal last_reason
            reason = extension(batch).get("waiting_reason")
            if reason and reason != last_reason:
                console.print(f"Waiting: {reason}", soft_wrap=True)
            last_reason = reason
            draw(batch, text)

        yield show


@contextlib.contextmanager
def _bar(console: Console) -> Iterator[Callable[[Batch, str], None]]:
    columns = (BarColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("", total=None)

        def draw(batch: Batch, text: str) -> None:
            totals = Totals.of(batch)
            total = totals.lines or None
            progress.update(task, description=text, total=total, completed=totals.ended)

        yield draw


def _notebook_bar() -> Callable[[Batch, str], None]:
    """Update one output in place. Rich's own bar would need ipywidgets."""
    display = importlib.import_module("IPython.display").display
    output = display({"text/plain": ""}, raw=True, display_id=True)

    def draw(batch: Batch, text: str) -> None:
        totals = Totals.of(batch)
        done = f' value="{totals.ended}" max="{totals.lines}"' if totals.lines else ""
        bar = f"<progress{done}></progress> {html.escape(text)}"
        output.update({"text/plain": text, "text/html": bar}, raw=True)

    return draw


def _plain_lines() -> Callable[[Batch, str], None]:
    last_text, last_status, due_at = "", "", 0.0

    def draw(batch: Batch, text: str) -> None:
        nonlocal last_text, last_status, due_at
        if text != last_text and (batch.status != last_status or time.monotonic() >= due_at):
            say(text)
            last_text, last_status = text, batch.status
            due_at = time.monotonic() + PLAIN_LINE_SECONDS

    return draw
