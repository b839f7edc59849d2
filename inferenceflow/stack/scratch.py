"""A stack to throw away, for drills and benchmarks."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from inferenceflow.stack.options import SERVICE_SETTINGS, StackOptions
from inferenceflow.stack.stack import Stack


def scratch_options(options: StackOptions, *, durable: bool = False) -> StackOptions:
    """With servers of its own, whatever the environment names."""
    return replace(
        options, env=dict.fromkeys(SERVICE_SETTINGS, "") | {**options.env}, durable=durable
    )


@contextlib.contextmanager
def scratch_stack(
    options: StackOptions, *, durable: bool = False, say: Callable[[str], None] = lambda _: None
) -> Iterator[Stack]:
    """Started in a temporary home, with every worker ready."""
    with (
        tempfile.TemporaryDirectory(prefix="inferenceflow-") as folder,
        Stack(Path(folder), scratch_options(options, durable=durable), say=say) as stack,
    ):
        stack.wait_for_all_workers()
        yield stack
