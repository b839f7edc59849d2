from typing import Any

import msgspec
from django.core.management.base import CommandError, CommandParser

from inferenceflow.management.base import OperatorCommand
from scheduling.models import Job

_FIELDS = (
    *("line", "worker__name", "generation", "status_code", "input_tokens", "output_tokens"),
    *("leased_at", "settled_at", "taken", "started", "finished"),
)


class Command(OperatorCommand):
    help = "Print the timing of each of a traced batch's requests, as JSON lines."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("batch", metavar="BATCH_ID")

    def handle(self, *, batch: str, **_: Any) -> None:
        job = Job.objects.filter(public_id=batch).first()
        if job is None:
            raise CommandError(f"There is no batch {batch!r}.")
        if not job.traces.exists():
            raise CommandError(
                f"{batch} has no traces: they are recorded only while TRACE_REQUESTS, or the "
                'served model\'s "trace requests", is on.'
            )
        for trace in job.traces.order_by("line").values(*_FIELDS).iterator():
            named = {name.removesuffix("__name"): value for name, value in trace.items()}
            self.stdout.write(msgspec.json.encode(named).decode())
