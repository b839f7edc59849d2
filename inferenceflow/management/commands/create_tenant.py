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
        parser.add_argument(
            "--allowance", default="0", metavar="USD", help="credit that is refilled each month"
        )
        parser.add_argument(
            "--weight", type=int, default=1, metavar="N", help="its fair share (default: 1)"
        )

    def handle(
        self, *, name: str, credit: str, allowance: str, weight: int, **options: Any
    ) -> None:
        opening, monthly = parse_usd(str(credit)), parse_usd(str(allowance))
        with transaction.atomic():
            tenant = create_tenant(
                name, credit_micro_usd=opening, monthly_allowance_micro_usd=monthly, weight=weight
            )
            secret = issue_key(tenant)
        self.stdout.write(f"Created {tenant} with {format_usd(opening + monthly)} of credit.")
        if monthly:
            self.stdout.write(f"Of that, {format_usd(monthly)} is refilled each month.")
        self.stdout.write(f"Its API key is shown only this once:\n{secret}")
