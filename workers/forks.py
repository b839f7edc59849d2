"""Forks many workers from one process, for `inferenceflow benchmark control`.

Each argument is the command line of one worker. The processes share their imported modules, so 64
workers start in seconds and fit a small machine.
"""

import gc
import multiprocessing
import multiprocessing.connection
import shlex
import signal
import sys

from workers import cli


def _run_worker(command_line: str) -> None:
    sys.argv[1:] = shlex.split(command_line)
    cli.main()


def main(command_lines: list[str]) -> None:
    """Runs until it gets SIGTERM or any worker ends, and then stops them all."""
    gc.freeze()  # Or garbage collection in a child would copy the shared pages.
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=_run_worker, args=[line]) for line in command_lines]
    for child in children:
        child.start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        multiprocessing.connection.wait([child.sentinel for child in children])
    finally:
        for child in children:
            child.terminate()


if __name__ == "__main__":
    main(sys.argv[1:])
