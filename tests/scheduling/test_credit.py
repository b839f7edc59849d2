"""Holds, from admission to the end. A line here costs 11 to read and 2 for each output token."""

from billing import ledger
from scheduling.jobs.queries import waiting_reasons
from tests.factories import chat_line, make_customer
from tests.scheduling.harness import fresh, lines_of


def long_lines(count):
    return [chat_line(f"r{n}", max_tokens=1000) for n in range(count)]


def test_admission_holds_the_likely_cost_and_not_the_worst(harness, customer):
    job = harness.submit(customer, long_lines(100))

    assert job.hold.held_micro_usd == 100 * (11 + 2 * 256) * 5 // 4


def test_admission_holds_no_more_than_the_worst_case_or_the_cap(harness, customer):
    assert harness.submit(customer, 10).hold.held_micro_usd == 10 * 211
    assert harness.submit(customer, 10, max_cost_micro_usd=500).hold.held_micro_usd == 500


def test_too_little_credit_fails_the_job_with_nothing_held(harness):
    poor = make_customer("poor", 2109)
    job = harness.submit(poor, 10)

    assert (job.status, job.errors[0]["code"], job.hold) == ("failed", "insufficient_credit", None)
    assert (poor.wallet.available_micro_usd, job.requests.count()) == (2109, 0)


def test_debt_blocks_admission(harness, customer):
    ledger.reverse(customer.tenant.pk, 10_000_001, source="dispute")

    assert "owes" in harness.submit(customer, 1).errors[0]["message"]


def test_a_hold_grows_from_the_wallet(harness, customer):
    job = harness.submit(customer, long_lines(20))
    harness.run(harness.start_worker(), output_tokens=1000)

    assert (fresh(job).status, fresh(job).hold.cost_micro_usd) == ("completed", 20 * 2011)


def test_a_job_that_runs_out_of_credit_releases_its_hold_waits_and_resumes(harness):
    customer = make_customer("thrifty", 7000)
    job, worker = harness.submit(customer, long_lines(10)), harness.start_worker()
    harness.run(worker, output_tokens=1000)

    job, wallet = fresh(job), customer.wallet
    assert (job.status, job.answered_requests) == ("in_progress", 3)
    assert (wallet.available_micro_usd, wallet.held_micro_usd) == (7000 - 3 * 2011, 0)
    assert "credit" in waiting_reasons([job])[job.pk]

    ledger.credit(customer.tenant.pk, 100_000, source="top-up")
    harness.run(worker, output_tokens=1000)
    assert fresh(job).answered_requests == 10


def test_jobs_that_each_hold_too_little_do_not_block_each_other(harness):
    customer = make_customer("thrifty", 2700)  # Four opening holds, or one worst case.
    jobs = [harness.submit(customer, long_lines(1)) for _ in range(4)]
    worker = harness.start_worker()
    for _ in jobs:
        harness.run(worker, output_tokens=10)
        harness.run(worker, output_tokens=10)

    assert [fresh(job).status for job in jobs] == ["completed"] * 4


def test_the_earliest_deadline_is_funded_first(harness):
    customer = make_customer("thrifty", 2700)
    harness.submit(customer, long_lines(1), window="3d")
    soon = harness.submit(customer, long_lines(1), window="2d")
    worker = harness.start_worker()
    worker.take()

    assert [lease.job for lease in worker.leases] == [soon.public_id]


def test_a_job_without_credit_leaves_its_room_to_others(harness, customer):
    harness.submit(make_customer("thrifty", 7000), long_lines(10))
    harness.submit(customer, 100)

    assert len(harness.start_worker(slots=16).take()) == 24


def test_max_cost_ends_a_job_only_when_nothing_more_could_fit(harness, customer):
    job = harness.submit(customer, 100, max_cost_micro_usd=1000)
    harness.run(harness.start_worker(), output_tokens=10)

    job = fresh(job)
    # Each answer costs 31, and the next is leased while its worst case of 211 fits.
    assert (job.status, job.answered_requests, job.hold.cost_micro_usd) == ("completed", 26, 806)
    assert job.errors_by_code == {"max_cost_reached": 74}
    assert {line["error"]["code"] for line in lines_of(job.error_file)} == {"max_cost_reached"}
