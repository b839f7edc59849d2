from typing import Any

from django.core.management.base import CommandError, CommandParser

from billing.tenants import issue_key, tenant_named
from inferenceflow.management.base import OperatorCommand


class Command(OperatorCommand):
    help = "Give a tenant another API key, and print it as the last line."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("tenant", help="the tenant's name")
        parser.add_argument("--name", default="", help="what the key is for")

    def handle(self, *, tenant: str, name: str, **options: Any) -> None:
        if len(name) > 200 or not name.isprintable():
            raise CommandError("A key's name has at most 200 printable characters.")
        owner = tenant_named(tenant)
        secret = issue_key(owner, name=name)
        self.stdout.write(f"The new API key of {owner} is shown only this once:\n{secret}")
