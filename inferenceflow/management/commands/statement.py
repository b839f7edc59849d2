import argparse
import csv
import io
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.utils import timezone

from billing.money import as_usd
from billing.tenants import tenant_named
from inferenceflow.management.base import OperatorCommand
from inferenceflow.output.formats import csv_text
from scheduling.jobs.usage import GROUPS, Usage, usage_by

_COUNTS = ("requests", "input_tokens", "output_tokens")
_AMOUNTS = ("charged", "refunded", "cost")


class Command(OperatorCommand):
    help = "Export a month's charges as CSV, by tenant, key, model and job."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--month", type=_month, required=True, metavar="YYYY-MM", help="in UTC")
        parser.add_argument("--tenant", metavar="NAME", help="only this tenant")
        parser.add_argument(
            "--by",
            nargs="+",
            choices=GROUPS,
            default=["tenant", "key", "model", "job"],
            help="what a row stands for (default: tenant key model job)",
        )
        parser.add_argument(
            "-o", "--output", type=Path, metavar="OUT", help="default: standard output"
        )

    def handle(
        self, *, month: date, tenant: str | None, by: list[str], output: Path | None, **options: Any
    ) -> None:
        until = (month + timedelta(days=31)).replace(day=1)
        if until > timezone.now().date():
            self.stderr.write(f"{month:%Y-%m} is not over: these are its charges so far.")
        tenant_id = None if tenant is None else tenant_named(tenant).pk
        groups = list(dict.fromkeys(by))
        text = _as_csv(
            month, groups, usage_by(groups, since=month, until=until, tenant_id=tenant_id)
        )
        if output is None:
            self.stdout.write(text)
            return
        try:
            # Without a byte order mark, Excel decodes UTF-8 with the local code page.
            output.write_text(text, encoding="utf-8-sig")
        except OSError as error:
            raise CommandError(f"{output} cannot be written: {error.strerror}.") from error


def _month(text: str) -> date:
    try:
        month = datetime.strptime(text, "%Y-%m").replace(tzinfo=UTC).date()
    except ValueError:
        raise argparse.ArgumentTypeError("give a year and a month, such as 2026-11") from None
    if month > timezone.now().date():
        raise argparse.ArgumentTypeError(f"{text} has not begun")
    return month


def _as_csv(month: date, groups: Sequence[str], usages: Sequence[Usage]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["month", *groups, *_COUNTS, *(f"{name}_usd" for name in _AMOUNTS)])
    for usage in (replace(each, job=each.job or "single requests") for each in usages):
        names = [csv_text(str(getattr(usage, name))) for name in groups]
        counts = [getattr(usage, name) for name in _COUNTS]
        amounts = [as_usd(getattr(usage, f"{name}_micro_usd")) for name in _AMOUNTS]
        writer.writerow([f"{month:%Y-%m}", *names, *counts, *amounts])
    return text.getvalue()
