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
