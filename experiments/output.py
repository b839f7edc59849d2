"""What `inferenceflow experiment` prints. With --json, standard output holds only JSON."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from django.core.management.base import OutputWrapper

from billing.errors import DomainError
from inferenceflow.output.formats import table

Say = Callable[[str], None]  # Prints a line of progress.


class Output:
    def __init__(self, stdout: OutputWrapper, stderr: OutputWrapper, *, as_json: bool) -> None:
        self._stdout, self._stderr, self._as_json = stdout, stderr, as_json

    def say(self, line: str) -> None:
        """Print a progress line to standard error."""
        self._stderr.write(line, str)
        self._stderr.flush()

    def result(self, data: object, lines: Sequence[str]) -> None:
        self._stdout.write(json.dumps(data, indent=2) if self._as_json else "\n".join(lines))


def aligned(rows: Sequence[Sequence[str]], *, left: int = 1) -> list[str]:
    return table(rows[0], rows[1:], left=left).splitlines()


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise DomainError(f"{path} cannot be written ({error.strerror}).") from None
