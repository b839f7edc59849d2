"""A drill from start to end: stacks, an undisturbed run, faults, and an audit after each seed."""

import contextlib
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event

from experiments import tiny_model
from experiments.drill import audit
from experiments.drill.customers import Batch, BatchResults, Customer, create_customer, wait_for_end
from experiments.drill.errors import DrillError
from experiments.drill.faults import FAULTS
from experiments.drill.report import Injection, Report, SeedReport
from experiments.drill.scenario import Scenario
from experiments.drill.singles import SingleCalls
from experiments.drill.target import Target
from experiments.output import Say
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.services import PYTHON

TENANTS = ("alder", "birch", "cedar")
CALLING_TENANT = "dogwood"  # It makes single requests.


@dataclass(frozen=True, kw_only=True)
class DrillPlan:
    seeds: Sequence[int]
    faults: int  # For each seed.
    kinds: Sequence[str] = tuple(FAULTS)
    stacks: int = 1
    fenced: bool = True

    def faults_of(self, seed: int) -> list[str]:
        """A seed's fault kinds: consecutive ones, so that a few seeds in a row cover them all."""
        numbers = range(seed * self.faults, (seed + 1) * self.faults)
        kinds = [self.kinds[number % len(self.kinds)] for number in numbers]
        random.Random(seed).shuffle(kinds)
        return kinds


def run_drill(plan: DrillPlan, say: Say) -> Report:
    began, stop = time.monotonic(), Event()
    shares = [plan.seeds[n :: plan.stacks] for n in range(min(plan.stacks, len(plan.seeds)))]
    with ThreadPoolExecutor(len(shares)) as pool:
        try:
            done = list(pool.map(partial(_run_on_one_stack, plan, say=say, stop=stop), shares))
        finally:
            stop.set()
    seeds = sorted((seed for share in done for seed in share), key=lambda seed: seed.seed)
    return Report(seeds, seconds=round(time.monotonic() - began), cores=os.cpu_count())


def _run_on_one_stack(
    plan: DrillPlan, seeds: Sequence[int], *, say: Say, stop: Event
) -> list[SeedReport]:
    reports = [SeedReport(seed) for seed in seeds]
    folder = Path(tempfile.mkdtemp(prefix="inferenceflow-drill-"))
    try:
        with contextlib.closing(Target(folder, fenced=plan.fenced, stop=stop)) as target:
            say(f"Starting a scratch stack in {folder}")
            _Drill(plan, target, say).run(reports)
    finally:
        if any(report.findings for report in reports) and not stop.is_set():
            say(f"The stack's data and logs are kept in {folder}")
        else:
            shutil.rmtree(folder)
    return reports


class _Drill:
    def __init__(self, plan: DrillPlan, target: Target, say: Say) -> None:
        self._plan, self._target, self._say = plan, target, say
        self._reference = audit.Reference()
        self._spent = Counter[str]()
        self._customers: list[Customer] = []

    def run(self, reports: Sequence[SeedReport]) -> None:
        """Run each seed. A finding stops the rest, so that the stack is kept as evidence."""
        self._target.up()
        with ThreadPoolExecutor() as pool:
            new = pool.map(partial(create_customer, self._target), (CALLING_TENANT, *TENANTS))
        caller, *others = new
        self._calls = SingleCalls(caller)
        self._customers = [Customer(self._target, "trial", self._target.stack.api_key), *others]
        scenarios = [Scenario(report.seed, self._target, self._customers) for report in reports]
        self._run_undisturbed(scenarios)
        for scenario, report in zip(scenarios, reports, strict=True):
            try:
                for kind in self._plan.faults_of(report.seed):
                    report.faults.append(self._inject(kind, scenario))
                    self._say(f"Seed {report.seed}: {report.faults[-1]}")
                self._audit(scenario, report)
            except DrillError as error:
                report.findings.append(str(error))
            self._say(f"Seed {report.seed}: the audit {'FAILS' if report.findings else 'passes'}")
            if report.findings:
                return

    def _run_undisturbed(self, scenarios: Sequence[Scenario]) -> None:
        """Record the reference answers and bills, using an extra worker that answers instantly."""
        instant = [*PYTHON, "workers", f"--model={tiny_model.NAME}", "--engine=simulated"]
        files = [lines for scenario in scenarios for lines in (*scenario.files, scenario.probe)]
        with self._target.extra("instant-worker", instant):
            batches = [self._customers[0].submit(lines) for lines in files]
            wait_for_end(self._target, batches)
        for batch in batches:
            self._reference.learn(batch.lines, self._collect(batch))
        self._target.wait_for_workers()

    def _inject(self, kind: str, scenario: Scenario) -> Injection:
        in_flight = scenario.reach_mid_run()
        began = time.monotonic()
        try:
            with self._calls.in_flight():
                FAULTS[kind](scenario)
            wait_for_end(self._target, [scenario.submit_probe()])
            self._target.wait("the requests in flight", lambda: self._target.have_ended(in_flight))
            self._target.wait_for_workers()
        except (DrillError, StackError) as error:
            raise DrillError(f"{kind}: {error}") from error
        seconds = round(time.monotonic() - began, 1)
        return Injection(kind, len(in_flight), seconds, load=round(os.getloadavg()[0], 1))

    def _audit(self, scenario: Scenario, report: SeedReport) -> None:
        wait_for_end(self._target, scenario.batches)
        for batch in scenario.batches:
            results = self._collect(batch)
            report.findings += audit.audit_batch(batch, results, self._reference)
            report.batches += 1
            report.lines += len(batch.lines)
            report.billed_micro_usd += results.batch["inferenceflow"]["cost_micro_usd"]
        report.single_requests, self._calls.count = self._calls.count, 0
        self._spent[CALLING_TENANT] = self._calls.collect()
        customers = [*self._customers, self._calls.customer]
        report.findings += audit.audit_ledger(self._target, customers, self._spent)

    def _collect(self, batch: Batch) -> BatchResults:
        results = batch.customer.collect(batch)
        self._spent[batch.customer.name] += results.batch["inferenceflow"]["cost_micro_usd"]
        return results
