"""The `inferenceflow` command.

Each command imports its own code when it runs: Django and the OpenAI SDK each take about a second
to load, and no command needs both.
"""

import argparse
import gc
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from billing.errors import DomainError
from billing.money import parse_usd
from inferenceflow.client.errors import ClientError
from inferenceflow.client.table_arguments import add_table_arguments
from inferenceflow.output.terminal import say
from inferenceflow.stack.arguments import (
    add_model_arguments,
    add_stack_arguments,
    add_up_arguments,
    split_engine_args,
)
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.home import Home
from inferenceflow.stack.options import IntRange
from inferenceflow.stack.ports import API_PORT, FLOWER_PORT, LOOPBACK

INTERRUPTED = 130
COMMANDS = {
    "up": "Run the whole service on this machine.",
    "doctor": "Check that this machine can serve a model, before anything is downloaded.",
    "run": "Run a prompt over a table, or run a batch file, and write the results.",
    "quote": "Show what a table or a batch file would cost, and when it would finish.",
    "results": "Fetch the results of a past batch, at no charge.",
    "jobs": "List your batches.",
    "cancel": "Cancel a batch.",
    "worker": "Run one GPU worker.",
    "serve": "Run one service alone, as in a container: web, control, beat or flower.",
    "guard": "End one rented pod at a budget or a time, whatever else has failed.",
}


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(20_000)  # At the default, collections take a fifth of the imports' time.
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["help"]
    if name == "help" and rest and rest[0] in COMMANDS:
        name, rest = rest[0], ["--help"]
    try:
        if name in ("help", "--help", "-h") and not rest:
            print(_overview())
        elif name in ("version", "--version"):
            print(version("inferenceflow"))
        elif name == "worker":
            _exec_worker(rest)
        elif name == "guard":
            return int(pkgutil.resolve_name("providers.guard:main")(rest))
        elif name in COMMANDS:
            return _run_own_command(name, rest)
        else:
            pkgutil.resolve_name("inferenceflow.cli.django_commands:execute")(name, rest)
    except (StackError, ClientError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As in `inferenceflow jobs | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _overview() -> str:
    from inferenceflow.cli.django_commands import summaries

    sections = {"Commands": COMMANDS, "Management commands": summaries()}
    width = max(len(name) for commands in sections.values() for name in commands)
    lines = ["usage: inferenceflow COMMAND [OPTIONS]"]
    for title, commands in sections.items():
        lines += ["", f"{title}:"]
        lines += [f"  {name:<{width}}  {text}" for name, text in commands.items()]
    lines += ["", "See COMMAND --help for more. Django's own commands, such as migrate, work too."]
    return "\n".join(lines)


def _exec_worker(arguments: list[str]) -> NoReturn:
    """Replace this process with a GPU worker. With no Redis set, it joins the local stack."""
    if url := Home().worker_redis_url():
        os.environ["WORKER_REDIS_URL"] = url
    os.execv(sys.executable, [sys.executable, "-P", "-m", "workers", *arguments])


def _run_own_command(name: str, words: list[str]) -> int:
    parser = argparse.ArgumentParser(f"inferenceflow {name}", description=COMMANDS[name])
    clients = {"run": _run, "quote": _quote, "results": _results, "jobs": _jobs, "cancel": _cancel}
    {"up": _up, "doctor": _doctor, "serve": _serve, **clients}[name](parser)
    if name in ("up", "doctor", "run", "quote"):
        own, for_vllm = split_engine_args(words)
        arguments = parser.parse_args(own)
        arguments.engine_args += for_vllm
    else:
        arguments = parser.parse_args(words)
    for option in ("simulated_speed", "simulated_load_seconds"):
        if getattr(arguments, option, None) and arguments.engine != "simulated":
            parser.error(f"--{option.replace('_', '-')} needs --engine simulated")
    if getattr(arguments, "pool", None) and arguments.workers is not None:
        parser.error("give --pool or --workers, not both")
    _treat_stop_signals_as_ctrl_c()
    return int(pkgutil.resolve_name(arguments.handler)(arguments))


def _treat_stop_signals_as_ctrl_c() -> None:
    # SIGINT too: a shell starts its background jobs with that one ignored.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _up(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="inferenceflow.cli.up:up")
    add_up_arguments(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="inferenceflow.cli.doctor.report:doctor")
    parser.epilog = (
        "Give it the model options that you will give `up`. It exits with 1 if one check fails."
    )
    add_model_arguments(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="inferenceflow.cli.serve:serve")
    parser.epilog = "The dispatcher is `inferenceflow dispatch`."
    add = parser.add_argument
    add("service", choices=["web", "control", "beat", "flower"])
    add("--listen", action="append", metavar="ADDRESS", help=f"may repeat (default: {LOOPBACK})")
    ports = f"default: {API_PORT}, or {FLOWER_PORT} for flower"
    add("--port", type=IntRange(1, 65535), metavar="N", help=ports)
    add("--schedule", metavar="FILE", help="where beat remembers its last runs (default: memory)")


def _run(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="inferenceflow.client.run:run")
    _add_file_arguments(parser)
    _add_output_arguments(parser, default="NAME.results.EXT, beside FILE and in its format")
    add = parser.add_argument
    window = "the deadline, from 10s to 7d; longer costs less (default: 1h)"
    add("--window", default="1h", help=window)
    add("--strict", action="store_true", help="run only if the deadline can be promised")
    add("--max-cost", type=_usd, metavar="USD", help="never spend more than this")
    add("--skip-invalid-lines", action="store_true", help="run the valid lines, and skip the rest")
    add("--show", action="store_true", help="print the answers too")


def _quote(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="inferenceflow.client.quote:quote")
    _add_file_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the API's objects, as JSON")


def _results(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="inferenceflow.client.results:results")
    parser.add_argument("id", metavar="ID", help="the batch's id, as `jobs` lists it")
    _add_output_arguments(parser, default="ID.results.EXT")
    parser.add_argument("--raw", action="store_true", help="write the API's lines, not a table")


def _add_output_arguments(parser: argparse.ArgumentParser, *, default: str) -> None:
    output = f"a .csv, .tsv, .jsonl, .json, .parquet or .xlsx file (default: {default})"
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help=output)
    parser.add_argument("--replace", action="store_true", help="keep no copy of what OUT held")


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="FILE",
        help="a table, a folder of images or PDFs, JSON-lines requests, or one prompt a line",
    )
    add(
        "--sample", type=IntRange(1, 10**9), metavar="N", help="take only the first N lines or rows"
    )
    add_table_arguments(parser)
    add_stack_arguments(parser)


def _usd(text: str) -> str:
    try:
        parse_usd(text)
    except DomainError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _jobs(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="inferenceflow.client.jobs:list_jobs")
    limit = "how many, newest first (default: 20)"
    parser.add_argument("--limit", type=IntRange(1, 10**9), default=20, metavar="N", help=limit)
    parser.add_argument("--json", action="store_true", help="print the API's objects, as JSON")


def _cancel(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler="inferenceflow.client.jobs:cancel")
    parser.add_argument("id", metavar="ID", help="the batch's id, as `jobs` lists it")
