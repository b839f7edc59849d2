import shlex
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.utils import timezone

from billing.money import parse_usd
from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.renting import service
from inferenceflow.operations.renting.display import hardware, moment, usd
from providers.models import Instance
from scheduling.catalog.served_models import get_model
from scheduling.policy.durations import parse_duration


class Command(OperatorCommand):
    help = "Rent a RunPod GPU that runs a worker, for a limited time and budget."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("offer", metavar="OFFER", help="its id, as `offers` lists it")
        add("--model", required=True, help="the served model that its worker runs")
        add("--image", required=True, help="has `inferenceflow` installed with its gpu extra")
        add("--registry", default="", metavar="ID", help="RunPod's credential for a private image")
        add("--for", required=True, dest="duration", help="the longest it may run, such as 2h")
        add("--budget", required=True, metavar="USD", help="the most it may cost")
        add("--disk-gb", type=int, default=service.DEFAULT_DISK_GB, metavar="N")
        add("--key", default="", help="makes the command safe to repeat: one key rents once")
        add("--worker-args", default="", help='such as --worker-args="--slots 64"')
        add("--share-hf-token", action="store_true", help="give HF_TOKEN to the untrusted host")
        add("--wait", action="store_true", help="return only once its worker is ready")

    def handle(self, **options: Any) -> None:
        try:
            worker_arguments = shlex.split(options["worker_args"])
        except ValueError as error:
            raise CommandError(f"--worker-args cannot be read ({error}).") from None
        instance = service.rent(
            offer_id=options["offer"],
            model=get_model(options["model"]).loaded_model,
            image=options["image"],
            duration=parse_duration(options["duration"]),
            budget_micro_usd=parse_usd(options["budget"]),
            disk_gb=options["disk_gb"],
            key=options["key"],
            worker_arguments=worker_arguments,
            share_hf_token=options["share_hf_token"],
            registry=options["registry"].strip(),
        )
        self._describe(instance)
        if options["wait"]:
            service.wait_until_ready(instance, instance.ends_at - timezone.now())
            self.stdout.write("Its worker is ready.")

    def _describe(self, instance: Instance) -> None:
        if instance.state == Instance.State.CREATING:
            raise CommandError(
                f"RunPod has not shown whether it created {instance}. Do not rent again: the "
                "watchdog goes on looking, and `inferenceflow instances` shows what it finds."
            )
        if instance.state != Instance.State.ACTIVE:
            raise CommandError(f"This key is used up by {instance}. {instance.end_reason}".strip())
        self.stdout.write(
            f"Rented {instance} as pod {instance.provider_id}: {hardware(instance)}, at "
            f"{usd(instance.all_in_hourly_micro_usd)} an hour with its disk.\n"
            f"The watchdog deletes it at {moment(instance.ends_at)}, if this service is running.\n"
            f"To end it sooner: inferenceflow release {instance}"
        )
        self.stdout.flush()
