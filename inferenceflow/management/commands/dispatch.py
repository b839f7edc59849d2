from typing import Any

from inferenceflow.management.base import OperatorCommand, stop_on_signals
from scheduling.dispatcher.loop import run_forever


class Command(OperatorCommand):
    help = "Settle reports and hand out leases, until SIGTERM or SIGINT. Several may run at once."

    def handle(self, **options: Any) -> None:
        run_forever(stop_on_signals())
