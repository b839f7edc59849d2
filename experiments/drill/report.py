"""What a drill found, for people and as JSON."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from experiments.drill.target import HANG_SECONDS, TIMERS


@dataclass(frozen=True, slots=True)
class Injection:
    kind: str
    requests_in_flight: int
    recovery_seconds: float  # From the fault's start, so it includes the fault's own duration.
    load: float  # The machine's one-minute load average.

    def __str__(self) -> str:
        flight = f"{self.requests_in_flight} requests in flight"
        return f"{self.kind} with {flight}; recovered in {self.recovery_seconds} s"


@dataclass(slots=True)
class SeedReport:
    seed: int
    faults: list[Injection] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    batches: int = 0
    lines: int = 0
    single_requests: int = 0
    billed_micro_usd: int = 0


@dataclass(frozen=True, slots=True)
class Report:
    seeds: list[SeedReport]
    seconds: int
    cores: int | None

    @property
    def faults(self) -> list[Injection]:
        return [fault for seed in self.seeds for fault in seed.faults]

    @property
    def findings(self) -> list[str]:
        return [f"Seed {seed.seed}: {text}" for seed in self.seeds for text in seed.findings]

    def recoveries(self) -> dict[str, dict[str, float]]:
        seconds = defaultdict(list)
        for fault in self.faults:
            seconds[fault.kind].append(fault.recovery_seconds)
        return {
            kind: {"count": len(all_), "median": round(median(all_), 1), "slowest": max(all_)}
            for kind, all_ in sorted(seconds.items())
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "passed": not self.findings,
            "findings": self.findings,
            "engine": "simulated",
            "timers": {**TIMERS, "--hang-seconds": HANG_SECONDS},
            "faults": len(self.faults),
            "recovery_seconds": self.recoveries(),
            **asdict(self),
        }

    def as_lines(self) -> Iterator[str]:
        yield f"{'Fault':<27}{'Count':>6}{'Median recovery':>17}{'Slowest':>10}"
        for kind, row in self.recoveries().items():
            yield f"{kind:<27}{row['count']:>6}{row['median']:>15.1f} s{row['slowest']:>8.1f} s"
        audited = [seed for seed in self.seeds if seed.batches]
        yield (
            f"\nFaults: {len(self.faults)}. Seeds audited: {len(audited)}, with"
            f" {sum(seed.batches for seed in audited):,} batches,"
            f" {sum(seed.lines for seed in audited):,} lines and"
            f" {sum(seed.single_requests for seed in audited):,} single requests."
            f" It took {self.seconds} s."
        )
        timers = ", ".join(f"{name}={seconds}" for name, seconds in TIMERS.items())
        yield f"The engine was simulated, and the timers short: {timers}."
        yield from self.findings or [
            "Every line has one outcome, answers and bills are those of an undisturbed run,"
            " each single request that was paid for was received, no hold is left, and"
            " the ledger reconciles."
        ]
