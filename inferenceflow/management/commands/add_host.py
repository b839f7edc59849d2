import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.core.management.base import CommandError, CommandParser
from django.utils import timezone

from inferenceflow.management.base import OperatorCommand
from inferenceflow.stack.arguments import gpu_list, split_engine_args, words
from inferenceflow.stack.gpu_assignment import NAME_PREFIX
from inferenceflow.stack.gpus import with_parallelism
from inferenceflow.stack.options import IntRange
from providers.clients.base import is_loopback
from scheduling.catalog.served_models import get_model, offered_models
from scheduling.catalog.sources import is_folder
from scheduling.fleet.draining import drain_warnings
from scheduling.fleet.hosts import issue_host, workers_of_host
from scheduling.fleet.pools import live_pooled_workers
from scheduling.fleet.workers import live_workers
from scheduling.models import Host, PooledWorker, ServedModel, Worker
from workers.messages import MAX_REPLICAS, replica_names


class Command(OperatorCommand):
    help = (
        "Print the one command that joins a GPU host. It gets a Redis user that is confined to "
        "its own work. Whatever follows -- goes to vLLM."
    )

    def run_from_argv(self, argv: list[str]) -> None:
        own, for_vllm = split_engine_args(argv)
        super().run_from_argv([*own, f"--engine-args={shlex.join(for_vllm)}"])

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("name", nargs="?", help="of its worker (default: gpu-1, gpu-2 and so on)")
        models = "the served model that it may run (default: the only one); repeat it for a pool"
        add("--model", action="append", help=models)
        pool = "load whichever model is due: each --model, or every one that is served now"
        add("--pool", action="store_true", help=pool)
        add("--gpus", type=gpu_list, default=(), metavar="0,1", help="which of the host's to use")
        add("--engine-args", type=words, action="extend", metavar="'ARGS'", help="for vLLM")
        add("--engine", choices=["vllm", "simulated"], default="vllm", help="default: vllm")
        add("--max-slots", type=int, metavar="N", help="default: the setting HOST_MAX_SLOTS")
        replicas = "let the command run this many times at once"
        add("--replicas", type=IntRange(1, MAX_REPLICAS), metavar="N", help=replicas)

    def handle(self, *, name: str | None, model: list[str] | str | None, **options: Any) -> None:
        served = _chosen_models(model, is_pooled=options["pool"])
        pool = served if options["pool"] or len(served) > 1 else []
        name, replicas = name or _unused_name(), options["replicas"]
        _refuse_taken(name, replicas)
        warnings = [*_replacement_warnings(name), *_setup_warnings(served)]
        url = issue_host(
            name, served[0], max_slots=options["max_slots"], replicas=replicas, pool=pool
        )
        self.warn(*warnings)
        self.stderr.write(
            "On the host, install InferenceFlow with its `gpu` extra, and run this. It holds a "
            f"password, which is shown only now.\n`inferenceflow revoke_host {name}` ends its "
            "access.\n\n",
            str,  # The style function: plain text, not an error's red.
        )
        self.stdout.write(_command(url, name, served, options | {"pool": bool(pool)}))


def _chosen_models(given: list[str] | str | None, *, is_pooled: bool) -> list[ServedModel]:
    """`call_command` may give one name as text."""
    if given:
        names = [given] if isinstance(given, str) else given
        return list(dict.fromkeys(get_model(name).loaded_model for name in names))
    models = list(offered_models().filter(base=None))
    if not (len(models) == 1 or (models and is_pooled)):
        served = ", ".join(model.name for model in models) or "none yet; see register_model"
        raise CommandError(f"Choose the host's model with --model (served: {served}).")
    return models


def _unused_name() -> str:
    used = {*Host.objects.values_list("name", flat=True)}
    used |= {*Worker.objects.values_list("name", flat=True)}
    used |= {*PooledWorker.objects.values_list("name", flat=True)}
    return next(name for n in itertools.count(1) if (name := f"gpu-{n}") not in used)


def _refuse_taken(name: str, replicas: int | None) -> None:
    """Refuse the name of one of our own workers, since the host would be given its queue."""
    names = replica_names(name, replicas)
    its_own = [each for host in Host.objects.filter(name=name) for each in host.worker_names]
    pooled = live_pooled_workers(timezone.now()).filter(name__in=names).exclude(name__in=its_own)
    named = live_workers().filter(name__in=names).exclude(pk__in=workers_of_host(name))
    other = named.first() or pooled.first()
    if other or re.fullmatch(rf"{NAME_PREFIX}\d+", name):
        raise CommandError(f"{other or name} is the name of one of this service's own workers.")


def _replacement_warnings(name: str) -> Iterator[str]:
    if Host.objects.filter(name=name).exists():
        yield f"The command that {name} was given before no longer works."
        yield from drain_warnings(workers_of_host(name))


def _setup_warnings(models: Sequence[ServedModel]) -> Iterator[str]:
    server = urlsplit(settings.WORKER_REDIS_URL).hostname
    if not settings.HOST_REDIS_URL and is_loopback(server or "localhost"):
        yield (
            "Only this machine can reach the Redis in this command. For another, start the stack "
            "with `up --listen ADDRESS` or set HOST_REDIS_URL, and add the host again."
        )
    for model in models:
        if is_folder(repository := model.current_revision.repository):
            yield f"{model} is a folder: copy it to {repository} on the host."


def _command(url: str, name: str, models: Sequence[ServedModel], options: dict[str, Any]) -> str:
    gpus: Sequence[str] = options["gpus"]
    # In the environment, since anyone on the host can read a process's arguments.
    env = {"WORKER_REDIS_URL": url, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    command = ["inferenceflow", "worker", "--name", name, *["--pool"] * options["pool"]]
    command += [word for model in models for word in ("--model", model.name)]
    command += ["--replicas", str(options["replicas"])] if options["replicas"] else []
    for_vllm = options["engine_args"] or ()
    if options["engine"] == "vllm":
        for_vllm = with_parallelism(for_vllm, gpus)
    else:
        command += ["--engine", options["engine"]]
    command += ["--", *for_vllm] if for_vllm else []
    variables = [f"{key}={shlex.quote(value)}" for key, value in env.items() if value]
    return " ".join([*variables, shlex.join(command)])
