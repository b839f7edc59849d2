import json
import signal
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from experiments.drill.errors import DrillError
from experiments.drill.faults import FAULTS
from experiments.drill.running import DrillPlan, run_drill
from inferenceflow.output.terminal import say
from inferenceflow.stack.options import IntRange


class Command(BaseCommand):
    help = "Inject faults into a scratch stack in mid-batch, then audit every line and bill."
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        add, some = parser.add_argument, IntRange(1, 10**4)
        any_seed = IntRange(0, 2**63)
        add("--seed", type=any_seed, default=0, metavar="N", help="the first (default: 0)")
        add("--seeds", type=some, default=1, metavar="N", help="how many (default: 1)")
        add("--faults", type=some, metavar="N", help="for each seed (default: one of each kind)")
        add("--stacks", type=IntRange(1, 16), default=1, metavar="N", help="at once (default: 1)")
        kinds = sorted(FAULTS)
        add("--only", nargs="+", choices=kinds, metavar="KIND", help=f"any of: {', '.join(kinds)}")
        add("--without-fencing", action="store_true", help="show that the audit can fail")
        add("--json", action="store_true", help="print the report as JSON")

    def handle(self, *, seed: int, seeds: int, only: list[str] | None, **options: Any) -> None:
        kinds = only or list(FAULTS)
        plan = DrillPlan(
            seeds=range(seed, seed + seeds),
            faults=options["faults"] or len(kinds),
            kinds=kinds,
            stacks=options["stacks"],
            fenced=not options["without_fencing"],
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            report = run_drill(plan, say)
        except DrillError as error:
            raise CommandError(f"The drill could not begin: {error}") from error
        lines = [json.dumps(report.as_json(), indent=2)] if options["json"] else report.as_lines()
        self.stdout.write("\n".join(lines))
        if report.findings:
            raise CommandError("The audit fails.")
