from typing import Any

from django.core.management.base import CommandParser

from inferenceflow.management.base import OperatorCommand
from scheduling.fleet.catalog import get_model
from scheduling.fleet.hosts import issue_host


class Command(OperatorCommand):
    help = "Give an untrusted GPU host a confined Redis user, and print its URL as the last line."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name", help="the name that its worker must run under")
        parser.add_argument("--model", required=True, help="the served model that it may run")
        parser.add_argument(
            "--max-slots", type=int, metavar="N", help="default: the setting HOST_MAX_SLOTS"
        )

    def handle(self, *, name: str, model: str, max_slots: int | None, **options: Any) -> None:
        url = issue_host(name, get_model(model), max_slots=max_slots)
        self.stdout.write(
            f"On the host, run `inferenceflow worker --name {name} --model {model}`\n"
            f"with this in WORKER_REDIS_URL. It is shown only this once:\n{url}"
        )
