import argparse
import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from billing.errors import DomainError
from experiments.benchmarks import (
    control,
    counter_offers,
    embeddings,
    engine,
    fleet,
    generated,
    load,
    plot,
    predictions,
    promises,
    shared_server,
    slots,
)
from experiments.benchmarks.workloads import WORKLOADS
from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.calibration import DEFAULT_SECONDS
from inferenceflow.output.formats import as_json
from inferenceflow.stack.options import IntRange, StackOptions
from workers.messages import MAX_SLOTS

_SWEEPS = {"roomy": (16, 32, 48), "small": (8, 12, 16, 32)}
_SECONDS = 60
_TINY_SECONDS = 10


class Command(OperatorCommand):
    help = "Measure speed on a scratch stack. Run it on a machine that does nothing else."

    def add_arguments(self, parser: CommandParser) -> None:
        benchmarks = parser.add_subparsers(dest="benchmark", required=True)
        for name, (about, add_own_arguments) in _BENCHMARKS.items():
            each = benchmarks.add_parser(name, help=about, description=about)
            tiny = ", or tiny for a generated model" * (
                name in ("engine", "control", "predictions")
            )
            source = f"a Hugging Face name or a folder{tiny}"
            each.add_argument("--model", metavar="NAME", help=source)
            each.add_argument("--json", action="store_true", help="print every figure, as JSON")
            add_own_arguments(each)

    def handle(self, *, benchmark: str, **options: Any) -> None:
        logging.disable(logging.INFO)  # This process also admits jobs and leases requests.
        figures, sentences = getattr(self, f"_{benchmark}")(options)
        self.stdout.write(as_json(figures) if options["json"] else "\n".join(sentences))

    def _say(self, line: str) -> None:
        self.stderr.write(line, str)

    def _engine(self, options: dict[str, Any]) -> tuple[object, list[str]]:
        names = list(dict.fromkeys(options["workload"] or ()))
        usual_seconds = _TINY_SECONDS if generated.is_generated(options["model"]) else _SECONDS
        config = engine.EngineConfig(
            workloads=names,
            rounds=options["rounds"],
            seconds=options["seconds"] or usual_seconds,
            seed=options["seed"],
            requests=_requests_by_workload(names, options["requests"]),
            with_llm=not options["without_llm"],
        )
        stack = StackOptions(
            model=options["model"],
            slots=options["slots"],
            engine_args=tuple(options["engine_args"]),
        )
        found = engine.measure(config, stack, self._say)
        if path := options["plot"]:
            try:
                plot.draw(found, path)
            except (OSError, ValueError) as error:  # Still print the figures.
                self._say(f"The plot could not be written to {path}: {error}")
        sentences = [line for name, each in found.items() for line in each.describe(name)]
        note = ["With a roomy cache the gain should vanish."] * ("shared_prefix_roomy" in found)
        return found, sentences + note

    def _control(self, options: dict[str, Any]) -> tuple[object, list[str]]:
        config = load.ControlConfig(
            rounds=options["rounds"],
            scale=options["percent"] / 100,
            requests=options["requests"],
            workers=options["workers"],
            worker_rate=options["worker_rate"],
            give_up_seconds=options["give_up_after"],
        )
        parts = options["part"] or control.PARTS
        found = control.measure(options["model"], parts, config, self._say)
        return found, control.describe(found)

    def _predictions(self, options: dict[str, Any]) -> tuple[object, list[str]]:
        found = predictions.measure(
            _stack(options),
            jobs=options["jobs"],
            seed=options["seed"],
            calibrate_for=options["calibrate_for"],
            workload=WORKLOADS.get(options["workload"]),
            requests=options["requests"],
            arrivals=predictions.Arrivals(
                gap=options["gap"], wave=options["wave"], largest_first=options["largest_first"]
            ),
            say=self._say,
        )
        return found, [
            f"Over {found.jobs} jobs, {found.queued_behind_others} behind others, the first "
            f"prediction's median error was {found.median_error:.1%}. {found.within_bound:.0%} "
            f"finished within their bound, whose median was {found.median_bound_over_real:.2f} "
            f"times the real duration ({found.engine} engine on {found.hardware})."
        ]

    def _promises(self, options: dict[str, Any]) -> tuple[object, list[str]]:
        if scenario := counter_offers.SCENARIOS.get(options["scenario"]):
            outcome = scenario(options["model"], self._say)
            return outcome, [str(outcome)]
        found = promises.measure(options["model"], self._say)
        return found, [
            f"On the simulated engine, {found.accepted_jobs} of {found.offered_jobs} strict jobs "
            f"were accepted, for {found.capacity_promised:.0%} of the capacity, and "
            f"{found.late_jobs} were late. The refusals made {found.postings_of_refused_jobs} "
            f"postings. A newcomer's ten lines took {found.newcomer_seconds:.1f} s."
        ]

    def _server(self, options: dict[str, Any]) -> tuple[object, list[str]]:
        stack = replace(_stack(options), engine_args=tuple(options["engine_args"]))
        found = shared_server.measure(
            stack, slots=options["slots"], seconds=options["seconds"], say=self._say
        )
        return found, found.describe()

    def _slots(self, options: dict[str, Any]) -> tuple[object, list[str]]:
        caches = [options["cache"]] if options["cache"] else list(_SWEEPS)
        config = slots.SlotsConfig(
            requests=options["requests"],
            pairs=options["pairs"],
            seed=options["seed"],
            sweeps={cache: options["sweep"] or _SWEEPS[cache] for cache in caches},
            small_cache_tokens=options["small_cache_tokens"],
        )
        comparisons = slots.measure(config, _stack(options), self._say)
        return {"design": config, "caches": comparisons}, [
            f"With a {each.cache} cache, adaptive slots reached {each.median_ratio:.1%} of the "
            f"best fixed number, {each.best_fixed_slots} (median of {len(each.pairs)} pairs, "
            f"{each.lowest_ratio:.1%} to {each.highest_ratio:.1%}; {each.engine} engine on "
            f"{each.hardware})."
            for each in comparisons
        ]


def _stack(options: dict[str, Any]) -> StackOptions:
    return StackOptions(
        model=options["model"],
        engine="simulated" if options["simulated_speed"] else "vllm",
        simulated_speed=options["simulated_speed"],
    )


def _requests_by_workload(names: list[str], sizes: list[int] | None) -> Callable[[str], int | None]:
    if not sizes or len(sizes) == 1:
        return lambda _: sizes[0] if sizes else None
    if len(sizes) != len(names):
        raise DomainError("Give --requests one number, or one for each --workload.")
    return dict(zip(names, sizes, strict=True)).get


def _number(
    parser: argparse._ActionsContainer, flag: str, least: int, most: int, about: str, **more: Any
) -> None:
    shown = " (default: %(default)s)" if "default" in more else ""
    parser.add_argument(flag, type=IntRange(least, most), metavar="N", help=about + shown, **more)


def _add_seed(parser: CommandParser) -> None:
    _number(parser, "--seed", 0, 2**32, "of the requests' lengths and words", default=0)


def _add_engine_arguments(parser: CommandParser) -> None:
    about = "(default: those that suit the model)"
    parser.add_argument("--workload", choices=list(WORKLOADS), action="append", help=about)
    _number(parser, "--rounds", 1, 100, "of each workload", default=3)
    size = parser.add_mutually_exclusive_group()
    about = f"that a run should last at least (default: {_SECONDS}, or {_TINY_SECONDS} on tiny)"
    _number(size, "--seconds", 1, 3000, about)
    about = "lines in a run: one number, or one for each --workload"
    _number(size, "--requests", 1, 10**6, about, nargs="+")
    parser.add_argument("--without-llm", action="store_true", help="leave out vLLM's LLM class")
    _number(parser, "--slots", 1, MAX_SLOTS, "the most that our worker may have")
    parser.add_argument(
        "--engine-args", type=shlex.split, default=[], metavar="TEXT", help="for all engines"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the runs, as a PNG or SVG")
    _add_seed(parser)


def _add_control_arguments(parser: CommandParser) -> None:
    parts = list(control.PARTS)
    parser.add_argument("--part", choices=parts, action="append", help="(default: all)")
    _number(parser, "--rounds", 1, 100, f"of {', '.join(parts[:6])}", default=3)
    _number(parser, "--requests", 1, 10**6, "in each timed job (default: each part's own)")
    _number(parser, "--workers", 2, 1000, "in the fleet", default=fleet.WORKERS)
    about = "requests a second that a worker of fleet or slow_worker can finish"
    _number(parser, "--worker-rate", 1, 10**5, about, default=fleet.WORKER_RATE)
    about = "seconds, on the large lines"
    _number(parser, "--give-up-after", 1, 3000, about, default=embeddings.GIVE_UP_SECONDS)
    _number(parser, "--percent", 1, 100, "of the work, to rehearse", default=100)


def _add_shared_arguments(parser: CommandParser) -> None:
    _add_seed(parser)
    _number(parser, "--simulated-speed", 1, 10**6, "rehearse on the simulated engine, this fast")


def _add_slots_arguments(parser: CommandParser) -> None:
    parser.add_argument("--cache", choices=list(_SWEEPS), help="only this one (default: both)")
    _number(parser, "--requests", 1, 50_000, "in each run", default=48)
    _number(parser, "--pairs", 1, 100, "of an adaptive and a fixed run", default=3)
    _number(parser, "--sweep", 1, MAX_SLOTS, "the fixed numbers to try", nargs="+")
    least = 2 * slots.CONTEXT_TOKENS
    _number(parser, "--small-cache-tokens", least, 10**8, "the small cache's size", default=768)
    _add_shared_arguments(parser)


def _add_server_arguments(parser: CommandParser) -> None:
    _number(parser, "--slots", 1, MAX_SLOTS, "the batch's most requests at once", default=16)
    _number(parser, "--seconds", 4, 3000, "of the live client beside the batch", default=_SECONDS)
    parser.add_argument(
        "--engine-args", type=shlex.split, default=[], metavar="TEXT", help="for the server"
    )
    _number(parser, "--simulated-speed", 1, 10**6, "rehearse on a simulated server, this fast")


def _add_predictions_arguments(parser: CommandParser) -> None:
    _number(parser, "--jobs", 1, 1000, "to predict", default=24)
    _number(parser, "--wave", 1, 1000, "jobs sent together (default: one to three)")
    _number(parser, "--gap", 0, 3600, "seconds between the jobs of a wave", default=0)
    parser.add_argument(
        "--largest-first", action="store_true", help="send each wave's jobs by falling size"
    )
    about = "make every job of this workload (default: four kinds of small job)"
    chats = [name for name, workload in WORKLOADS.items() if not workload.embeds]
    parser.add_argument("--workload", choices=chats, help=about)
    _number(parser, "--requests", 1, 10**6, "in each job of a workload", default=5000)
    _number(parser, "--calibrate-for", 4, 3600, "seconds", default=DEFAULT_SECONDS)
    _add_shared_arguments(parser)


def _add_promises_arguments(parser: CommandParser) -> None:
    scenarios = ["overload", *counter_offers.SCENARIOS]
    about = "long-prompts uses real vLLM, and the others the simulated engine (default: overload)"
    parser.add_argument("--scenario", choices=scenarios, default="overload", help=about)


_BENCHMARKS: dict[str, tuple[str, Callable[[CommandParser], None]]] = {
    "engine": ("The whole stack against vLLM's run-batch and LLM class.", _add_engine_arguments),
    "control": (
        "The control plane's speed, CPU time and memory, on simulated engines.",
        _add_control_arguments,
    ),
    "slots": (
        "Adaptive slots against the best fixed number. The defaults suit a CPU.",
        _add_slots_arguments,
    ),
    "server": (
        "A live client's latency on a vLLM server that a batch shares.",
        _add_server_arguments,
    ),
    "predictions": (
        "First predictions against real finishes, just after calibration.",
        _add_predictions_arguments,
    ),
    "promises": (
        "Promises under overload, with a slow or dead worker, or beside long prompts.",
        _add_promises_arguments,
    ),
}
