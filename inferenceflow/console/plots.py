"""The geometry of the console's plots, which templates draw as SVG. Positions are percentages."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Self

from scheduling.jobs.usage import Usage
from scheduling.models import Job, Prediction


@dataclass(frozen=True, slots=True)
class Bar:
    day: date
    cost_micro_usd: int
    requests: int
    x: float
    height: float

    @property
    def y(self) -> float:
        return round(100 - self.height, 2)


@dataclass(frozen=True, slots=True)
class UsagePlot:
    """The cost of each day, and the period's totals for each model."""

    bars: list[Bar]
    bar_width: float
    ticks: list[int]  # Micro-USD, from the top.
    cost_micro_usd: int
    models: list[Usage]

    @classmethod
    def of(cls, usage: Sequence[Usage], *, since: date, days: int) -> Self:
        costs: Counter[date | None] = Counter()
        requests: Counter[date | None] = Counter()
        for row in usage:
            costs[row.day] += row.cost_micro_usd
            requests[row.day] += row.requests
        top, step = _round_up(max(costs.values(), default=0)), 100 / days
        bars = []
        for number in range(days):
            day = since + timedelta(days=number)
            height = max(1, 100 * costs[day] / top) if costs[day] > 0 else 0
            bars.append(
                Bar(day, costs[day], requests[day], round((number + 0.15) * step, 2), height)
            )
        return cls(bars, round(0.7 * step, 2), [top, top // 2, 0], costs.total(), _by_model(usage))


@dataclass(frozen=True, slots=True)
class Timeline:
    """A batch's time so far, its predicted finish and its deadline, on one axis."""

    now: float
    deadline: float
    finish_at: float
    finish_by: float

    @classmethod
    def of(cls, job: Job, prediction: Prediction, now: datetime) -> Self:
        moments = [
            now,
            job.deadline_at,
            max(now, prediction.finish_at),
            max(now, prediction.finish_by),
        ]
        span = max(moments) - job.created_at
        return cls(*(round(100 * (moment - job.created_at) / span, 2) for moment in moments))


def _round_up(micro_usd: int) -> int:
    """The top of an axis: a round number whose half is round too."""
    power = 10 ** max(1, math.floor(math.log10(max(1, micro_usd))))
    return next(int(n * power) for n in (1, 2, 3, 4, 6, 8, 10) if n * power >= micro_usd)


def _by_model(usage: Sequence[Usage]) -> list[Usage]:
    def total(model: str | None) -> Usage:
        rows = [row for row in usage if row.model == model]
        return Usage(
            model=model,
            requests=sum(row.requests for row in rows),
            input_tokens=sum(row.input_tokens for row in rows),
            output_tokens=sum(row.output_tokens for row in rows),
            charged_micro_usd=sum(row.charged_micro_usd for row in rows),
            refunded_micro_usd=sum(row.refunded_micro_usd for row in rows),
        )

    totals = map(total, {row.model for row in usage})
    return sorted(totals, key=lambda row: (-row.cost_micro_usd, row.model or ""))
