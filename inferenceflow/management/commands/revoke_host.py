from typing import Any

from django.core.management.base import CommandParser

from inferenceflow.management.base import OperatorCommand
from scheduling.fleet.draining import drain_warnings
from scheduling.fleet.hosts import all_hosts, revoke_host, workers_of_host


class Command(OperatorCommand):
    help = "Cut a GPU host off from Redis. The requests that it held run elsewhere."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name")

    def handle(self, *, name: str, **options: Any) -> None:
        self.warn(*drain_warnings(workers_of_host(name)))
        if revoke_host(name):
            self.stdout.write(f"Revoked {name}.")
        else:
            others = ", ".join(sorted(host.name for host in all_hosts())) or "none"
            self.stdout.write(f"No host named {name!r} has access. Those that do: {others}.")
