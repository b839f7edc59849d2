"""The command lines and environments of the stack's own programs."""

import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace

import httpx

from inferenceflow.stack.addresses import Addresses
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.gpu_assignment import LocalWorker, assign_gpus
from inferenceflow.stack.home import Home
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.ports import LOOPBACK
from inferenceflow.stack.process import Process

DRAIN_SECONDS = 10
# -P: a folder named `workers` or `billing` in the working directory must not shadow ours.
PYTHON = (sys.executable, "-P", "-m")
_SERVE = (*PYTHON, "inferenceflow", "serve")
_PROBES = {"web": "/readyz", "flower": "/healthcheck"}
_NOT_FOR_WORKERS = re.compile(
    r"SECRET|PASSWORD|_KEY$|^(REDIS_URL|METRICS_TOKEN)$"
    r"|^(PG|(AWS|CELERY|DATABASE|DJANGO|GUARD|LAMBDA|OIDC|RUNPOD|STRIPE|VAST)_)"
)


class HttpService(Process):
    """The web server or Flower, which is ready once its probe path answers 200."""

    def __init__(
        self, name: str, home: Home, env: Mapping[str, str], addresses: Addresses, port: int
    ) -> None:
        command = [*_SERVE, name, f"--port={port}", *(f"--listen={a}" for a in addresses.bound)]
        super().__init__(name, command, logs=home.logs, env=env, cwd=home.path)
        self._probe = f"http://{LOOPBACK}:{port}{_PROBES[name]}"

    def is_ready(self) -> bool:
        try:  # Plain HTTP on loopback: use no proxy, and load no certificates on every poll.
            return httpx.get(self._probe, trust_env=False, verify=False).status_code == 200
        except httpx.HTTPError:
            return False


def web(home: Home, env: Mapping[str, str], addresses: Addresses, port: int) -> Process:
    # Ctrl-C must not wait for a client that keeps its connection open.
    env = {"GUNICORN_CMD_ARGS": "--graceful-timeout=1", **env}
    return HttpService("web", home, env, addresses, port)


def flower(home: Home, env: Mapping[str, str], addresses: Addresses, port: int) -> Process:
    env = without_secrets(env) | {"FLOWER_PASSWORD": env["FLOWER_PASSWORD"]}
    return HttpService("flower", home, env, addresses, port)


class ConfigCheckingProcess(Process):
    """A process that exits with EX_CONFIG if a restart cannot help. Its last log line says why."""

    config_error_code = 78  # EX_CONFIG

    def failure(self) -> StackError:
        if self.exit_code == self.config_error_code:
            return StackError(self.last_log_line())
        return super().failure()


def control_plane(home: Home, env: Mapping[str, str]) -> list[Process]:
    commands = {
        "dispatcher": [*PYTHON, "inferenceflow", "dispatch"],
        "control": [*_SERVE, "control"],
        # Saved, so that a stack which only runs for minutes at a time still does hourly tasks.
        "beat": [*_SERVE, "beat", "--schedule=beat-schedule"],
    }
    return [
        Process(name, command, logs=home.logs, env=env, cwd=home.path)
        for name, command in commands.items()
    ]


def gpu_worker(
    home: Home, env: Mapping[str, str], worker: LocalWorker, *others: LocalWorker
) -> Process:
    """`others` are a pooled worker with each of its other models."""
    gpus = ",".join(worker.options.gpus)
    return ConfigCheckingProcess(
        worker.name,
        _pool_command(worker, *others) if worker.options.pool else _worker_command(worker),
        logs=home.logs,
        env=without_secrets(env) | ({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}),
        stop_seconds=DRAIN_SECONDS + 10,
    )


def gpu_workers(
    home: Home, env: Mapping[str, str], options: StackOptions, model: Model
) -> list[Process]:
    """Return one model's worker processes, for a stack that was started without workers."""
    (workers,) = assign_gpus(replace(options, model=model.source, models=())).values()
    return [gpu_worker(home, env, replace(worker, model=model)) for worker in workers]


def without_secrets(env: Mapping[str, str]) -> dict[str, str]:
    allowed = {name: value for name, value in env.items() if not _NOT_FOR_WORKERS.search(name)}
    url = env.get("WORKER_REDIS_URL") or env.get("REDIS_URL", "")
    return allowed | {"WORKER_REDIS_URL": url}


def _worker_command(worker: LocalWorker) -> list[str]:
    options = worker.options
    flags = {
        "--model": worker.model.name,
        "--name": worker.name,
        "--engine": options.engine,
        "--simulated-speed": options.simulated_speed,
        "--simulated-load-seconds": options.simulated_load_seconds,
        "--slots": options.slots,
        "--drain-seconds": DRAIN_SECONDS,
    }
    command = [*PYTHON, "workers", "--remote-control"]
    for flag, value in flags.items():
        command += [] if value is None else [flag, str(value)]
    command += options.worker_args
    return [*command, "--", *options.engine_args] if options.engine_args else command


def _pool_command(*workers: LocalWorker) -> list[str]:
    common = replace(workers[0].options, slots=None, engine_args=())
    command = [*_worker_command(replace(workers[0], options=common)), "--pool"]
    for worker in workers:
        options = worker.options
        own = [f"--slots={options.slots}"] if options.slots else []
        own += ["--", *options.engine_args] if options.engine_args else []
        command += [f"--model={worker.model.name}", f"--model-args={shlex.join(own)}"]
    return command
