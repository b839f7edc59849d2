"""A tenant's ledger and usage."""

from datetime import timedelta

import pytest
from django.utils import timezone

from scheduling.models import DailyUsage
from tests.api.calls import error_of
from tests.factories import chat_line

LINE_COST = 11 + 2 * 10  # "user:Hello\n", and ten tokens out.


@pytest.fixture
def jobs(harness, customer, stranger):
    lines = [chat_line(str(n), max_tokens=20) for n in range(3)]
    ours = [harness.submit(customer, lines), harness.submit(customer, lines[:1])]
    harness.submit(stranger, lines)
    harness.run(harness.start_worker())
    return ours


def everything(http, path, **query):
    rows = []
    while True:
        after = rows[-1]["id"] if rows else ""
        page = http.get(path, params=query | {"limit": 1, "after": after}).json()
        rows += page["data"]
        if not page["has_more"]:
            return rows


def test_the_ledger_adds_up_to_the_wallet_and_to_each_bill(http, jobs):
    entries, wallet = everything(http, "/wallet/ledger"), http.get("/wallet").json()

    for amount in ("available", "held", "debt"):
        total = sum(entry[f"{amount}_change_micro_usd"] for entry in entries)
        assert total == wallet[f"{amount}_micro_usd"]
    assert (entries[-1]["kind"], entries[-1]["batch_id"]) == ("credit", None)
    assert everything(http, "/wallet/ledger", order="asc") == entries[::-1]
    captures = everything(http, "/wallet/ledger", batch_id=jobs[0].public_id, kind="capture")
    assert sum(entry["amount_micro_usd"] for entry in captures) == 3 * LINE_COST


def test_usage_is_grouped_as_asked_within_its_days(http, jobs):
    def usage(*fields, **query):
        return [tuple(row[name] for name in fields) for row in everything(http, "/usage", **query)]

    today = timezone.now().date()
    assert sorted(usage("cost_micro_usd", "batch_id", "model")) == [
        (LINE_COST, jobs[1].public_id, "tiny"),
        (3 * LINE_COST, jobs[0].public_id, "tiny"),
    ]
    assert usage("day", "requests", "input_tokens", "output_tokens", group_by="model") == [
        (None, 4, 44, 40)
    ]
    earlier = today - timedelta(days=3)
    DailyUsage.objects.filter(job=jobs[1]).update(day=earlier)
    that_day = {"start_date": earlier, "end_date": earlier}
    assert usage("day", "requests", group_by="day", **that_day) == [(str(earlier), 1)]


def test_a_bad_usage_query_names_its_parameter(http):
    for query in ({"group_by": "tenant"}, {"end_date": "May"}, {"after": "usage"}):
        assert error_of(http.get("/usage", params=query), 400)["param"] in query
    backwards = {"start_date": "2026-02-01", "end_date": "2026-01-01"}
    assert error_of(http.get("/usage", params=backwards), 400)["param"] == "start_date"
