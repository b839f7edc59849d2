"""A stack to throw away, for drills and benchmarks."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from inferenceflow.stack.options import SERVICE_SETTINGS, StackOptions
from inferenceflow.stack.stack import Stack


def scratch_options(options: StackOptions) -> StackOptions:
    """With servers of its own, whatever the environment names, and no fsync."""
    return replace(
        options, env=dict.fromkeys(SERVICE_SETTINGS, "") | {**options.env}, durable=False
    )


@contextlib.contextmanager
def scratch_stack(
    options: StackOptions, *, say: Callable[[str], None] = lambda _: None
) -> Iterator[Stack]:
    """Started in a temporary home, with every worker ready."""
    with (
        tempfile.TemporaryDirectory(prefix="inferenceflow-") as folder,
        Stack(Path(folder), scratch_options(options), say=say) as stack,
    ):
        stack.wait_for_all_workers()
        yield stack
