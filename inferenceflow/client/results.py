"""`inferenceflow results`: fetches the results of any past batch, at no charge."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import openai
from openai.types import Batch

from inferenceflow.client import inputs, outcomes, output_file, report, writing
from inferenceflow.client.batch_file import BatchFile, Line
from inferenceflow.client.batches import FINAL, UNFINISHED
from inferenceflow.client.connection import Connection, connect_without_workers
from inferenceflow.client.errors import ClientError
from inferenceflow.client.progress import follow
from inferenceflow.client.table_file import TableFile, warn
from inferenceflow.tables.batch import TableBatch


def results(arguments: argparse.Namespace) -> int:
    if not arguments.id.strip():
        raise ClientError("Give a batch's id; `inferenceflow jobs` lists them.")
    with connect_without_workers() as connection, inputs.working_folder() as folder:
        client, batch = connection.client, _ended_batch(connection, arguments.id.strip())
        saved = TableFile.load(batch.id)
        table = _unchanged_table(*saved, folder) if saved and not arguments.raw else None
        suffix = table.table.format if table else "jsonl"
        output = arguments.output or Path(f"{Path(batch.id).name}.results.{suffix}")
        output_file.check_writable(output, saved[0].path if saved else None)
        format = writing.API_LINES if arguments.raw else writing.choose_format(output, table)
        files = outcomes.download(client, batch, folder)
        with output_file.writing(output, folder, replace=arguments.replace) as stream:
            requests = _requests(client, batch, folder)
            writing.write(stream, format, requests=requests, results=files, table=table)
        print(f"{report.bill(batch)}\nResults: {output}", flush=True)
    return 0


def _ended_batch(connection: Connection, batch_id: str) -> Batch:
    batch = connection.client.batches.retrieve(batch_id)
    if batch.status in UNFINISHED and connection.own_stack:
        raise ClientError(f"{batch.id} has not finished; `inferenceflow up` resumes it.")
    if batch.status not in FINAL:
        batch = follow(connection, batch)
    if batch.output_file_id or batch.error_file_id:
        return batch
    if batch.status == "failed":
        raise ClientError(report.failure(batch))
    raise ClientError(f"{batch.id} is {batch.status}, and has no results.")


def _unchanged_table(table_file: TableFile, digest: str, folder: Path) -> TableBatch | None:
    """Open the batch's table, if it still gives the same requests: else answers could shift."""
    try:
        if table_file.path.is_file() or table_file.path.is_dir():
            table = table_file.open(folder, warn=warn)
            if inputs.of_table(table, "requests", folder).file.digest() == digest:
                return table
    except ClientError:
        pass
    warn(f"{table_file.path} is gone or has changed, so the results come without its columns")
    return None


def _requests(client: openai.OpenAI, batch: Batch, folder: Path) -> Iterator[Line]:
    path = folder / "uploaded"
    try:
        with client.files.with_streaming_response.content(batch.input_file_id) as response:
            response.stream_to_file(path)
    except openai.NotFoundError:
        warn("The input file was deleted, so the results come without its prompts or its order")
        return
    yield from BatchFile(path, folder).lines()
