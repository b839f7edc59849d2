"""Progress messages, which go to standard error. Standard output is kept for results."""

import contextlib
import sys


def say(line: str) -> None:
    # A terminal that was closed must not keep the stack from stopping.
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Blank out control characters, so that untrusted text cannot send terminal escape codes."""
    return "".join(c if c.isprintable() or c in "\n\t" else " " for c in text)
