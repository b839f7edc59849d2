"""`inferenceflow run`: submits a file, waits for the batch, and writes its results."""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from openai import OpenAI
from openai.types import Batch

from inferenceflow.client import outcomes, report
from inferenceflow.client.batch_file import BatchFile, parse_object
from inferenceflow.client.batches import Totals
from inferenceflow.client.connection import Connection
from inferenceflow.client.errors import ClientError
from inferenceflow.client.inputs import file_and_service
from inferenceflow.client.progress import follow
from inferenceflow.client.sheets.results import write_answers
from inferenceflow.client.sheets.sheet import Sheet, is_sheet
from inferenceflow.client.submission import Submission
from inferenceflow.output.terminal import say


def run(arguments: argparse.Namespace) -> int:
    output = _output_path(arguments.file, arguments.output or _default_output(arguments))
    with file_and_service(arguments) as (file, sheet, connection):
        return _run_batch(connection, file, sheet, output, arguments)


def _default_output(arguments: argparse.Namespace) -> Path:
    source: Path = arguments.file
    suffix = ".jsonl"
    if is_sheet(source, arguments.prompt):
        suffix = ".tsv" if source.suffix.lower() == ".tsv" else ".csv"
    return source.parent / f"{source.stem}.results{suffix}"


def _output_path(source: Path, output: Path) -> Path:
    """Check that the output can be written, before the job is paid for."""
    if output.exists() and source.exists() and output.samefile(source):
        raise ClientError(f"The results would overwrite {source}; choose another file with -o.")
    target = output if output.exists() else output.parent
    if output.is_dir() or not os.access(target, os.W_OK):
        raise ClientError(f"The results cannot be written to {output}; choose a file with -o.")
    return output


def _options(arguments: argparse.Namespace, sheet: Sheet | None) -> dict[str, Any]:
    options = {
        # One row that cannot be sent should show its error, and not hold up the others.
        "skip_invalid_lines": arguments.skip_invalid_lines or sheet is not None or None,
        "admission": "strict" if arguments.strict else None,
        "max_cost_usd": arguments.max_cost,
    }
    return {name: value for name, value in options.items() if value is not None}


def _run_batch(
    connection: Connection,
    file: BatchFile,
    sheet: Sheet | None,
    output: Path,
    arguments: argparse.Namespace,
) -> int:
    options = _options(arguments, sheet)
    submission = Submission(connection.client, file, window=arguments.window, options=options)
    found = submission.find()
    batch = found or submission.create()
    try:
        say(f"{'Reattached to' if found else 'Submitted'} {batch.id}")
        batch = follow(connection, batch)
        if batch.status == "failed":
            submission.mark_collected()
            raise ClientError(report.failure(batch))
        _collect(connection.client, batch, file, sheet, output, show=arguments.show)
    except KeyboardInterrupt:
        say(_interrupt_message(connection, batch))
        raise
    submission.mark_collected()
    print(f"{report.bill(batch)}\nResults: {output}", flush=True)
    return 0 if batch.status == "completed" and not Totals.of(batch).failed else 1


def _collect(
    client: OpenAI, batch: Batch, file: BatchFile, sheet: Sheet | None, output: Path, *, show: bool
) -> None:
    try:
        results = outcomes.download(client, batch, file.path.parent)
        exchanges = outcomes.in_input_order(file, results)
        exchanges = _shown(exchanges) if show else exchanges
        if sheet and output.suffix.lower() != ".jsonl":
            write_answers(sheet, exchanges, output)
        else:
            with output.open("wb") as written:
                written.writelines(outcome for _, outcome in exchanges)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ClientError(
            f"The results could not be written to {output} ({error.strerror});"
            " fix that, and the same command fetches them again."
        ) from error


def _shown(exchanges: Iterator[outcomes.Exchange]) -> Iterator[outcomes.Exchange]:
    for request, outcome in exchanges:
        # A terminal that lacks a character must not cut the results short.
        text = report.exchange(request, parse_object(outcome))
        print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
        yield request, outcome


def _interrupt_message(connection: Connection, batch: Batch) -> str:
    if connection.own_stack:
        fate = "pauses, since the local stack stops with this command. The same command resumes it"
    else:
        fate = "goes on, and is billed. The same command reattaches to it"
    return f"\n{batch.id} {fate}.\nTo cancel it: inferenceflow cancel {batch.id}"
