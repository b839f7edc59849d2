from datetime import datetime
from typing import Any

from django.core.management.base import CommandParser
from django.forms import model_to_dict
from django.utils import timezone

from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.renting.display import hardware, moment, usd
from inferenceflow.output.formats import as_json, table
from providers.discovery import discover_machines
from providers.models import Instance
from providers.offers import Machine

_RENTED = ("RENTED HERE", "POD", "STATE", "MODEL", "GPU", "SPENT", "BUDGET", "ENDS")
_REPORTED = ("AT PROVIDER", "ID", "NAME", "STATE", "GPU", "AN HOUR")


class Command(OperatorCommand):
    help = "List what was rented here, and all that the providers' accounts hold. It only reads."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--all", action="store_true", help="ended rentals too")
        parser.add_argument("--json", action="store_true")

    def handle(self, **options: Any) -> None:
        rented = Instance.objects.all() if options["all"] else Instance.objects.open()
        reported, now = discover_machines(), timezone.now()
        if options["json"]:
            ours = [_fields(instance, now) for instance in rented]
            found = {"rented": ours, "at_providers": reported.found, "failures": reported.failures}
            self.stdout.write(as_json(found))
        else:
            rows = [_rented_row(instance, now) for instance in rented]
            self.stdout.write(table(_RENTED, rows) if rows else "Nothing is rented.")
            if reported.found:
                self.stdout.write("\n" + table(_REPORTED, map(_reported_row, reported.found)))
        for failure in reported.failures.values():
            self.stderr.write(failure)


def _fields(instance: Instance, now: datetime) -> dict[str, Any]:
    fields = model_to_dict(instance, exclude=["id", "key_fingerprint"])
    return fields | {"estimated_spend_micro_usd": instance.spend_micro_usd(now)}


def _rented_row(instance: Instance, now: datetime) -> list[str]:
    is_starting = instance.state == Instance.State.ACTIVE and not instance.ready_at
    return [
        instance.name,
        instance.provider_id or "-",
        "starting" if is_starting else instance.state,
        instance.model_name,
        hardware(instance),
        usd(instance.spend_micro_usd(now)),
        usd(instance.budget_micro_usd),
        moment(instance.ends_at) if instance.is_open else instance.end_reason,
    ]


def _reported_row(machine: Machine) -> list[str]:
    identity = [machine.provider, machine.id, machine.name or "-"]
    return [*identity, machine.state, hardware(machine), usd(machine.hourly_micro_usd)]
