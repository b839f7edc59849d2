"""A table file and its task. They are saved in the home, so that `results` can join them again."""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from inferenceflow.client.errors import ClientError
from inferenceflow.output.terminal import printable, say
from inferenceflow.stack.home import Home, write_private
from inferenceflow.tables import formats
from inferenceflow.tables.batch import TableBatch
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.folders import LocalFiles, open_folder
from inferenceflow.tables.table import Table, Warn
from inferenceflow.tables.task import Task


@dataclass(frozen=True, kw_only=True)
class TableFile:
    path: Path
    task: Task
    sheet: str | None = None
    encoding: str | None = None
    sample: int | None = None

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self | None:
        """Return the table that the command names, or None if its file is a batch file."""
        with as_client_errors():
            task = _task(arguments)
        file = {"sheet": arguments.sheet, "encoding": arguments.encoding}
        if (
            task.prompt is not None
            or task.embed is not None
            or task.images
            or _is_table(arguments.file)
        ):
            return cls(path=arguments.file, task=task, sample=arguments.sample, **file)
        if task != Task() or any(file.values()):
            raise ClientError(
                "--system, --schema, --choices, --new-columns, --max-tokens, --temperature, --sheet"
                " and --encoding are for a CSV or text file, or another table with --prompt;"
                f" each line of {arguments.file} is sent as it is."
            )
        return None

    def open(self, folder: Path, *, warn: Warn) -> TableBatch:
        try:
            with as_client_errors(f"{self.path}: "):
                table = self._table(folder, warn)
                return TableBatch(table, self.task, sample=self.sample, warn=warn)
        except OSError as error:
            raise ClientError(f"{self.path} cannot be read: {error.strerror}.") from error

    def _table(self, folder: Path, warn: Warn) -> Table:
        if self.path.is_dir():
            return open_folder(self.path, warn)
        options: dict[str, Any] = {"sheet": self.sheet, "encoding": self.encoding, "warn": warn}
        with self.path.open("rb") as source:
            table = formats.open_table(source, self.path.name, folder, task=self.task, **options)
        if not table.image_columns:  # An archive has its own files.
            table.files = LocalFiles(self.path.parent, Path())
        return table

    def save(self, batch_id: str, requests_digest: str) -> None:
        saved = dataclasses.asdict(self) | {"path": str(self.path.absolute())}
        with contextlib.suppress(OSError):  # A client needs no home.
            write_private(_saved_path(batch_id), json.dumps([saved, requests_digest]))

    @classmethod
    def load(cls, batch_id: str) -> tuple[Self, str] | None:
        """Return a batch's table, with the digest of the requests that it gave at the time."""
        try:
            saved, digest = json.loads(_saved_path(batch_id).read_text())
        except (OSError, ValueError):
            return None
        return cls(**saved | {"path": Path(saved["path"]), "task": Task(**saved["task"])}), digest


def warn(line: str) -> None:
    say(printable(line))


@contextlib.contextmanager
def as_client_errors(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except TableError as error:
        raise ClientError(printable(f"{prefix}{error} {error.hint}".strip())) from error


def _saved_path(batch_id: str) -> Path:
    return Home().path / "tables" / f"{Path(batch_id).name}.json"


def _task(arguments: argparse.Namespace) -> Task:
    parameters = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    return Task(
        prompt=arguments.prompt,
        system=arguments.system or None,
        schema=None if arguments.schema is None else _read_schema(Path(arguments.schema)),
        choices=arguments.choices,
        embed=arguments.embed,
        images=tuple(arguments.images),
        new_columns=arguments.new_columns,
        parameters={name: value for name, value in parameters.items() if value is not None},
    )


def _read_schema(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) or {}
    except OSError as error:
        raise ClientError(f"The schema {path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ClientError(f"The schema {path} is not JSON: {error}.") from error


def _is_table(path: Path) -> bool:
    start = b""
    with contextlib.suppress(OSError):
        if path.is_file():  # A pipe can be read only once.
            with path.open("rb") as file:
                start = file.read(formats.START_BYTES)
    return path.is_dir() or formats.is_table(path.name, start)
