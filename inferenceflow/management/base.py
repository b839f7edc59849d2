import signal
import threading
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from billing.errors import DomainError


class OperatorCommand(BaseCommand):
    """A command that reports a `DomainError` as one sentence, without a traceback."""

    requires_system_checks = []  # They import the whole API, which takes most of a second.

    def execute(self, *args: Any, **options: Any) -> str | None:
        try:
            return super().execute(*args, **options)
        except DomainError as error:
            raise CommandError(str(error)) from error

    def warn(self, *warnings: str) -> None:
        for warning in warnings:
            self.stderr.write(f"Warning: {warning}", self.style.WARNING)


def stop_on_signals() -> threading.Event:
    """An event that SIGTERM or SIGINT sets."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # Set from a thread: the handler may interrupt `stop.wait()` while that holds the lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
