"""What a local stack is asked to run."""

import argparse
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from inferenceflow.stack.gpus import visible_gpus
from workers.messages import MAX_SLOTS

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "Qwen/Qwen3-4B"
# What leads to a real service or real money. A scratch stack inherits none of it.
SERVICE_SETTINGS = (
    "DATABASE_URL",
    "REDIS_URL",
    "WORKER_REDIS_URL",
    "HOST_REDIS_URL",
    "STORAGE_ROOT",
    "SECRET_KEY",
    "LOCAL_STACK",
    "ALLOWED_HOSTS",
    "OPENAI_BASE_URL",
    "OPENAI_API_KEY",
    "PROVISIONING_ENABLED",
    "RUNPOD_API_KEY",
    "VAST_API_KEY",
    "LAMBDA_API_KEY",
    "STRIPE_ENABLED",
    "HTTPS_ONLY",
)


@dataclass(frozen=True, kw_only=True)
class StackOptions:
    port: int | None = None  # Any free one.
    model: str | None = None  # The default for this machine, if there are workers.
    workers: int = 1
    engine: str = "vllm"
    simulated_speed: float | None = None
    slots: int | None = None
    engine_args: tuple[str, ...] = ()
    worker_args: tuple[str, ...] = ()  # More options of `inferenceflow worker`.
    # Settings, over the environment's. An empty value unsets one.
    env: Mapping[str, str] = field(default_factory=dict)
    durable: bool = True  # False turns off fsync: only for a stack that will be thrown away.

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        return cls(
            port=arguments.port,
            model=arguments.model,
            workers=arguments.workers,
            engine=arguments.engine,
            simulated_speed=arguments.simulated_speed,
            slots=arguments.slots,
            engine_args=tuple(arguments.engine_args),
        )


@dataclass(frozen=True)
class Model:
    name: str
    source: str  # A Hugging Face name, a name that is served already, or a folder's whole path.

    @classmethod
    def of(cls, given: str) -> Self:
        folder = Path(given).expanduser()
        if folder.is_dir():
            return cls(folder.resolve().name, str(folder.resolve()))
        return cls(given, given)


def default_model() -> str:
    return GPU_MODEL if visible_gpus() else CPU_MODEL


def add_stack_arguments(parser: argparse.ArgumentParser, *, port: int | None) -> None:
    group = parser.add_argument_group(
        "local stack", "Whatever follows -- goes to vLLM, as in: -- --tensor-parallel-size 2"
    )
    group.add_argument(
        "--port",
        type=Between(0, 65535),
        default=port,
        metavar="N",
        help=f"the API's port on loopback (default: {port or 'a free one'})",
    )
    group.add_argument(
        "--model",
        metavar="NAME",
        help=f"a Hugging Face name or a folder (default: {GPU_MODEL}; with no GPU, {CPU_MODEL})",
    )
    group.add_argument(
        "--workers", type=Between(0, 256), default=1, metavar="N", help="GPU workers (default: 1)"
    )
    group.add_argument(
        "--slots", type=Between(1, MAX_SLOTS), metavar="N", help="requests in one worker at once"
    )
    group.add_argument(
        "--engine",
        choices=["vllm", "simulated"],
        default="vllm",
        help="the simulated engine makes up its answers, for tests (default: vllm)",
    )
    group.add_argument(
        "--simulated-speed",
        type=_speed,
        metavar="N",
        help="a simulated worker's output tokens a second (default: instant)",
    )


@dataclass(frozen=True)
class Between:
    """An argument type for whole numbers."""

    least: int
    most: int

    def __call__(self, text: str) -> int:
        if not (text.isdecimal() and self.least <= int(text) <= self.most):
            raise argparse.ArgumentTypeError(
                f"give a whole number from {self.least} to {self.most}"
            )
        return int(text)


def _speed(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("give a number above 0")
