from datetime import UTC, datetime, timedelta

from billing.models import Hold, Posting
from scheduling.models import Job
from tests.admin.pages import panel, predict, url

NOON = datetime(2025, 3, 1, 12, tzinfo=UTC)


def after(seconds):
    return NOON + timedelta(seconds=seconds)


def test_a_finished_job_shows_its_timeline_prediction_errors_and_bill(operator, job):
    predict(job, 3000, bound=3500, first=True, made_at=NOON)
    Hold.objects.update(captured_micro_usd=500_000, refunded_micro_usd=250_000, held_micro_usd=0)
    Job.objects.update(
        status="completed",
        created_at=NOON,
        validated_at=after(2),
        in_progress_at=after(2),
        deadline_at=after(3600),
        finalizing_at=after(3720),
        completed_at=after(3721),
        errors_by_code={"timeout": 2, "context_length_exceeded": 1200},
        input_tokens=1_000_000,
        output_tokens=1_000_000,
    )

    page = operator.get(url("change", Job, job.pk))

    assert panel(page, "timeline") == (
        "Timeline Created 2025-03-01 12:00:00 Validated +2s 2025-03-01 12:00:02 "
        "Admitted +2s 2025-03-01 12:00:02 Deadline +1h 2025-03-01 13:00:00 "
        "Last request ended +1h2m 2025-03-01 13:02:00 Completed +1h2m 2025-03-01 13:02:01"
    )
    assert (
        "First 2025-03-01 12:50:00 2025-03-01 12:58:20 Real 2025-03-01 13:02:01 12m1s later"
    ) in panel(page, "prediction")
    assert "context_length_exceeded 1,200 timeout 2" in panel(page, "errors")
    assert panel(page, "bill").endswith(
        "Output 1,000,000 tokens at $0.40 a million "
        "Charged $0.50 Refunded, as it was late -$0.25 Cost $0.25"
    )
    assert "Cancel job" not in page.text


def test_a_waiting_job_says_why_and_leads_to_its_postings(operator, job):
    page = operator.get(url("change", Job, job.pk))
    postings = operator.get(url("changelist", Posting), {"hold__id__exact": job.hold_id})

    assert "No worker is ready for this model" in panel(page, "summary")
    assert [posting.kind for posting in postings.context["cl"].result_list] == ["hold"]


def test_a_job_that_was_never_admitted_shows_its_errors_and_no_bill(operator, job):
    fault = {"code": "invalid_json", "message": "Not JSON.", "line": 7}
    Job.objects.update(status="failed", hold=None, revision=None, total_requests=0, errors=[fault])

    page = operator.get(url("change", Job, job.pk))

    assert panel(page, "errors") == "Errors Line 7: Not JSON. invalid_json"
    assert "costs nothing" in panel(page, "bill")
