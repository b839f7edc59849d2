from importlib.resources import files
from typing import Any

from django.core.management.base import BaseCommand


class Command(BaseCommand):
    help = "Print the alert rules, as a file for Prometheus."
    requires_system_checks = []

    def handle(self, **options: Any) -> None:
        self.stdout.write(files("inferenceflow.monitoring").joinpath("alerts.yml").read_text())
