"""`inferenceflow serve`: one service in the foreground, as `up` and containers start it."""

import argparse
import contextlib
import os
import resource
import runpy
import sys

from inferenceflow.stack.addresses import bracketed
from inferenceflow.stack.ports import API_PORT, FLOWER_PORT, LOOPBACK

_CELERY = ("--app=inferenceflow.celery", "--skip-checks", "--quiet")
_OPEN_FILES = 2**16


def serve(arguments: argparse.Namespace) -> int:
    addresses = [address.strip("[]") for address in arguments.listen or [LOOPBACK]]
    if arguments.service == "flower":
        from inferenceflow.cli.flower import run_flower

        run_flower(addresses, arguments.port or FLOWER_PORT)
    elif arguments.service == "web":
        _raise_open_file_limit()
        _run("gunicorn", *_web_arguments(addresses, arguments.port or API_PORT))
    elif arguments.service == "control":
        from inferenceflow.cli.control_worker import run_control_worker

        run_control_worker()
    else:
        in_memory = "--scheduler=celery.beat:Scheduler"  # It then needs no folder to write to.
        schedule = f"--schedule={arguments.schedule}" if arguments.schedule else in_memory
        _run("celery", *_CELERY, "beat", schedule)
    return 0


def _web_arguments(addresses: list[str], port: int) -> list[str]:
    return [
        "inferenceflow.asgi",
        *(f"--bind={bracketed(address)}:{port}" for address in addresses),
        f"--workers={os.environ.get('WEB_CONCURRENCY') or 2}",
        *("--worker-class=asgi", "--asgi-loop=asyncio", "--asgi-lifespan=off"),
        "--timeout=120",  # For a process that hangs and a body that stalls, never for a long call.
        *("--keep-alive=30", "--preload", "--no-control-socket"),
    ]


def _raise_open_file_limit() -> None:
    """Each open call takes a socket and perhaps a file, and the usual limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # The kernel may have a lower cap.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _run(program: str, *arguments: str) -> None:
    from inferenceflow.cli.django_commands import require_settings

    require_settings()
    sys.argv = [program, *arguments]
    runpy.run_module(program, run_name="__main__")
