from typing import Any

from django.core.management.base import CommandError

from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.renting.supervision import supervise
from providers.models import Finding


class Command(OperatorCommand):
    help = "Run the watchdog once now, as beat does: delete our pods that are past a limit."

    def handle(self, **options: Any) -> None:
        findings = supervise()
        if findings is None:
            raise CommandError("The watchdog is running already: try again in a moment.")
        self.stdout.write("\n".join(map(str, findings)) or "Nothing to report.")
        if {Finding.Kind.UNCONFIRMED, Finding.Kind.UNREACHABLE} & {f.kind for f in findings}:
            raise CommandError("The watchdog could not account for every pod.")
