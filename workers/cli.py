"""The `inferenceflow worker` command."""

import argparse
import asyncio
import dataclasses
import gc
import logging
import math
import os
import re
import socket
import sys
from functools import partial
from typing import NamedTuple, NoReturn

import redis.connection

from workers import hardware, logs, messages, nvidia
from workers.engines import Engine, SetupError, TemporaryError
from workers.engines.server import options as server
from workers.engines.simulated import FULL_SPEED_REQUESTS, SimulatedEngine
from workers.engines.vllm.engine import VllmEngine
from workers.engines.vllm.setup import check_build, fingerprint
from workers.pool.arguments import PoolArguments, split_pool_arguments
from workers.pool.child import Parent
from workers.pool.worker import PooledWorker
from workers.replicas import Claim
from workers.vllm_flags import VllmFlags
from workers.worker import Settings, Worker

GPU_SLOTS = 256
CPU_SLOTS = 16
INSTANT_SLOTS = 256
# Without --slots, adaptive slots may grow to vLLM's own default concurrency.
MAX_GPU_SLOTS = 1024
MAX_CPU_SLOTS = 128

_FIRST_ENVIRONMENT = dict(os.environ)  # Before an engine adds to it.


class _EngineChoice(NamedTuple):
    engine: Engine
    hardware: str
    slots: int
    most_slots: int | None = None
    gpu_count: int = 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"Bad arguments: {message} (see `{self.prog} --help`).")


def _positive(text: str) -> float:
    number = _seconds(text)
    if not number:
        raise argparse.ArgumentTypeError("must be above 0")
    return number


def _seconds(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _count(most: int, text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most}")
    return int(text)


def _revision(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,200}", text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be a revision")
    return text


def _default_name() -> str:
    host = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname().partition(".")[0]).strip("-")
    return f"{host[:50] or 'worker'}-{os.getpid()}"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="inferenceflow worker",
        usage="%(prog)s --model NAME [options] [-- VLLM_ARGUMENTS]",
        description="Runs one GPU worker. Arguments after `--` go to vLLM.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="the served model's public name")
    add("--pool", action="store_true", help="load whichever --model is due; implied by several")
    add("--model-args", metavar="'ARGS'", help="in a pool, more options for the --model before it")
    add(
        "--redis-url",
        default=os.environ.get("WORKER_REDIS_URL") or os.environ.get("REDIS_URL"),
        metavar="URL",
        help="default: $WORKER_REDIS_URL, then $REDIS_URL",
    )
    add("--name", help="default: the host name and the process id")
    add(
        "--replicas",
        type=partial(_count, messages.MAX_REPLICAS),
        metavar="N",
        help="take the first free name of NAME.1 to NAME.N, so that this command can run N times",
    )
    add(
        "--exit-when-idle",
        type=_positive,
        metavar="SECONDS",
        help="exit with 0 after this long without a request",
    )
    add("--revision", type=_revision, help="serve this revision, not the model's current one")
    add(
        "--slots",
        type=partial(_count, messages.MAX_SLOTS),
        metavar="N",
        help=f"concurrent requests, and the cap on adaptive slots (default: {GPU_SLOTS} on a GPU "
        f"and {CPU_SLOTS} on a CPU, which adaptive slots may exceed; {server.SLOTS} on a server)",
    )
    add(
        "--drain-seconds",
        type=_seconds,
        default=300,
        metavar="N",
        help="how long to keep running after SIGTERM (default: %(default)s)",
    )
    add(
        "--hang-seconds",
        type=_positive,
        default=300,
        metavar="N",
        help="exit when a busy engine does nothing for this long (default: %(default)s)",
    )
    add("--remote-control", action="store_true", help="answer Flower and `celery inspect`")
    add("--engine", choices=["vllm", "server", "simulated"], default="vllm", help="default: vllm")
    server.add_arguments(parser)
    add = parser.add_argument_group("simulated engine").add_argument
    add(
        "--simulated-speed",
        type=_positive,
        metavar="N",
        help=f"output tokens a second with {FULL_SPEED_REQUESTS} in flight (default: instant)",
    )
    add(
        "--simulated-load-seconds",
        type=_seconds,
        default=0,
        metavar="N",
        help="how long a model takes to load (default: %(default)s)",
    )
    add("--simulated-fail-to-load", metavar="NAME", help="fail to load this served model")
    add("--simulated-die-on", metavar="TEXT", help="die on a prompt that contains this")
    add("--simulated-hang-on", metavar="TEXT", help="hang on a prompt that contains this")
    return parser


def _parse(arguments: list[str]) -> argparse.Namespace:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, unknown = _parser().parse_known_args(arguments[:split])
    options.vllm_arguments = arguments[split + 1 :]
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise SetupError(f"The worker has no option {flag}: vLLM's own arguments go after `--`.")
    for engine in ("server", "simulated"):
        own = [value for name, value in vars(options).items() if name.startswith(f"{engine}_")]
        if options.engine != engine and any(own):
            raise SetupError(f"The --{engine} options need `--engine {engine}`.")
        if options.engine == engine and options.vllm_arguments:
            raise SetupError(f"The {engine} engine takes no vLLM arguments: drop those after `--`.")
    if options.name is None:
        if options.replicas:
            raise SetupError("--replicas needs --name, which all the replicas share.")
        options.name = _default_name()
    _check_redis_url(options.redis_url)
    return options


def _check_redis_url(url: str | None) -> None:
    if not url:
        raise SetupError("No Redis URL is set: pass --redis-url, or set WORKER_REDIS_URL.")
    try:
        redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError as error:
        raise SetupError(
            "The Redis URL is not valid: write redis://HOST:PORT, rediss://HOST:PORT or unix://PATH."
        ) from error


def _choose_engine(options: argparse.Namespace) -> _EngineChoice:
    if options.engine == "server":
        from workers.engines.server.engine import ServerEngine  # Others need not import aiohttp.

        given = server.ServerOptions.of(options)
        return _EngineChoice(ServerEngine(given), given.hardware, given.slots)
    if options.engine == "simulated":
        speed = options.simulated_speed
        engine = SimulatedEngine(
            speed=speed,
            load_seconds=options.simulated_load_seconds,
            fails_to_load=options.simulated_fail_to_load,
            die_on=options.simulated_die_on,
            hang_on=options.simulated_hang_on,
        )
        if speed:
            return _EngineChoice(engine, f"simulated, {speed:g} tokens/s", FULL_SPEED_REQUESTS)
        return _EngineChoice(engine, "simulated, instant", INSTANT_SLOTS)
    visible = [gpu.name for gpu in hardware.visible_gpus()]
    gpus = visible[: VllmFlags.of(options.vllm_arguments).gpu_count(len(visible)) or 1]
    if gpus and (problem := nvidia.driver_problem()):
        raise SetupError(problem)
    check_build(has_gpu=bool(gpus))
    vllm = VllmEngine(options.vllm_arguments, has_gpu=bool(gpus))
    label = hardware.describe(gpus, fingerprint(options.vllm_arguments, has_gpu=bool(gpus)))
    slots, most_slots = (GPU_SLOTS, MAX_GPU_SLOTS) if gpus else (CPU_SLOTS, MAX_CPU_SLOTS)
    return _EngineChoice(vllm, label, slots, most_slots, gpu_count=len(gpus))


def configure(arguments: list[str]) -> tuple[Settings, Engine]:
    options = _parse(arguments)
    try:
        address = messages.Address(options.name, options.model)
        messages.Address(messages.replica_names(options.name, options.replicas)[-1], options.model)
    except ValueError as error:
        raise SetupError(str(error)) from error
    choice = _choose_engine(options)
    settings = Settings(
        redis_url=options.redis_url,
        address=address,
        engine=options.engine,
        hardware=choice.hardware,
        slots=options.slots or choice.slots,
        most_slots=None if options.slots else choice.most_slots,
        gpu_count=choice.gpu_count,
        revision=options.revision,
        drain_seconds=options.drain_seconds,
        hang_seconds=options.hang_seconds,
        remote_control=options.remote_control,
        replicas=options.replicas,
        idle_seconds=options.exit_when_idle,
    )
    return settings, choice.engine


def _as_replica(settings: Settings) -> tuple[Settings, Claim | None]:
    """The settings with a free replica's name, and the claim on it, if replicas were asked for."""
    if not settings.replicas:
        return settings, None
    claim = Claim(settings.redis_url, settings.address.worker, settings.replicas)
    address = dataclasses.replace(settings.address, worker=claim.take(on_loss=partial(_exit, 1)))
    return dataclasses.replace(settings, address=address), claim


async def _run(settings: Settings, engine: Engine, claim: Claim | None) -> NoReturn:
    parent = Parent.of_this_process()
    status = await Worker(settings, engine, on_ready=parent.say_ready if parent else None).run()
    if claim:
        claim.release()
    if parent:
        parent.say(status.reason)
    elif status.reloads:  # In a pool, the parent does this.
        os.execve(sys.executable, sys.orig_argv, _FIRST_ENVIRONMENT)
    _exit(status.exit_code, status.reason)


def _run_pooled(pool: PoolArguments) -> NoReturn:
    """Checks every model's arguments at once, so that none fails only when its turn comes."""
    settings = {m: configure([*pool.identity, *each])[0] for m, each in pool.by_model.items()}
    own, claim = _as_replica(next(iter(settings.values())))
    logs.configure(dataclasses.replace(own.address, model="pool"))
    status = PooledWorker(own.address.worker, settings, pool.by_model).run()
    if claim:
        claim.release()
    _exit(status.exit_code, status.reason)


def _exit(code: int, reason: str) -> NoReturn:
    """Exits at once, with the reason as the last line of output for a supervisor to show."""
    logging.disable()
    sys.stdout.flush()
    print(" ".join(reason.split()), file=sys.stderr, flush=True)
    # A normal exit would wait for a thread that is still loading the model.
    os._exit(code)


def main() -> NoReturn:
    gc.set_threshold(20_000)  # Fewer collections, while vLLM is imported and afterwards.
    try:
        if pool := split_pool_arguments(sys.argv[1:]):
            _run_pooled(pool)
        settings, engine = configure(sys.argv[1:])
        settings, claim = _as_replica(settings)
        logs.configure(settings.address)
    except SetupError as error:
        _exit(os.EX_CONFIG, str(error))
    except TemporaryError as error:
        _exit(1, str(error))
    # At the default of 5 ms, a busy asyncio loop starves Celery's thread of the GIL.
    sys.setswitchinterval(0.0005)
    asyncio.run(_run(settings, engine, claim))
