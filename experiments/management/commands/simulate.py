import json
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from billing.errors import DomainError
from experiments.simulation import comparison, plot, pools, scaling
from experiments.simulation.families import FAMILIES
from experiments.simulation.traces import TracedRequest, read_trace
from inferenceflow.management.base import OperatorCommand
from inferenceflow.output.formats import table
from inferenceflow.stack.options import IntRange

_GROUPS = {
    "tuned_on": [name for name, family in FAMILIES.items() if not family.held_out],
    "held_out": [name for name, family in FAMILIES.items() if family.held_out],
}
_FAMILY_COLUMNS = {
    "Promises": "strict_accepted",
    "Late": "strict_late",
    "Kept": "strict_met",
    "Accepted": "accepted_vs_clairvoyant",
    "Protection": "protection_cost",
    "On time": "on_time",
    "Error": "median_prediction_error",
    "In bound": "finish_by_held",
}
_LOADS = (0.01, 10)
_SCENARIOS = ["deadlines", "worker-loss", "fairness", "autoscale", "pool"]


class Command(OperatorCommand):
    help = "Simulate the scheduling policies on generated workloads, or on a request trace."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        about = "in Azure's or Mooncake's format (default: the generated families)"
        add("trace", type=Path, nargs="?", help=about)
        names = [*FAMILIES, *_GROUPS]
        about = f"one of {', '.join(names)}; may be repeated (default: all)"
        add("--family", choices=names, action="append", metavar="NAME", help=about)
        about = "offered work over capacity; may be repeated (default: 1)"
        add("--load", type=float, action="append", help=about)
        add("--seed", type=int, default=0, help="the first seed (default: 0)")
        add("--seeds", type=IntRange(1, 1000), default=1, help="how many to pool (default: 1)")
        about = "compare policies (the default), lose one of four workers, race two tenants, "
        about += "scale through a week, or share a pool among eight models"
        add("--scenario", choices=_SCENARIOS, default="deadlines", help=about)
        add("--plot", type=Path, default=Path("simulation.png"), help="default: simulation.png")
        add("--json", action="store_true", help="an object, or a list for loads")

    def handle(self, *args: Any, **options: Any) -> None:
        loads = options["load"] or [1.0]
        if not all(_LOADS[0] <= load <= _LOADS[1] for load in loads):
            raise DomainError(f"A load is from {_LOADS[0]} to {_LOADS[1]}.")
        seeds = range(options["seed"], options["seed"] + options["seeds"])
        if options["scenario"] in ("autoscale", "pool"):
            self._week(options, seeds)
            return
        if options["trace"] is None:
            if options["scenario"] != "deadlines":
                raise DomainError(f"The scenario {options['scenario']} needs a trace.")
            self._families(options["family"] or list(FAMILIES), loads, seeds, options["json"])
            return
        if options["family"]:
            raise DomainError("Give a trace or --family, not both.")
        trace = read_trace(options["trace"])
        if options["scenario"] == "fairness":
            rows = [dict(comparison.fairness(trace, seeds=seeds))]
        elif options["scenario"] == "worker-loss":
            rows = [
                {"load": x, **comparison.lose_a_worker(trace, load=x, seeds=seeds)} for x in loads
            ]
        else:
            rows = self._compare(trace, loads, seeds, options["trace"].name, options["plot"])
        self._print(rows, as_json=options["json"])

    def _week(self, options: dict[str, Any], seeds: range) -> None:
        scenario = options["scenario"]
        if options["trace"] or options["family"]:
            raise DomainError(
                f"The scenario {scenario} makes its own week: give no trace or family."
            )
        is_pool = scenario == "pool"
        loads = options["load"] or (pools.LOADS if is_pool else scaling.LOADS)
        if max(loads) > (highest := pools.HIGHEST_LOAD if is_pool else scaling.HIGHEST_LOAD):
            raise DomainError(f"A week's load is at most {highest}.")
        simulate = pools.pool_week if is_pool else scaling.compare_scaling
        rows = [{"load": x, **simulate(load=x, seeds=seeds)} for x in loads]
        self._print(rows, as_json=options["json"])

    def _compare(
        self,
        trace: Sequence[TracedRequest],
        loads: list[float],
        seeds: range,
        name: str,
        path: Path,
    ) -> list[dict[str, Any]]:
        by_load = {load: comparison.compare(trace, load=load, seeds=seeds) for load in loads}
        which = f"{len(seeds)} seeds" if len(seeds) > 1 else f"seed {seeds[0]}"
        try:
            plot.draw(by_load, path, title=f"Simulated: {name}, {which}, synthetic deadlines")
            note = f"The plot is in {path}"
        except (OSError, ValueError) as error:  # Still print the figures, which took minutes.
            note = f"The plot could not be written to {path}: {error}"
        self.stderr.write(note, style_func=str)
        return [{"load": load, **each.figures()} for load, each in by_load.items()]

    def _families(self, given: list[str], loads: list[float], seeds: range, as_json: bool) -> None:
        names = list(dict.fromkeys(name for each in given for name in _GROUPS.get(each, [each])))
        runs = {load: comparison.compare_families(names, load=load, seeds=seeds) for load in loads}

        def figures(families: Iterable[str], at: Iterable[float] = loads) -> dict[str, Any]:
            parts = [runs[load][name] for load in at for name in families]
            return comparison.PolicyResults.pooled(parts).figures()

        families = {name: figures([name]) for name in names}
        groups = {
            group: figures(members)
            for group, every in _GROUPS.items()
            if (members := [name for name in every if name in names])
        }
        by_load, total = {load: figures(names, [load]) for load in loads}, figures(names)
        worst = max(
            names, key=lambda n: families[n]["strict_late"] / max(1, families[n]["strict_accepted"])
        )
        if as_json:
            report = {
                "simulated": True,
                **total,
                "worst_family": {"name": worst, **families[worst]},
            }
            listed = [{"load": load, **each} for load, each in by_load.items()]
            parts = {**groups, "loads": listed, "families": families}
            self.stdout.write(json.dumps(report | parts, indent=2))
            return
        rows = families | groups | {f"load {load:g}": each for load, each in by_load.items()}
        rows |= {"total": total, f"worst: {worst}": families[worst]}
        lines = [
            [name, *(_cell(row[k]) for k in _FAMILY_COLUMNS.values())] for name, row in rows.items()
        ]
        shown = table(["Family", *_FAMILY_COLUMNS], lines, left=1)
        self.stdout.write(f"All figures are simulated.\n{shown}")

    def _print(self, rows: Sequence[dict[str, Any]], *, as_json: bool) -> None:
        if as_json:
            marked = [{"simulated": True, **row} for row in rows]
            self.stdout.write(json.dumps(marked if len(rows) > 1 else marked[0], indent=2))
            return
        head, *lines = ([key, *(_cell(row[key]) for row in rows)] for key in rows[0])
        self.stdout.write(f"All figures are simulated.\n{table(head, lines, left=1)}")


def _cell(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
