import math
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
from django.core.management.base import CommandError, CommandParser

from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.renting import workloads
from inferenceflow.operations.renting.display import hardware, usd
from inferenceflow.operations.renting.saved_offers import live_listing, saved_listing
from inferenceflow.operations.renting.service import DEFAULT_DISK_GB
from inferenceflow.output.formats import as_json, table
from inferenceflow.stack.options import IntRange
from providers import costs, fit
from providers.costs import Conditions, Estimate, Exclusion, Measurement, Workload
from scheduling.policy.durations import format_duration, parse_duration

_ASSUMED_TOKENS_A_REQUEST = 1000
_ASSUMED_CONTEXT = 8192
_HEADER = ("ID", "GPU", "ALL IN", "A MILLION TOKENS", "DONE IN", "TOKENS/S", "THROUGHPUT", "STOCK")


class Command(OperatorCommand):
    help = "Rank GPU offers by a workload's all-in cost. It never rents or routes anything."

    def add_arguments(self, parser: CommandParser) -> None:
        add, tokens = parser.add_argument, IntRange(0, 10**15)
        add("file", nargs="?", type=Path, metavar="FILE", help="a batch file")
        add("--input-tokens", type=tokens, metavar="N", help="the total, in place of FILE")
        add("--output-tokens", type=tokens, metavar="N", help="the total (default: FILE's limits)")
        add("--requests", type=IntRange(1, 10**12), metavar="N", help="how many share those totals")
        add("--deadline", default="24h", help="from now, start-up included (default: 24h)")
        add("--model", help="served, on Hugging Face or in a folder (default: FILE's)")
        add("--billion-parameters", type=float, metavar="N", help="in place of --model")
        add("--context-length", type=IntRange(2, 2**24), metavar="N", help="default: as served")
        add("--from", dest="saved", type=Path, metavar="OFFERS", help="saved by `offers --json`")
        add("--startup", default="10m", help="until the worker is ready (default: 10m)")
        add("--disk-gb", type=IntRange(1, 10_000), default=DEFAULT_DISK_GB, metavar="N")
        add("--min-reliability", type=float, default=0.95, metavar="X", help="default: 0.95")
        add("--json", action="store_true")

    def handle(self, *, saved: Path | None, json: bool, **options: Any) -> None:
        conditions = _conditions(options)
        workload, measurements = _workload(options)
        listing = saved_listing(saved) if saved else live_listing()
        ranked, excluded = costs.rank(listing.offers, workload, conditions, measurements)
        assumptions = _assumptions(workload, conditions, options)
        if json:
            report = {
                "workload": workload,
                "ranked": [_with_total(estimate) for estimate in ranked],
                "excluded": excluded,
                "assumptions": assumptions,
                "failures": listing.failures,
            }
            self.stdout.write(as_json(report))
        else:
            self.stdout.write(_text(workload, conditions, ranked, excluded))
            self.stdout.write("\nThese are estimates, which assume:\n- " + "\n- ".join(assumptions))
        for failure in listing.failures.values():
            self.stderr.write(failure)


def _conditions(options: dict[str, Any]) -> Conditions:
    if not 0 <= options["min_reliability"] <= 1:
        raise CommandError("--min-reliability is from 0 to 1.")
    return Conditions(
        deadline=parse_duration(options["deadline"]),
        startup=parse_duration(options["startup"]),
        disk_gb=options["disk_gb"],
        min_reliability=options["min_reliability"],
    )


def _workload(options: dict[str, Any]) -> tuple[Workload, list[Measurement]]:
    file, output_tokens = options["file"], options["output_tokens"]
    if file and (options["input_tokens"] is not None or options["requests"]):
        raise CommandError("FILE gives the requests and their input: leave those options out.")
    if not file and None in (options["input_tokens"], output_tokens):
        raise CommandError("Give a batch file, or both --input-tokens and --output-tokens.")
    name = options["model"] or (file and workloads.model_named_in(file))
    if bool(name) == (options["billion_parameters"] is not None):
        raise CommandError("Give either --model or, with token counts, --billion-parameters.")
    model = workloads.find_model(name) if name else None
    counts = workloads.count_tokens(file, model) if file and model else _given_counts(options)
    workload = Workload(
        requests=counts.requests,
        input_tokens=counts.input_tokens,
        output_tokens=counts.output_tokens if output_tokens is None else output_tokens,
        size=model.size if model else _given_size(options["billion_parameters"]),
        context_length=options["context_length"]
        or (model.context_length if model else _ASSUMED_CONTEXT),
    )
    if not workload.tokens:
        raise CommandError("The workload has no tokens.")
    return workload, model.measurements if model else []


def _given_counts(options: dict[str, Any]) -> workloads.Counts:
    tokens = options["input_tokens"], options["output_tokens"]
    requests = options["requests"] or math.ceil(sum(tokens) / _ASSUMED_TOKENS_A_REQUEST)
    return workloads.Counts(requests, *tokens)


def _given_size(billions: float) -> fit.ModelSize:
    if not 0.001 <= billions <= 10_000:
        raise CommandError("--billion-parameters is from 0.001 to 10,000.")
    return fit.ModelSize.from_parameters(round(billions * 10**9))


def _with_total(estimate: Estimate) -> dict[str, Any]:
    return {"total_micro_usd": estimate.total_micro_usd, **msgspec.to_builtins(estimate)}


def _text(
    workload: Workload, conditions: Conditions, ranked: list[Estimate], excluded: list[Exclusion]
) -> str:
    deadline = format_duration(conditions.deadline)
    parts = [
        f"{workload.requests:,} requests, {workload.input_tokens:,} input and "
        f"{workload.output_tokens:,} output tokens, due in {deadline}.\n"
        f"The model needs {fit.needed_gb(workload.size, workload.context_length):.1f} GB of GPU "
        f"memory at a context of {workload.context_length:,}.",
        table(_HEADER, (_row(e, workload) for e in ranked)) if ranked else "No offer will do.",
    ]
    if excluded:
        parts.append(table(("EXCLUDED", "WHY"), ((e.offer.id, _why(e)) for e in excluded)))
    return "\n\n".join(parts)


def _row(estimate: Estimate, workload: Workload) -> list[str]:
    return [
        estimate.offer.id,
        hardware(estimate.offer),
        usd(estimate.total_micro_usd),
        usd(estimate.total_micro_usd * 10**6 // workload.tokens),
        format_duration(timedelta(minutes=math.ceil(estimate.seconds / 60))),
        f"{estimate.tokens_per_second:,.0f}",
        estimate.throughput_basis,
        estimate.offer.stock,
    ]


def _why(exclusion: Exclusion) -> str:
    known = exclusion.at_least_micro_usd
    return "; ".join(exclusion.reasons) + (f" (at least {usd(known)})" if known else "")


def _assumptions(workload: Workload, conditions: Conditions, options: dict[str, Any]) -> list[str]:
    assumptions = [
        f"where no experiment measured it, {costs.COMPUTE_SHARE:.0%} of a GPU's rated compute and "
        f"{costs.BANDWIDTH_SHARE:.0%} of its memory bandwidth; an unlisted GPU counts as slow",
        f"a paid start-up of {format_duration(conditions.startup)}, a download of "
        f"{costs.download_gb(workload.size):.0f} GB and a disk of {conditions.disk_gb} GB",
        f"running time divided by reliability, taken as {costs.UNKNOWN_RELIABILITY} where unknown",
    ]
    if options["file"] and options["output_tokens"] is None:
        assumptions.append("every answer as long as its limit (or give --output-tokens)")
    if not options["file"] and not options["requests"]:
        assumptions.append(f"{_ASSUMED_TOKENS_A_REQUEST:,} tokens a request (or give --requests)")
    return assumptions
