"""The options of a local stack: its models, workers, ports and settings."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Self

from inferenceflow.stack.gpus import visible_gpus

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "Qwen/Qwen3-4B"
# Settings that reach a real service or spend real money. A scratch stack inherits none of them.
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
    "AUTOSCALE_ENABLED",
    "PROVISIONING_ENABLED",
    "RUNPOD_API_KEY",
    "VAST_API_KEY",
    "LAMBDA_API_KEY",
    "STRIPE_ENABLED",
    "HTTPS_ONLY",
    "OIDC_ISSUER",
    "PUBLIC_BETA_ENABLED",
)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options of one model among several. Unset ones come from its `StackOptions`."""

    model: str
    workers: int | None = None
    slots: int | None = None
    context_length: int | None = None
    gpus: tuple[str, ...] = ()
    engine_args: tuple[str, ...] = ()  # Appended to the arguments common to all models.


@dataclass(frozen=True, kw_only=True)
class StackOptions:
    port: int | None = None  # None: any free port.
    listen: str | None = None  # An address for other machines, besides loopback.
    redis_port: int | None = None  # None: the last port used, or any free one.
    flower: bool = False
    flower_port: int | None = None
    models: tuple[ModelOptions, ...] = ()  # In place of `model`.
    model: str | None = None  # None: the default for this machine, if there are workers.
    workers: int | None = 1  # None: as many as the GPUs hold, as on the command line.
    pool: int | None = None  # In place of `workers`: this many, which all the models share.
    context_length: int | None = None  # None: as registered, or for a new model what fits.
    engine: str = "vllm"
    simulated_speed: float | None = None
    simulated_load_seconds: float | None = None
    slots: int | None = None
    gpus: tuple[str, ...] = ()  # Empty: a share of the GPUs that no model names.
    engine_args: tuple[str, ...] = ()
    worker_args: tuple[str, ...] = ()  # More options of `inferenceflow worker`.
    # Overrides of the environment's settings. An empty value unsets one.
    env: Mapping[str, str] = field(default_factory=dict)
    durable: bool = True  # False turns off fsync: only for a stack that will be thrown away.

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        names = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in vars(arguments).items() if name in names})

    def by_model(self) -> list[Self]:
        """Return, for each model, the options of a stack that would serve it alone."""
        workers = self.pool or self.workers
        if not self.models:
            model = self.model or (default_model() if workers != 0 else None)
            return [replace(self, model=model, workers=workers)] if model else []
        return [
            replace(
                self,
                models=(),
                model=each.model,
                workers=workers if each.workers is None else each.workers,
                slots=each.slots or self.slots,
                context_length=each.context_length or self.context_length,
                gpus=each.gpus or self.gpus,
                engine_args=self.engine_args + each.engine_args,
            )
            for each in self.models
        ]


@dataclass(frozen=True)
class Model:
    name: str
    source: str  # A Hugging Face name, a name that is served already, or a folder's whole path.
    context_length: int | None = None  # None leaves it as it is registered, or to the default.

    @classmethod
    def of(cls, given: str) -> Self:
        folder = Path(given).expanduser()
        if folder.is_dir():
            return cls(folder.resolve().name, str(folder.resolve()))
        return cls(given, given)

    def replaces(self, repository: str) -> bool:
        """Whether this model is a folder other than the one registered under its name."""
        return Path(self.source).is_absolute() and self.source != repository


def default_model() -> str:
    return GPU_MODEL if visible_gpus() else CPU_MODEL


@dataclass(frozen=True)
class IntRange:
    """An argparse type for whole numbers in an inclusive range."""

    minimum: int
    maximum: int

    def __call__(self, text: str) -> int:
        if not (text.isdecimal() and self.minimum <= int(text) <= self.maximum):
            bounds = f"from {self.minimum} to {self.maximum}"
            raise argparse.ArgumentTypeError(f"give a whole number {bounds}")
        return int(text)
