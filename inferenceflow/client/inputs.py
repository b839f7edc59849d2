"""The first step of `run` and `quote`: read the file, and connect to a service with its model."""

import argparse
import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from inferenceflow.client.batch_file import BatchFile
from inferenceflow.client.batches import endpoints_of
from inferenceflow.client.connection import Connection, connect
from inferenceflow.client.errors import ClientError
from inferenceflow.client.sheets.sheet import Sheet, is_sheet
from inferenceflow.output.terminal import say
from inferenceflow.stack.options import Model, StackOptions


@contextlib.contextmanager
def file_and_service(
    arguments: argparse.Namespace,
) -> Iterator[tuple[BatchFile, Sheet | None, Connection]]:
    with tempfile.TemporaryDirectory(prefix="inferenceflow-") as folder:
        file, sheet = _read(arguments, Path(folder))
        asked = StackOptions.from_arguments(arguments)
        with connect(_with_file_model(file, asked)) as connection:
            has_stack_options = dataclasses.replace(asked, model=None) != StackOptions(workers=None)
            if has_stack_options and not connection.own_stack:
                say("A service is running already, so the options for a new stack do not apply")
            if asked.model or not file.model():
                file.fill_in_model(_model_name(asked, connection, file))
            yield file, sheet, connection


def _read(arguments: argparse.Namespace, folder: Path) -> tuple[BatchFile, Sheet | None]:
    parameters = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    parameters = {name: value for name, value in parameters.items() if value is not None}
    if not is_sheet(arguments.file, arguments.prompt):
        if parameters or arguments.system or arguments.encoding:
            raise ClientError(
                "--system, --max-tokens, --temperature and --encoding are for a CSV or text file;"
                f" each line of {arguments.file} is sent as it is."
            )
        return BatchFile(arguments.file, folder, sample=arguments.sample), None
    sheet = Sheet(
        arguments.file,
        folder,
        template=arguments.prompt,
        encoding=arguments.encoding,
        sample=arguments.sample,
    )
    requests = folder / f"{arguments.file.stem}.jsonl"
    sheet.write_requests(requests, system=arguments.system, parameters=parameters)
    return BatchFile(requests, folder), sheet


def _with_file_model(file: BatchFile, asked: StackOptions) -> StackOptions:
    named = file.model()
    if asked.model and named and named != Model.of(asked.model).name:
        raise ClientError(
            f"{file.name} names the model {named}, but --model gives {Model.of(asked.model).name};"
            " drop --model, or take the model out of the file's lines."
        )
    return dataclasses.replace(asked, model=asked.model or named)


def _model_name(asked: StackOptions, connection: Connection, file: BatchFile) -> str:
    if asked.model:
        return Model.of(asked.model).name
    if connection.own_stack and connection.own_stack.model:
        return connection.own_stack.model.name
    models, endpoint = list(connection.client.models.list()), file.endpoint(connection.client)
    served = [m.id for m in models if endpoint in endpoints_of(m)] or [m.id for m in models]
    if len(served) != 1:
        raise ClientError(
            f"The file names no model; choose one with --model (served: {', '.join(served)})."
        )
    return served[0]
