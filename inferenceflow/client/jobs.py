"""`inferenceflow jobs` and `inferenceflow cancel`."""

import argparse
import itertools
import time
from datetime import datetime

from openai.types import Batch

from billing.money import format_usd
from inferenceflow.client import report
from inferenceflow.client.batches import FINAL, Totals, extension
from inferenceflow.client.connection import connect_without_workers
from inferenceflow.client.errors import ClientError
from inferenceflow.output.formats import as_json, table

_CANCEL_SECONDS = 30
_COLUMNS = ("ID", "CREATED", "STATUS", "ANSWERED", "FAILED", "COST", "MODEL", "WAITING")


def list_jobs(arguments: argparse.Namespace) -> int:
    with connect_without_workers() as connection:
        pages = connection.client.batches.list(limit=min(arguments.limit, 100))
        batches = list(itertools.islice(pages, arguments.limit))
        if arguments.json:
            print(as_json([batch.to_dict() for batch in batches]), flush=True)
        elif batches:
            print(table(_COLUMNS, [_row(batch) for batch in batches]), flush=True)
        else:
            print("No batches yet.", flush=True)
    return 0


def cancel(arguments: argparse.Namespace) -> int:
    if not arguments.id.strip():
        raise ClientError("Give a batch's id; `inferenceflow jobs` lists them.")
    with connect_without_workers() as connection:
        batch = connection.client.batches.cancel(arguments.id)
        give_up_at = time.monotonic() + _CANCEL_SECONDS
        while batch.status not in FINAL and time.monotonic() < give_up_at:
            time.sleep(0.2)
            batch = connection.client.batches.retrieve(batch.id)
        print(report.bill(batch), flush=True)
    return 0


def _row(batch: Batch) -> tuple[str, ...]:
    totals = Totals.of(batch)
    return (
        batch.id,
        f"{datetime.fromtimestamp(batch.created_at).astimezone():%Y-%m-%d %H:%M}",
        batch.status,
        f"{totals.answered:,}/{totals.lines:,}",
        f"{totals.failed:,}",
        format_usd(totals.cost_micro_usd),
        batch.model or "",
        extension(batch).get("waiting_reason") or "",
    )
