import signal
import threading
from typing import Any

from inferenceflow.management.base import OperatorCommand
from scheduling.dispatcher.loop import run_forever


class Command(OperatorCommand):
    help = "Settle reports and hand out leases, until SIGTERM or SIGINT. Several may run at once."

    def handle(self, **options: Any) -> None:
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            # Set from a thread: the handler may interrupt `stop.wait()` while that holds the lock.
            signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
        run_forever(stop)
