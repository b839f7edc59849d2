"""A temporary stack, for drills and benchmarks."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from inferenceflow.stack.options import SERVICE_SETTINGS, StackOptions
from inferenceflow.stack.stack import Stack


def scratch_options(options: StackOptions, *, durable: bool = False) -> StackOptions:
    """Return options for a stack with its own servers, whatever the environment configures."""
    return replace(
        options, env=dict.fromkeys(SERVICE_SETTINGS, "") | {**options.env}, durable=durable
    )


@contextlib.contextmanager
def scratch_stack(
    options: StackOptions, *, durable: bool = False, say: Callable[[str], None] = lambda _: None
) -> Iterator[Stack]:
    """Run a stack in a temporary home, and yield it once every worker is ready."""
    with (
        tempfile.TemporaryDirectory(prefix="inferenceflow-") as folder,
        Stack(Path(folder), scratch_options(options, durable=durable), say=say) as stack,
    ):
        stack.wait_for_all_workers()
        yield stack
