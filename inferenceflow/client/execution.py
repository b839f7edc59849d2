"""Takes a batch from its submission to its downloaded results, for `run` and `map` alike."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from openai.types import Batch

from inferenceflow.client import outcomes, report
from inferenceflow.client.connection import Connection
from inferenceflow.client.errors import ClientError
from inferenceflow.client.inputs import Input
from inferenceflow.client.progress import follow
from inferenceflow.client.submission import Submission
from inferenceflow.output.terminal import say


@contextlib.contextmanager
def finished_batch(
    connection: Connection,
    given: Input,
    *,
    window: str,
    strict: bool,
    max_cost_usd: str | None,
    skip_invalid_lines: bool = False,
    on_submitted: Callable[[Batch], None] = lambda _: None,
) -> Iterator[tuple[Batch, list[Path]]]:
    """Yield the ended batch and its result files. Until the block ends, a repeat reattaches."""
    options = {
        # One row that cannot be sent should show its error, and not hold up the others.
        "skip_invalid_lines": skip_invalid_lines or given.table is not None or None,
        "admission": "strict" if strict else None,
        "max_cost_usd": max_cost_usd,
    }
    options = {name: value for name, value in options.items() if value is not None}
    submission = Submission(connection.client, given.file, window=window, options=options)
    found = submission.find()
    batch = found or submission.create()
    try:
        on_submitted(batch)
        say(f"{'Reattached to' if found else 'Submitted'} {batch.id}")
        say(f"In the console: {connection.console_url(batch.id)}")
        batch = follow(connection, batch)
        if batch.status == "failed":
            submission.mark_collected()
            raise ClientError(report.failure(batch))
        yield batch, outcomes.download(connection.client, batch, given.file.path.parent)
    except KeyboardInterrupt:
        say(_interrupt_message(connection, batch))
        raise
    submission.mark_collected()


def _interrupt_message(connection: Connection, batch: Batch) -> str:
    if connection.own_stack:
        fate = "pauses, since the local stack stops with this command. The same command resumes it"
    else:
        fate = "goes on, and is billed. The same command reattaches to it"
    return f"\n{batch.id} {fate}.\nTo cancel it: inferenceflow cancel {batch.id}"
