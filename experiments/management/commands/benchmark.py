from typing import Any

import msgspec
from django.core.management.base import CommandParser

from experiments.benchmarks import slots
from inferenceflow.management.base import OperatorCommand
from inferenceflow.stack.options import Between, StackOptions
from workers.messages import MAX_SLOTS

_SWEEPS = {"roomy": (16, 32, 48), "small": (8, 12, 16, 32)}


class Command(OperatorCommand):
    help = "Measure speed on a scratch stack. Run it on a machine that does nothing else."
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        benchmarks = parser.add_subparsers(dest="benchmark", required=True)
        about = "Adaptive slots against the best fixed number. The defaults suit a CPU."
        _add_slots_arguments(benchmarks.add_parser("slots", help=about, description=about))

    def handle(self, *, benchmark: str, **options: Any) -> None:
        {"slots": self._slots}[benchmark](options)

    def _slots(self, options: dict[str, Any]) -> None:
        caches = [options["cache"]] if options["cache"] else list(_SWEEPS)
        design = slots.Design(
            requests=options["requests"],
            pairs=options["pairs"],
            seed=options["seed"],
            sweeps={cache: options["sweep"] or _SWEEPS[cache] for cache in caches},
            small_cache_tokens=options["small_cache_tokens"],
        )
        stack = StackOptions(
            model=options["model"],
            engine="simulated" if options["simulated_speed"] else "vllm",
            simulated_speed=options["simulated_speed"],
        )
        comparisons = slots.measure(design, stack, lambda line: self.stderr.write(line, str))
        if options["json"]:
            report = msgspec.json.encode({"design": design, "caches": comparisons})
            self.stdout.write(msgspec.json.format(report).decode())
            return
        for each in comparisons:
            self.stdout.write(
                f"With a {each.cache} cache, adaptive slots reached {each.median_ratio:.1%} of the "
                f"best fixed number, {each.best_fixed_slots} (median of {len(each.pairs)} pairs, "
                f"{each.lowest_ratio:.1%} to {each.highest_ratio:.1%}; {each.engine} engine on "
                f"{each.hardware})."
            )


def _add_slots_arguments(parser: CommandParser) -> None:
    def number(flag: str, least: int, most: int, about: str, **more: Any) -> None:
        shown = " (default: %(default)s)" if "default" in more else ""
        parser.add_argument(
            flag, type=Between(least, most), metavar="N", help=about + shown, **more
        )

    parser.add_argument("--model", metavar="NAME", help="a Hugging Face name or a folder")
    parser.add_argument("--cache", choices=list(_SWEEPS), help="only this one (default: both)")
    number("--requests", 1, 50_000, "in each run", default=48)
    number("--pairs", 1, 100, "of an adaptive and a fixed run", default=3)
    number("--sweep", 1, MAX_SLOTS, "the fixed numbers to try", nargs="+")
    number("--small-cache-tokens", 2 * slots.CONTEXT_TOKENS, 10**8, "its size", default=768)
    number("--seed", 0, 2**32, "of the requests' lengths and words", default=0)
    number("--simulated-speed", 1, 10**6, "rehearse on the simulated engine, at this speed")
    parser.add_argument("--json", action="store_true", help="print every run, as JSON")
