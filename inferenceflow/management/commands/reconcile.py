from typing import Any

from django.core.management.base import CommandError

from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.reconciliation import reconcile_and_record


class Command(OperatorCommand):
    help = "Check wallets, holds and usage against the ledger. Exits 0 only if the books balance."

    def handle(self, **options: Any) -> None:
        mismatches = reconcile_and_record()
        for mismatch in mismatches:
            self.stdout.write(mismatch)
        if mismatches:
            raise CommandError(f"The books do not balance: {len(mismatches)} figure(s) differ.")
        self.stdout.write("The books balance.")
