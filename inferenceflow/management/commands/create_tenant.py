from typing import Any

from django.core.management.base import CommandParser
from django.db import transaction

from billing.money import format_usd, parse_usd
from billing.tenants import create_tenant, issue_key
from inferenceflow.management.base import OperatorCommand


class Command(OperatorCommand):
    help = "Create a tenant with a wallet, and print its first API key as the last line."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name")
        parser.add_argument("--credit", default="0", metavar="USD", help="opening credit")

    def handle(self, *, name: str, credit: str, **options: Any) -> None:
        micro_usd = parse_usd(str(credit))
        with transaction.atomic():
            tenant = create_tenant(name, credit_micro_usd=micro_usd)
            secret = issue_key(tenant)
        self.stdout.write(f"Created {tenant} with {format_usd(micro_usd)} of credit.")
        self.stdout.write(f"Its API key is shown only this once:\n{secret}")
