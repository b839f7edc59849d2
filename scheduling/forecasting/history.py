"""What earlier jobs say of coming ones: their output lengths, and their rate of arrival."""

import functools
from datetime import datetime, timedelta

from django.db.models import F, Value
from django.db.models.functions import Coalesce

from scheduling.models import Job
from scheduling.policy import lengths
from scheduling.policy.arrivals import RECENT_JOBS, Arrival, Traffic
from scheduling.policy.lengths import HISTORY_JOBS, Lengths, OpenRequests, OutputStats

_ALIKE = (
    "tenant_id",
    "revision_id",
    "adapter_id",
    "endpoint",
    "kind",
)  # Such jobs have answers of similar lengths.
_TRAFFIC_AGE = timedelta(days=1)


class LengthHistory:
    """Expected output lengths, for many jobs. Those of one tenant and kind share one query."""

    def __init__(self) -> None:
        self._earlier = functools.cache(_earlier_outputs)

    def lengths_for(self, job: Job, leased: int = 0) -> Lengths:
        """The job's lengths. It needs a revision and a request to run, and may be unsaved."""
        if job.forces_lengths:  # With ignore_eos or min_tokens, natural lengths do not apply.
            return _expect_lengths(job, [], leased)
        alike = {name: getattr(job, name) for name in _ALIKE}
        return _expect_lengths(job, self._earlier(**alike), leased)


def lengths_for(job: Job, leased: int = 0) -> Lengths:
    return LengthHistory().lengths_for(job, leased)


def _earlier_outputs(**alike: object) -> list[OutputStats]:
    # Running jobs are left out: only their short answers are in so far.
    earlier = Job.objects.filter(
        **alike,
        answered_requests__gt=0,
        forces_lengths=False,
        status__in=[Job.Status.FINALIZING, Job.Status.COMPLETED],
    )
    return [_output_stats(each) for each in earlier.order_by("-pk")[:HISTORY_JOBS]]


def _expect_lengths(job: Job, history: list[OutputStats], leased: int) -> Lengths:
    pending = OpenRequests(
        count=job.requests_to_run,
        limit=job.worst_case_to_run.output / job.requests_to_run,
        input=job.worst_case_to_run.input / job.requests_to_run,
        highest_limit=job.highest_limit,
    )
    own = _output_stats(job) if job.answered_requests else None
    return lengths.expect_lengths(pending, history, own, leased)


def _output_stats(job: Job) -> OutputStats:
    return OutputStats.of_totals(
        count=job.answered_requests - job.copied_requests,
        inputs=job.input_tokens - job.copied_input_tokens,
        outputs=job.output_tokens - job.copied_output_tokens,
        squares=job.output_squares,
        limits=job.answered_limit,
        longest=job.longest_output,
    )


def recent_traffic(revision_id: int, now: datetime) -> Traffic:
    """The jobs that were admitted lately. A calibration, whose predictions are deleted, is left
    out."""
    jobs = Job.objects.filter(
        revision=revision_id, predictions__is_first=True, in_progress_at__gt=now - _TRAFFIC_AGE
    )
    rows = jobs.order_by("-pk").values(
        *("tenant_id", "created_at", "deadline_at", "in_progress_at", "strict", "lengths"),
        ended_at=Coalesce("finalizing_at", "cancelling_at", Value(now)),
        requests_run=F("total_requests")
        - F("failed_requests")
        - F("copied_requests")
        - F("open_repeats"),
        input=F("input_tokens")
        + F("open_input_tokens")
        - F("copied_input_tokens")
        - F("open_repeat_input"),
        computed_share=1 - F("shared_input_share"),
    )
    return Traffic.of(
        [
            Arrival(
                tenant_id=row["tenant_id"],
                created=(now - row["created_at"]).total_seconds(),
                started=(now - row["in_progress_at"]).total_seconds(),
                ended=(now - row["ended_at"]).total_seconds(),
                window=(row["deadline_at"] - row["created_at"]).total_seconds(),
                promised=row["strict"],
                requests=row["requests_run"],
                mean_input=row["computed_share"] * row["input"] / row["requests_run"],
                mean_output=row["lengths"]["mean"],
            )
            for row in rows[:RECENT_JOBS]
            if row["requests_run"] > 0
        ]
    )
