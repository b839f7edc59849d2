"""What a tenant's answers say of a job's output lengths. Only jobs' totals are read."""

from scheduling.models import Job
from scheduling.policy.lengths import (
    HISTORY_JOBS,
    Lengths,
    OpenRequests,
    OutputStats,
    expect_lengths,
)


def lengths_for(job: Job, leased: int = 0) -> Lengths:
    """The job needs its revision and a request to run. It need not be saved."""
    # A running job has had only its short answers so far.
    earlier = Job.objects.filter(
        tenant_id=job.tenant_id,
        revision_id=job.revision_id,
        endpoint=job.endpoint,
        answered_requests__gt=0,
        forces_lengths=False,
        status__in=[Job.Status.FINALIZING, Job.Status.COMPLETED],
    )
    if job.forces_lengths:  # Where the model would have stopped says nothing of it.
        earlier = earlier.none()
    history = [_answers(each) for each in earlier.order_by("-pk")[:HISTORY_JOBS]]
    pending = OpenRequests(
        count=job.requests_to_run,
        limit=job.worst_case_to_run.output / job.requests_to_run,
        input=job.worst_case_to_run.input / job.requests_to_run,
        highest_limit=job.highest_limit,
    )
    return expect_lengths(
        pending, history, _answers(job) if job.answered_requests else None, leased
    )


def _answers(job: Job) -> OutputStats:
    return OutputStats.of_totals(
        count=job.answered_requests - job.copied_requests,
        inputs=job.input_tokens - job.copied_input_tokens,
        outputs=job.output_tokens - job.copied_output_tokens,
        squares=job.output_squares,
        limits=job.answered_limit,
        longest=job.longest_output,
    )
