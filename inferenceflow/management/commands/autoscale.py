import argparse
import math
import shlex
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.core.management.base import CommandError, CommandParser
from django.utils import timezone

from inferenceflow.management.base import OperatorCommand, stop_on_signals
from inferenceflow.operations.autoscaling.autoscaler import KEDA, Autoscaler, Decision
from inferenceflow.operations.autoscaling.launcher import Launcher
from inferenceflow.operations.autoscaling.local import LocalLauncher
from inferenceflow.operations.autoscaling.runpod import RunPodLauncher
from inferenceflow.operations.autoscaling.slurm import SlurmLauncher
from inferenceflow.operations.renting.service import DEFAULT_DISK_GB
from inferenceflow.stack.arguments import gpu_list, split_engine_args, words
from inferenceflow.stack.gpus import check_present, divide_gpus, visible_gpus, with_parallelism
from inferenceflow.stack.options import IntRange
from inferenceflow.stack.services import PYTHON
from scheduling.catalog.served_models import get_model
from scheduling.models.scaling import format_moment
from scheduling.policy.durations import format_roughly
from scheduling.policy.scaling import IDLE_SECONDS, MAX_WORKERS

_LAUNCHERS_OF_OPTIONS = {
    "gpus": ["local"],
    "sbatch_args": ["slurm"],
    "worker_command": ["local", "slurm"],
    **{name: ["runpod"] for name in ("image", "offer", "registry", "disk_gb", "share_hf_token")},
}


class Command(OperatorCommand):
    help = (
        "Start workers as late as the deadlines allow, and stop them. It needs AUTOSCALE_ENABLED. "
        "Whatever follows -- goes to vLLM."
    )

    def run_from_argv(self, argv: list[str]) -> None:
        own, for_vllm = split_engine_args(argv, "--worker-args", "--sbatch-args")
        super().run_from_argv([*own, f"--engine-args={shlex.join(for_vllm)}"])

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        many: dict[str, Any] = {"type": words, "action": "extend", "metavar": "'ARGS'"}
        launchers = ["local", "slurm", "runpod", KEDA]
        add("--launcher", choices=launchers, default="local", help="default: local")
        add("--model", action="append", default=[], help="may be repeated (default: all)")
        about = "of all models together (default: 1, or locally one for each GPU)"
        add("--max-workers", type=IntRange(1, MAX_WORKERS), metavar="N", help=about)
        about = "from a launch to a ready worker (default: the slowest of the last five)"
        add("--start-seconds", type=IntRange(1, 7 * 86400), metavar="N", help=about)
        about = f"without a request, until a worker exits (default: {IDLE_SECONDS})"
        idle = IntRange(1, 86400)
        add("--idle-seconds", type=idle, default=IDLE_SECONDS, metavar="N", help=about)
        about = "seconds between decisions (default: 5)"
        add("--interval", type=IntRange(1, 60), default=5, metavar="N", help=about)
        add("--engine", choices=["vllm", "simulated"], default="vllm", help="default: vllm")
        add("--engine-args", **many, help="for vLLM")
        add("--worker-args", **many, help="more options of `inferenceflow worker`")
        about = "what runs a worker (default: `inferenceflow worker`, of this installation)"
        add("--worker-command", type=words, metavar="'COMMAND'", help=about)
        add("--dry-run", action="store_true", help="say what it would do now, and why")
        add("--once", action="store_true", help="decide and act once, then exit")
        add = parser.add_argument_group("the launchers' own options").add_argument
        add("--gpus", type=gpu_list, metavar="0,1", help="local: which to use (default: all)")
        add("--sbatch-args", **many, help="slurm: such as '--partition=gpu --gpus=1 --time=8:0:0'")
        add("--image", help="runpod: has `inferenceflow` installed with its gpu extra")
        add("--offer", metavar="ID", help="runpod: default: the cheapest that fits the model")
        add("--registry", metavar="ID", help="runpod: its credential for a private image")
        about = f"runpod: default: {DEFAULT_DISK_GB}"
        add("--disk-gb", type=IntRange(1, 10_000), metavar="N", help=about)
        add("--share-hf-token", action="store_true", help="runpod: give HF_TOKEN to the host")

    def handle(self, **options: Any) -> None:
        _check(options)
        autoscaler = _autoscaler(options)
        if options["dry_run"]:
            now = timezone.now()
            lines = [_explain(decision, now) for decision in autoscaler.decide(now)]
            self.stdout.write("\n".join(lines) or "No model is served yet: run `register_model`.")
        elif options["once"]:
            if not autoscaler.step():
                raise CommandError("Another `autoscale` is just deciding: try again.")
        else:
            autoscaler.run(stop_on_signals(), options["interval"])


def _check(options: dict[str, Any]) -> None:
    launcher = options["launcher"]
    for name, launchers in _LAUNCHERS_OF_OPTIONS.items():
        if options[name] and launcher not in launchers:
            flag = name.replace("_", "-")
            raise CommandError(f"--{flag} needs --launcher {' or '.join(launchers)}.")
    if launcher != KEDA:  # A chart starts this before its models are registered.
        for name in options["model"]:
            if base := get_model(name).base:
                raise CommandError(f"{name} is an adapter: give its base, --model {base}.")
    if options["dry_run"]:
        return
    if not settings.AUTOSCALE_ENABLED:
        raise CommandError(
            "Autoscaling is switched off: set AUTOSCALE_ENABLED=true, or see what it would do "
            "with --dry-run."
        )
    if launcher == "runpod" and not settings.PROVISIONING_ENABLED:
        raise CommandError("Renting is switched off: set PROVISIONING_ENABLED=true.")
    if launcher == "runpod" and not options["image"]:
        raise CommandError("--launcher runpod needs --image, which holds the worker.")


def _autoscaler(options: dict[str, Any]) -> Autoscaler:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--engine", default=options["engine"])  # It may be among the worker's.
    own, among_them = split_engine_args(options["worker_args"] or [])
    chosen, arguments = parser.parse_known_args(own)
    for_vllm = (*(options["engine_args"] or ()), *among_them)

    gpus = options["gpus"] or ()
    if options["launcher"] == "local" and chosen.engine == "vllm":
        check_present(gpus, visible := visible_gpus())
        gpus = gpus or visible
    most = options["max_workers"] or len(gpus) or 1
    places = divide_gpus(gpus, most)
    if chosen.engine == "vllm":
        for_vllm = with_parallelism(for_vllm, places[0])
    return Autoscaler(
        launcher=_launcher(options, places),
        model_names=options["model"],
        most_workers=most,
        start_seconds=options["start_seconds"],
        idle_seconds=options["idle_seconds"],
        engine=chosen.engine,
        worker_arguments=[*arguments, "--", *for_vllm] if for_vllm else arguments,
    )


def _launcher(options: dict[str, Any], places: Sequence[Sequence[str]]) -> Launcher | None:
    program = options["worker_command"] or [*PYTHON, "workers"]
    match options["launcher"]:
        case "local":
            return LocalLauncher(program, places)
        case "slurm":
            return SlurmLauncher(program, options["sbatch_args"] or ())
        case "runpod":
            return RunPodLauncher(
                image=options["image"] or "",
                offer_id=options["offer"] or "",
                disk_gb=options["disk_gb"] or DEFAULT_DISK_GB,
                registry=options["registry"] or "",
                share_hf_token=options["share_hf_token"],
            )
    return None


def _explain(decision: Decision, now: datetime) -> str:
    plan, load, revision = decision.plan, decision.load, decision.revision
    if decision.blocker:
        action = f"cannot start a worker. {decision.blocker}"
    elif plan.start or plan.stop:
        action = (
            f"would {'start' if plan.start else 'stop'} {_workers(plan.start or plan.stop)} now."
        )
    elif plan.next_start_in < math.inf:
        at = format_moment(now + timedelta(seconds=plan.next_start_in))
        action = f"would start a worker at {at}, in {format_roughly(plan.next_start_in)}."
    else:
        action = "would change nothing."
    facts = [f"{_workers(len(load.fleet))} ready or starting"]
    if load.backlog:
        work = format_roughly(sum(job.worker_seconds for job in load.backlog))
        facts += [f"up to {work} of work for one"]
        facts += [
            f"the first deadline in {format_roughly(min(job.due_in for job in load.backlog))}"
        ]
    facts += [f"{format_roughly(load.startup_seconds)} for a start"]
    name = f"{revision.served_model}{'' if revision.is_current else ' (an earlier revision)'}"
    return f"{name}: {action} {plan.reason}\n  {', '.join(facts)}"


def _workers(count: int) -> str:
    return "1 worker" if count == 1 else f"{count} workers"
