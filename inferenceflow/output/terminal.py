"""What the command line says while it works. Standard output is kept for results."""

import contextlib
import sys


def say(line: str) -> None:
    # A terminal that was closed must not keep the stack from stopping.
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """A model's answer or a file's line could otherwise send escape codes to the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else " " for c in text)
