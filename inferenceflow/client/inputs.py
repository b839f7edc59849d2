"""The first steps of `run`, `quote` and `map`: read the input, and find a service and a model."""

import argparse
import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import openai

from inferenceflow.client.batch_file import BatchFile
from inferenceflow.client.batches import endpoints_of, sees_images
from inferenceflow.client.connection import Connection, connect, connect_through
from inferenceflow.client.errors import ClientError
from inferenceflow.client.image_batch_file import ImageBatchFile
from inferenceflow.client.table_file import TableFile, as_client_errors, warn
from inferenceflow.output.terminal import say
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.tables.batch import TableBatch

# For a temporary stack, by default.
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Input:
    file: BatchFile
    table: TableBatch | None = None  # The table whose rows gave the file's lines.


@contextlib.contextmanager
def working_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="inferenceflow-") as folder:
        yield Path(folder)


def read(arguments: argparse.Namespace, table_file: TableFile | None, folder: Path) -> Input:
    if not table_file:
        return Input(BatchFile(arguments.file, folder, sample=arguments.sample))
    return of_table(table_file.open(folder, warn=warn), stem_of(arguments.file), folder)


def stem_of(path: Path) -> str:
    return (path.name.strip(".") or path.resolve().name) if path.is_dir() else path.stem


def of_table(table: TableBatch, name: str, folder: Path) -> Input:
    requests = folder / f"{name}.jsonl"
    with as_client_errors():
        table.write_requests(requests)
    file = (
        ImageBatchFile(requests, folder, table) if table.has_images else BatchFile(requests, folder)
    )
    requests.unlink()
    return Input(file, table)


@contextlib.contextmanager
def service(
    given: Input, asked: StackOptions, client: openai.OpenAI | None = None
) -> Iterator[Connection]:
    """Connect, and fill in the model of the lines that name none."""
    file, named = given.file, None if given.table else given.file.model()
    options = _with_model(given, named, asked)
    with connect_through(client) if client else connect(options) as connection:
        has_stack_options = dataclasses.replace(asked, model=None) != StackOptions(workers=None)
        if has_stack_options and not connection.own_stack:
            say("A service is running already, so the options for a new stack do not apply")
        if asked.model or not named:
            file.fill_in_model(_model_name(asked, connection, given))
        yield connection


def _with_model(given: Input, named: str | None, asked: StackOptions) -> StackOptions:
    if asked.model and named and named != Model.of(asked.model).name:
        raise ClientError(
            f"{given.file.name} names the model {named}, but --model gives"
            f" {Model.of(asked.model).name}; drop --model, or take the model out of the lines."
        )
    default = EMBEDDING_MODEL if _embeds(given) else VISION_MODEL if _sees(given) else None
    return dataclasses.replace(asked, model=asked.model or named or default)


def _embeds(given: Input) -> bool:
    return given.table is not None and given.table.task.embed is not None


def _sees(given: Input) -> bool:
    return given.table is not None and given.table.has_images


def _model_name(asked: StackOptions, connection: Connection, given: Input) -> str:
    if asked.model:
        return Model.of(asked.model).name
    if connection.own_stack and connection.own_stack.model:
        return connection.own_stack.model.name
    models = list(connection.client.models.list())
    endpoint = given.file.endpoint(connection.client)
    suitable = [model.id for model in models if endpoint in endpoints_of(model)]
    if _sees(given):
        suitable = [model.id for model in models if sees_images(model)]
    served = suitable or [model.id for model in models]
    if _embeds(given) and not suitable:
        raise ClientError(f"No model here gives embeddings (served: {', '.join(served)}).")
    if _sees(given) and not suitable:
        raise ClientError(f"No model here can see images or PDFs (served: {', '.join(served)}).")
    if len(served) != 1:
        raise ClientError(
            f"No model is named; choose one with --model, or `model=` in Python"
            f" (served: {', '.join(served)})."
        )
    return served[0]
