"""Runs pg_dump and pg_restore on Django's database."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from django.db import connection
from psycopg.conninfo import make_conninfo

from billing.errors import DomainError
from inferenceflow.stack.postgres import find_programs, major_of

_DJANGO_ONLY_OPTIONS = ("context", "cursor_factory", "prepare_threshold", "options")


def server_major() -> int:
    return int(connection.pg_version) // 10_000  # type: ignore[attr-defined]


def dump(snapshot: str, target: IO[bytes]) -> None:
    """Dump the database as of `snapshot`, which a still open transaction has exported."""
    arguments = ["--format=custom", "--compress=1", f"--snapshot={snapshot}"]
    with _run("pg_dump", arguments, stdout=subprocess.PIPE) as pipe:
        shutil.copyfileobj(pipe, target)


def load(source: IO[bytes]) -> None:
    """Restore a dump in one transaction. The restoring user owns every object."""
    arguments = ["--single-transaction", "--no-owner", "--no-privileges", "--no-comments"]
    with (
        _run("pg_restore", arguments, stdin=subprocess.PIPE, bufsize=0) as pipe,
        contextlib.suppress(BrokenPipeError),  # pg_restore's own error says more.
    ):
        shutil.copyfileobj(source, pipe)


@contextlib.contextmanager
def _run(name: str, arguments: list[str], **pipes: Any) -> Iterator[IO[bytes]]:
    given = connection.get_connection_params()
    options = {key: value for key, value in given.items() if key not in _DJANGO_ONLY_OPTIONS}
    # Pass the password in the environment: anyone on the machine can read a command line.
    secret = {"PGPASSWORD": password} if (password := options.pop("password", "")) else {}
    command = [str(_program(name)), "--no-password", f"--dbname={make_conninfo(**options)}"]
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(
            [*command, *arguments], env=os.environ | secret, stderr=errors, **pipes
        ) as process:
            if pipe := process.stdin or process.stdout:
                yield pipe
        if process.returncode:
            errors.seek(0)
            raise DomainError(f"{name} failed ({errors.readline().strip()}).")


def _program(name: str) -> Path:
    """Find a client program of the server's major version: others may be incompatible."""
    on_path = shutil.which(name)
    if on_path and major_of(Path(on_path)) == server_major():
        return Path(on_path)
    return find_programs(server_major()) / name
