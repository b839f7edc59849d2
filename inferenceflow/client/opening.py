"""What `run` and `quote` both begin with: the user's file, and a service that has its model."""

import argparse
import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from inferenceflow.client.batch_file import BatchFile
from inferenceflow.client.connection import Connection, connect
from inferenceflow.client.errors import ClientError
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.terminal import say


@contextlib.contextmanager
def file_and_service(arguments: argparse.Namespace) -> Iterator[tuple[BatchFile, Connection]]:
    with tempfile.TemporaryDirectory(prefix="inferenceflow-") as folder:
        file = BatchFile(arguments.file, Path(folder), sample=arguments.sample)
        asked = StackOptions.from_arguments(arguments)
        with connect(_serving(file, asked)) as connection:
            has_stack_options = dataclasses.replace(asked, model=None) != StackOptions()
            if has_stack_options and not connection.own_stack:
                say("A service is running already, so the options for a new stack do not apply")
            if asked.model or not file.model():
                file.fill_in_model(_model_name(asked, connection))
            yield file, connection


def _serving(file: BatchFile, asked: StackOptions) -> StackOptions:
    named = file.model()
    if asked.model and named and named != Model.of(asked.model).name:
        raise ClientError(
            f"{file.name} names the model {named}, but --model gives {Model.of(asked.model).name};"
            " drop --model, or take the model out of the file's lines."
        )
    return dataclasses.replace(asked, model=asked.model or named)


def _model_name(asked: StackOptions, connection: Connection) -> str:
    if asked.model:
        return Model.of(asked.model).name
    if connection.own_stack and connection.own_stack.model:
        return connection.own_stack.model.name
    served = [model.id for model in connection.client.models.list()]
    if len(served) != 1:
        raise ClientError(
            f"The file names no model; choose one with --model (served: {', '.join(served)})."
        )
    return served[0]
