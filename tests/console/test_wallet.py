import pytest

from billing import ledger
from billing.models import TopUp
from billing.money import format_usd
from scheduling.models import Job
from scheduling.singles.calls import Call
from scheduling.singles.submission import submit
from tests.api.single_calls import MESSAGES
from tests.api.test_top_ups import stand_in  # noqa: F401
from tests.console.pages import answer, link, text_of, token_of
from tests.factories import CHAT
from tests.scheduling.harness import fresh

WALLET = "/account/"


def test_the_page_shows_what_is_held_and_what_was_spent(browser, customer, harness):
    done = harness.submit(customer, 3)
    answer(harness, harness.start_worker())
    running = harness.submit(customer, 3)
    cost, held = fresh(done).hold.cost_micro_usd, running.hold.held_micro_usd

    page = browser.get(WALLET)

    available = format_usd(10_000_000 - cost - held)
    assert f"Available {available} for new batches Held {format_usd(held)}" in text_of(page)
    assert f"{format_usd(cost)} for 3 answers</title>" in page.text
    assert link(page, str(done)) == f"/batches/{done}"
    credits = text_of(browser.get(WALLET, {"kind": "credit"}))
    assert ("Opening credit +$10.00" in credits, str(done) in credits) == (True, False)


def test_debt_is_shown(browser, customer):
    ledger.reverse(customer.tenant.pk, 12_000_000, source="test", memo="Disputed")

    assert "Owed $2.00 no batch starts" in text_of(browser.get(WALLET))


def test_a_top_up_sent_twice_opens_one_payment_page(browser, stand_in):  # noqa: F811
    form = token_of(browser.get(WALLET)) | {"amount": "$12.50"}

    replies = [browser.post("/account/top-up", form) for _ in range(2)]

    top_up = TopUp.objects.get()
    assert [reply.url for reply in replies] == [top_up.url] * 2
    assert (top_up.amount_micro_usd, len(stand_in.calls)) == (12_500_000, 1)


@pytest.mark.parametrize(("amount", "cause"), [("ten", "not an amount"), ("0.10", "from $0.50")])
def test_a_bad_amount_is_explained(browser, amount, cause):
    assert cause in text_of(browser.post("/account/top-up", {"amount": amount}, follow=True))
    assert not TopUp.objects.exists()


def test_single_requests_count_as_usage_but_are_not_among_the_batches(browser, customer, harness):
    worker = harness.start_worker()
    submit(Call(api_key=customer.key, endpoint=CHAT, model="tiny", body={"messages": MESSAGES}))
    answer(harness, worker)
    rolling = Job.objects.get()

    page = browser.get(WALLET)

    assert f"{format_usd(rolling.hold.cost_micro_usd)} for 1 answer</title>" in page.text
    assert ("Single requests" in page.text, rolling.public_id in page.text) == (True, False)
    assert "No batches yet" in browser.get("/").text
    assert browser.get(f"/batches/{rolling}").status_code == 404
