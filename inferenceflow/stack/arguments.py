"""Command-line arguments that configure a local stack."""

import argparse
import math
import re
import shlex
from dataclasses import replace
from typing import Any

from inferenceflow.stack.options import CPU_MODEL, GPU_MODEL, IntRange, ModelOptions
from inferenceflow.stack.ports import API_PORT, FLOWER_PORT
from workers.messages import MAX_SLOTS

_PORT = IntRange(0, 65535)
_MODEL_HELP = f"a Hugging Face name or a folder (default: {GPU_MODEL}; with no GPU, {CPU_MODEL})"
_TO_VLLM = "Whatever follows -- goes to vLLM, as in: -- --tensor-parallel-size 2"


def add_stack_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of a command that may start a temporary stack."""
    group = parser.add_argument_group("local stack", _TO_VLLM)
    group.add_argument("--port", type=_PORT, metavar="N", help="API port (default: a free one)")
    group.add_argument("--model", metavar="NAME", help=_MODEL_HELP)
    _add_worker_arguments(group, action="store")
    _add_engine_arguments(group)


def add_up_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=_PORT, default=API_PORT, metavar="N", help="API port (default: %(default)s)")
    listen = "serve other machines too, at this address or name of this one; 0.0.0.0 is all"
    add("--listen", metavar="ADDRESS", help=listen)
    add("--redis-port", type=_PORT, metavar="N", help="for GPU hosts (default: the last one used)")
    add("--flower-port", type=_PORT, metavar="N", help=f"default: {FLOWER_PORT}, if it is free")
    add("--no-flower", dest="flower", action="store_false", help="do not start Flower")
    _add_engine_arguments(parser)
    add_model_arguments(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "models",
        "--model repeats. Each option below is for the --model before it or, if there is none,"
        f" for every model. {_TO_VLLM}",
    )
    parser.set_defaults(model=None, models=())
    pool = "start N workers that all the models share: each loads whichever is due"
    parser.add_argument("--pool", type=IntRange(1, 256), metavar="N", help=pool)
    group.add_argument("--model", action=_AppendModel, metavar="NAME", help=_MODEL_HELP)
    _add_worker_arguments(group, action=_SetOnLastModel)


def _add_worker_arguments(group: Any, *, action: str | type[argparse.Action]) -> None:
    def add(flag: str, **options: Any) -> None:
        group.add_argument(flag, action=action, **options)

    workers = "GPU workers (default: as many as the GPUs hold)"
    add("--workers", type=IntRange(0, 256), metavar="N", help=workers)
    context = "tokens in one request (default: as registered; at first, what fits the GPU)"
    add("--context-length", type=IntRange(2, 2**24 - 1), metavar="N", help=context)
    add("--slots", type=IntRange(1, MAX_SLOTS), metavar="N", help="requests in one worker at once")
    add("--gpus", type=gpu_list, default=(), metavar="0,1", help="for its workers to divide")
    add("--engine-args", type=words, default=(), metavar="'ARGS'", help="for vLLM, in quotes")


def _add_engine_arguments(group: Any) -> None:
    engine = "the simulated engine makes up its answers, for tests (default: vllm)"
    group.add_argument("--engine", choices=["vllm", "simulated"], default="vllm", help=engine)
    speed = "a simulated worker's output tokens a second (default: instant)"
    group.add_argument("--simulated-speed", type=_speed, metavar="N", help=speed)
    load = "how long a simulated worker takes to load a model (default: 0)"
    group.add_argument("--simulated-load-seconds", type=_seconds, metavar="N", help=load)


class _AppendModel(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if not values.strip():
            raise argparse.ArgumentError(self, "give a Hugging Face name or a folder")
        namespace.models = (*namespace.models, ModelOptions(model=values))


class _SetOnLastModel(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        target = namespace.models[-1] if namespace.models else namespace
        if self.dest == "engine_args":
            values = (*target.engine_args, *values)
        if namespace.models:
            namespace.models = (*namespace.models[:-1], replace(target, **{self.dest: values}))
        else:
            setattr(namespace, self.dest, values)


def split_engine_args(given: list[str], *more_flags: str) -> tuple[list[str], tuple[str, ...]]:
    """Split a command line into our own arguments and vLLM's, which follow `--`.

    `more_flags` take another program's options as their value, as `--engine-args` does.
    """
    end = given.index("--") if "--" in given else len(given)
    own, flags = iter(given[:end]), ("--engine-args", *more_flags)
    # Left on its own, a value that begins with a dash would be taken for an option.
    joined = [f"{word}={next(own, '')}" if word in flags else word for word in own]
    return joined, tuple(given[end + 1 :])


def gpu_list(text: str) -> tuple[str, ...]:
    gpus = tuple(gpu.strip() for gpu in text.split(","))
    if len(set(gpus)) < len(gpus) or not all(re.fullmatch(r"\d+|(GPU|MIG)-\S+", g) for g in gpus):
        raise argparse.ArgumentTypeError("give each GPU's number or UUID once, as in 0,1")
    return gpus


def words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).lower()) from None


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("give a number of seconds, from 0")


def _speed(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("give a number above 0")
