"""The `inferenceflow guard` command."""

import argparse
import contextlib
import os
import re
import signal
import sys
from datetime import UTC, datetime, timedelta
from time import sleep
from typing import IO

from providers.clients.runpod import DEFAULT_URL, RunPod
from providers.errors import ProviderError
from providers.guard.loop import Guard, HiddenPodError, initial_state
from providers.guard.state import GuardState, StateFile
from providers.guard.status import KEY_VARIABLE, guard_blocker

NOT_A_CAP = (
    "This is not a cap that RunPod enforces: it holds only while the guard runs and can reach "
    "RunPod, and the spend is an estimate."
)
_INTERRUPTED = 130


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A closed terminal must not stop the guard.
    try:
        _guard(options)
    except (ProviderError, HiddenPodError, OSError) as error:
        _log(f"{str(error).rstrip('.')}. This guard is not watching the pod.")
        return 1
    except KeyboardInterrupt:
        _log(f"Stopped: pod {options.pod} may be running unguarded. The same command resumes.")
        return _INTERRUPTED
    _log(f"Pod {options.pod} is gone: a fresh read confirms it.", sys.stdout)
    return 0


def _guard(options: argparse.Namespace) -> None:
    if blocker := guard_blocker():
        raise ProviderError(blocker)
    client = RunPod(os.environ.get("RUNPOD_API_URL") or DEFAULT_URL, os.environ[KEY_VARIABLE])
    file = StateFile(options.pod)
    with _lock(file):
        state = _load_or_create_state(client, file, options)
        _log(f"Guarding pod {state.pod_id} until {state.ends_at:%Y-%m-%d %H:%M:%S} UTC.")
        _log(NOT_A_CAP)
        Guard(client, file, state, _log).run(options.poll_seconds)


def _lock(file: StateFile) -> IO[bytes]:
    for _ in range(5):  # A readiness check holds it for an instant.
        if held := file.try_lock():
            return held
        sleep(0.05)
    raise ProviderError("Another guard on this machine has this pod.")


def _load_or_create_state(
    client: RunPod, file: StateFile, options: argparse.Namespace
) -> GuardState:
    budget = options.budget_usd and max(1, round(options.budget_usd * 10**6))
    deadline = options.until
    if options.minutes:
        deadline = datetime.now(UTC) + timedelta(minutes=options.minutes)
    if state := file.load():
        _log(f"Resuming from {file.path}, whose limits can only be tightened.")
    elif not (budget or deadline):
        raise ProviderError("Give a limit: --budget-usd, --minutes or --until.")
    elif deadline and deadline <= datetime.now(UTC):
        raise ProviderError("That time has passed: give a later one.")
    else:
        state = initial_state(client, options.pod)
    state.tighten(budget, deadline)
    if state.budget_micro_usd and not state.hourly_micro_usd:
        if not state.deadline:
            raise ProviderError("RunPod gives no price for this pod: add --minutes or --until.")
        _log("RunPod gives no price for this pod yet, so only the time limit holds.")
    file.save(state)
    return state


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "inferenceflow guard",
        description="Delete one RunPod pod at a budget or a time, whichever comes first. It needs "
        f"GUARD_ENABLED=true and {KEY_VARIABLE}, and no database.",
        epilog=NOT_A_CAP,
    )
    add = parser.add_argument
    add("pod", type=_pod_id, metavar="POD_ID", help="as `rent` and `instances` show it")
    add("--budget-usd", type=_positive, metavar="USD", help="counted from the pod's creation")
    add("--poll-seconds", type=_positive, default=30, metavar="N", help="default: 30")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--minutes", type=_positive, metavar="N", help="counted from the guard's first start")
    add("--until", type=_timestamp, metavar="TIME", help="such as 2027-01-31T18:00Z")
    return parser


def _pod_id(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be a pod's id")
    return text


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(text)) <= 10**6:
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to a million")


def _timestamp(text: str) -> datetime:
    with contextlib.suppress(ValueError, OverflowError):
        if (moment := datetime.fromisoformat(text)).tzinfo:
            return moment.astimezone(UTC)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a time with its zone, like 2027-01-31T18:00Z"
    )


def _log(line: str, stream: IO[str] | None = None) -> None:
    with contextlib.suppress(OSError):
        print(line, file=stream or sys.stderr, flush=True)
