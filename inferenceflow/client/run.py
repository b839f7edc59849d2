"""`inferenceflow run`: submits a file, waits for the batch, and writes its results."""

import argparse
import contextlib
import sys
from pathlib import Path

from inferenceflow.client import inputs, outcomes, output_file, report, writing
from inferenceflow.client.batch_file import BatchFile
from inferenceflow.client.batches import Totals
from inferenceflow.client.execution import finished_batch
from inferenceflow.client.table_file import TableFile
from inferenceflow.stack.options import StackOptions
from inferenceflow.tables.outcomes import parse_object


def run(arguments: argparse.Namespace) -> int:
    table_file = TableFile.from_arguments(arguments)
    with inputs.working_folder() as folder, contextlib.ExitStack() as cleanup:
        given = inputs.read(arguments, table_file, folder)
        file, table, output = given.file, given.table, _output_path(arguments, given)
        format, digest = writing.choose_format(output, table), file.digest()
        options = StackOptions.from_arguments(arguments)
        connection = cleanup.enter_context(inputs.service(given, options))
        with finished_batch(
            connection,
            given,
            window=arguments.window,
            strict=arguments.strict,
            max_cost_usd=arguments.max_cost,
            skip_invalid_lines=arguments.skip_invalid_lines,
            on_submitted=lambda batch: table_file.save(batch.id, digest) if table_file else None,
        ) as (batch, results):
            with output_file.writing(output, folder, replace=arguments.replace) as stream:
                writing.write(stream, format, requests=file.lines(), results=results, table=table)
            if arguments.sample:
                output_file.mark_as_sample(output)
        if arguments.show:
            _show(file, results)
        print(f"{report.bill(batch)}\nResults: {output}", flush=True)
    has_gaps = Totals.of(batch).failed or (table and table.gap_count)
    return 0 if batch.status == "completed" and not has_gaps else 1


def _output_path(arguments: argparse.Namespace, given: inputs.Input) -> Path:
    source, output = arguments.file, arguments.output
    if not output:
        tag = "results.sample" if arguments.sample else "results"
        suffix = given.table.table.format if given.table else "jsonl"
        # Beside a folder, not in it. "." and ".." have no name of their own.
        beside = source.resolve().parent if source.name in ("", "..") else source.parent
        output = beside / f"{inputs.stem_of(source)}.{tag}.{suffix}"
    elif arguments.sample and not arguments.replace:
        output_file.check_writable(output, source)
        output = output_file.for_sample(output)
    output_file.check_writable(output, source)
    return Path(output)


def _show(file: BatchFile, results: list[Path]) -> None:
    for request, outcome in outcomes.in_input_order(file.lines(), results):
        # A terminal that lacks a character must not end the command.
        text = report.exchange(request, parse_object(outcome))
        print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
