"""Reads a tenant's earlier jobs, by their totals alone, to predict a job's output lengths."""

from scheduling.models import Job
from scheduling.policy import lengths
from scheduling.policy.lengths import HISTORY_JOBS, Lengths, OpenRequests, OutputStats


def lengths_for(job: Job, leased: int = 0) -> Lengths:
    """The job's expected lengths. It needs a revision and a request to run, and may be unsaved."""
    # Running jobs are left out: only their short answers are in so far.
    earlier = Job.objects.filter(
        tenant_id=job.tenant_id,
        revision_id=job.revision_id,
        endpoint=job.endpoint,
        answered_requests__gt=0,
        forces_lengths=False,
        status__in=[Job.Status.FINALIZING, Job.Status.COMPLETED],
    )
    if job.forces_lengths:  # With ignore_eos or min_tokens, natural lengths do not apply.
        earlier = earlier.none()
    history = [_output_stats(each) for each in earlier.order_by("-pk")[:HISTORY_JOBS]]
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
