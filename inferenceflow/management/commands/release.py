from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.db.models import Q
from django.utils import timezone

from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.renting import service
from inferenceflow.operations.renting.display import usd
from inferenceflow.operations.renting.supervision import worker_of
from providers.models import Instance
from scheduling.fleet.draining import drain_warnings
from scheduling.policy.durations import format_duration, parse_duration


class Command(OperatorCommand):
    help = "Drain a rented instance, delete it, and confirm that it is gone."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("name", metavar="INSTANCE", help="its name or its pod's id")
        add("--drain", default="5m", help="how long its requests may take to end (default: 5m)")
        add("--attest-gone", action="store_true", help="you saw in RunPod's console that it is")

    def handle(self, *, name: str, drain: str, attest_gone: bool, **options: Any) -> None:
        instance = Instance.objects.filter(Q(name=name) | Q(provider_id=name)).first()
        if not (name and instance):
            raise CommandError(f"This service rented no {name!r}: see `inferenceflow instances`.")
        if attest_gone:
            service.attest_gone(instance)
        else:
            self.warn(*drain_warnings(filter(None, [worker_of(instance)])))
            service.release(instance, drain=parse_duration(drain))
        now = timezone.now()
        self.stdout.write(
            f"{instance} is gone. {instance.end_reason}\nIt ran for "
            f"{format_duration(instance.paid_uptime(now))}, and cost an estimated "
            f"{usd(instance.spend_micro_usd(now))}."
        )
