"""Runs the checks, and prints each result as it arrives."""

import argparse
from collections.abc import Iterable, Iterator

from huggingface_hub.utils.tqdm import disable_progress_bars

from inferenceflow.cli.doctor.checks import Check, Status
from inferenceflow.cli.doctor.machine import check_machine
from inferenceflow.cli.doctor.models import check_models
from inferenceflow.cli.doctor.servers import check_database, check_redis
from inferenceflow.output.terminal import printable
from inferenceflow.stack.options import StackOptions


def doctor(arguments: argparse.Namespace) -> int:
    disable_progress_bars()
    failures = 0
    for title, checks in _sections(StackOptions.from_arguments(arguments)):
        print(printable(title), flush=True)
        for check in checks:
            print(printable(f"  {check.status:<5} {check.subject:<9} {check.text}"), flush=True)
            failures += check.status is Status.FAILED
    print(f"\n{failures} check{'s' * (failures > 1)} failed." if failures else "\nNo check failed.")
    return 1 if failures else 0


def _sections(options: StackOptions) -> Iterator[tuple[str, Iterable[Check]]]:
    yield "This machine", check_machine()
    database, registered = check_database()
    yield "Servers", [database, *check_redis()]
    yield from check_models(options, registered)
