"""Sets runs side by side, and refuses runs that are not comparable."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from billing.errors import DomainError
from billing.money import format_usd
from experiments.economics import per_million
from experiments.models import Run
from experiments.runs.audit import caveats, require_clean
from experiments.runs.figures import Figures, measure

SIMULATED = "Simulated engine: these figures measure the control plane, and no model or GPU."

# Size is checked first, since a different size also makes a different corpus.
_MUST_MATCH: dict[str, Callable[[Run], object]] = {
    "size": lambda run: f"{run.corpus.requests:,} requests",
    "corpus": lambda run: f"{run.corpus} ({run.corpus_digest[:12]})",
    "model": lambda run: (
        f"{run.revision.repository}@{run.revision.revision}, tokenizer "
        f"{run.revision.tokenizer_revision[:12]}, context {run.revision.context_length}"
    ),
    "engine": lambda run: run.engine,
    "hardware": lambda run: f"{len(run.workers)} worker(s) on {run.hardware}",
}


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Column:
    run: Run
    figures: Figures
    caveats: list[str]
    cached_tokens: int
    billed_micro_usd: int
    # An estimate for the measured time alone; `economics` counts all the paid time.
    machine_micro_usd_per_million_tokens: int | None

    def as_json(self) -> dict[str, Any]:
        run = self.run
        return {
            "name": run.name,
            "policy": run.policy,
            "slots": run.slots,
            "engine": run.engine,
            "simulated": run.is_simulated,
            "hardware": run.hardware,
            "workers": run.workers,
            "instance": run.instance and run.instance.name,
            "model": run.revision.repository,
            "revision": run.revision.revision,
            "corpus": {**run.corpus_fields, "digest": run.corpus_digest},
            "caveats": self.caveats,
            "cached_tokens": self.cached_tokens,
            "billed_micro_usd": self.billed_micro_usd,
            "machine_micro_usd_per_million_tokens": self.machine_micro_usd_per_million_tokens,
            **dataclasses.asdict(self.figures),
        }


def compare(runs: Sequence[Run], *, hourly_micro_usd: int | None = None) -> list[Column]:
    for aspect, describe in _MUST_MATCH.items():
        if len(set(map(describe, runs))) > 1:
            listing = "; ".join(f"{run}: {describe(run)}" for run in runs)
            raise DomainError(
                f"These runs differ in {aspect}, so they are not compared: {listing}."
            )
    return [_column(run, hourly_micro_usd) for run in runs]


def heading(columns: Sequence[Column]) -> list[str]:
    run = columns[0].run
    return [run.setting_label, str(run.corpus), *([SIMULATED] if run.is_simulated else [])]


def notes(columns: Sequence[Column]) -> list[str]:
    return [f"{column.run}: {caveat}" for column in columns for caveat in column.caveats]


def table(columns: Sequence[Column]) -> list[list[str]]:
    """The comparison's rows, headed by the runs' names. Rows that no run measured are left out."""
    cells = [_cells(column, columns[0] if len(columns) > 1 else None) for column in columns]
    return [
        [label, *(each[label] or "unknown" for each in cells)]
        for label in cells[0]
        if any(each[label] for each in cells)
    ]


def _column(run: Run, hourly_micro_usd: int | None) -> Column:
    job = require_clean(run)
    figures = measure(run.recording, workers=len(run.workers))
    if hourly_micro_usd is None and run.instance:
        hourly_micro_usd = run.instance.all_in_hourly_micro_usd
    machine = None
    if hourly_micro_usd is not None:
        tokens = figures.input_tokens + figures.output_tokens
        machine = per_million(hourly_micro_usd * figures.seconds / 3600, tokens)
    return Column(
        run=run,
        figures=figures,
        caveats=caveats(run),
        cached_tokens=job.cached_tokens,
        billed_micro_usd=job.hold.cost_micro_usd if job.hold else 0,
        machine_micro_usd_per_million_tokens=machine,
    )


def _cells(column: Column, first: Column | None) -> dict[str, str | None]:
    figures, machine = column.figures, column.machine_micro_usd_per_million_tokens
    slots = [n for n in (figures.fewest_slots, figures.most_slots) if n is not None]
    ratio = first.figures.seconds / figures.seconds if first else None
    return {
        "Run": column.run.name,
        "Policy": column.run.policy_label,
        "Slots seen": " to ".join(map(str, sorted(set(slots)))),
        "Seconds": f"{figures.seconds:,.2f}",
        "Speed against the first": _shown(ratio, "{:.2f}x"),
        "Requests/s": f"{figures.requests_per_second:,.2f}",
        "Output tokens/s": f"{figures.output_tokens_per_second:,.1f}",
        "All tokens/s": f"{figures.tokens_per_second:,.1f}",
        "Latency in the engine, p50": _shown(figures.engine_seconds_p50, "{:,.3f} s"),
        "Latency in the engine, p95": _shown(figures.engine_seconds_p95, "{:,.3f} s"),
        "Answered after, p50": _shown(figures.answered_after_seconds_p50, "{:,.2f} s"),
        "Answered after, p95": _shown(figures.answered_after_seconds_p95, "{:,.2f} s"),
        "Idle": f"{figures.idle_share:.1%}",
        "Overlap": f"{figures.overlap_share:.1%}",
        "In an engine, mean": f"{figures.mean_in_engine:.1f}",
        "In an engine, most": str(figures.most_in_engine),
        "KV cache, most": _shown(figures.most_kv_usage, "{:.1%}"),
        "Preemptions": _shown(figures.preemptions, "{:,}"),
        "GPU utilisation": _shown(figures.gpu_utilization, "{:.0%}"),
        "GPU power": _shown(figures.gpu_power_watts, "{:,.0f} W"),
        "Tokens in + out": f"{figures.input_tokens:,} + {figures.output_tokens:,}",
        "Cached tokens": f"{column.cached_tokens:,}",
        "Billed": format_usd(column.billed_micro_usd),
        "Hours a million tokens": f"{1e6 / figures.tokens_per_second / 3600:,.4g}",
        "Machine cost a million tokens, estimated": (
            None if machine is None else format_usd(machine)
        ),
    }


def _shown(value: float | None, template: str) -> str | None:
    return None if value is None else template.format(value)
