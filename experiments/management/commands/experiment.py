from argparse import Namespace
from typing import Any

from django.core.management.base import CommandParser

from experiments.output import Output
from experiments.proposals import actions as proposals
from experiments.runs import actions as runs
from inferenceflow.management.base import OperatorCommand

# Each action's function, whose docstring is its help, and the function that adds its arguments.
ACTIONS = {
    "run": (runs.run, runs.run_arguments),
    "list": (runs.list_runs, None),
    "cancel": (runs.cancel, runs.name_argument),
    "audit": (runs.audit_run, runs.name_argument),
    "compare": (runs.compare, runs.compare_arguments),
    "economics": (runs.economics, runs.economics_arguments),
    "propose": (proposals.propose, proposals.propose_arguments),
    "approve": (proposals.approve, proposals.approve_arguments),
    "rent": (proposals.rent, proposals.rent_arguments),
}


class Command(OperatorCommand):
    help = "Measure slot policies and the cost of a million tokens, here or on a rented GPU."

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        for name, (act, add_arguments) in ACTIONS.items():
            action = actions.add_parser(name, help=act.__doc__, description=act.__doc__)
            if add_arguments:
                add_arguments(action)
            action.add_argument("--json", action="store_true", help="print the result as JSON")

    def handle(self, *, action: str, json: bool, **options: Any) -> None:
        act, _ = ACTIONS[action]
        act(Namespace(**options), Output(self.stdout, self.stderr, as_json=json))
