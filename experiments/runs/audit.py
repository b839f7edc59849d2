"""Read-only checks that a run's timings, usage, charges and ledger agree."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec
from django.db.models import Sum

from billing.errors import DomainError
from billing.models import Posting, Wallet
from billing.pricing import Tokens
from experiments.models import Run
from experiments.records.recording import Timing
from experiments.runs.figures import measure_segment, segments_of
from experiments.runs.recorder import read_timings
from scheduling.models import Job


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Answer(msgspec.Struct):
    usage: _Usage


def audit(run: Run) -> list[str]:
    """One sentence for each problem with the run. Empty if it is clean."""
    job = run.job
    if job is None or not run.finished_at:
        return ["It has not finished: repeat its `experiment run` command to resume it."]
    if job.status != Job.Status.COMPLETED:
        causes = "".join(f" {error['message']}" for error in job.errors[:1])
        return [f"Its job {job} is {job.status}.{causes}"]
    checks = (_timing_problems, _policy_problems, _usage_problems, _money_problems)
    return [problem for check in checks for problem in check(run, job)]


def require_clean(run: Run) -> Job:
    problems, job = audit(run), run.job
    if problems or job is None:
        raise DomainError(f"{run} fails its audit, so its figures are not shown. {problems[0]}")
    return job


def caveats(run: Run) -> list[str]:
    """Notes on what affects a finished run's figures without invalidating them."""
    segments, foreign = segments_of(run.recording), run.recording.foreign_requests
    restarts = len({(s.worker, s.generation) for s in segments}) - len({s.worker for s in segments})
    interruptions = len({segment.session for segment in segments}) - 1
    notes = {
        f"{foreign:,} request(s) of other jobs shared its workers.": foreign,
        f"It was interrupted {interruptions} time(s). The pauses are left out.": interruptions,
        f"Its workers restarted {restarts} time(s). The outages are left out.": restarts,
    }
    return [note for note, count in notes.items() if count > 0]


def _timing_problems(run: Run, job: Job) -> Iterator[str]:
    timings, requests = run.recording.timings, run.corpus.requests
    if [timing.line for timing in timings] != list(range(1, requests + 1)):
        yield f"It has {len(timings):,} timings, not one for each of its {requests:,} lines."
    for timing in timings:
        yield from _order_problems(timing, run)
    recorded = set(timings)
    for trace in read_timings(job):
        if trace not in recorded:
            yield f"Line {trace.line}: its trace differs from the run's copy."


def _order_problems(timing: Timing, run: Run) -> Iterator[str]:
    control = [
        ("planned", run.created_at.timestamp()),
        ("leased", timing.leased),
        ("settled", timing.settled),
    ]
    worker = [("taken", timing.taken), ("started", timing.started), ("finished", timing.finished)]
    clock: Sequence[tuple[str, float | None]]
    for clock in (control, worker):
        for (earlier, first), (later, second) in itertools.pairwise(clock):
            if first is None or second is None:
                yield f"Line {timing.line}: it lacks the time when it was {earlier} or {later}."
            elif second < first:
                yield f"Line {timing.line}: it was {later} before it was {earlier}."


def _policy_problems(run: Run, job: Job) -> Iterator[str]:
    yield from (f"While it ran, {problem}." for problem in run.policy_faults)
    if job.revision_id != run.revision_id:
        yield f"It ran on {job.revision}, not {run.revision}."
    for segment in map(measure_segment, segments_of(run.recording)):
        if segment.worker not in run.workers:
            yield f"{segment.worker} answered {segment.requests} request(s), and is not its worker."
        if run.slots and segment.most_in_engine > run.slots:
            most = segment.most_in_engine
            yield f"{segment.worker} ran {most} requests at once, under {run.policy_label}."


def _usage_problems(run: Run, job: Job) -> Iterator[str]:
    traced = {t.line: Tokens(t.input_tokens, t.output_tokens) for t in run.recording.timings}
    if job.answered_requests != run.corpus.requests:
        yield f"{job.answered_requests:,} of {run.corpus.requests:,} requests were answered."
    if (total := sum(traced.values(), Tokens())) != job.usage:
        yield f"Its job was billed for {_text(job.usage)}, but its lines add up to {_text(total)}."
    if job.purged_at:  # Retention has deleted the answers.
        return
    if (outcomes := job.outcomes.count()) != run.corpus.requests:
        yield f"Its job has {outcomes:,} outcomes for {run.corpus.requests:,} requests."
    asked = [body["max_tokens"] for body in run.corpus.bodies()]
    for outcome in job.outcomes.filter(error_code="", line__lte=len(asked)).iterator():
        line, billed = outcome.line, Tokens(outcome.input_tokens, outcome.output_tokens)
        for source, tokens in (("answer", _usage_in(outcome.body)), ("trace", traced.get(line))):
            if tokens != billed:
                yield f"Line {line}: {_text(billed)} were billed; its {source} has {_text(tokens)}."
        if billed.output != asked[line - 1]:
            yield f"Line {line}: {billed.output} tokens came out, not {asked[line - 1]}."


def _money_problems(run: Run, job: Job) -> Iterator[str]:
    if (jobs := run.tenant.jobs.count()) != 1:
        yield f"It has {jobs} jobs, and should have paid for one."
    if job.hold is None or job.hold.closed_at is None:
        yield "Its job's hold is not closed."
        return
    postings = Posting.objects.filter(wallet=run.tenant_id).values_list("kind")
    posted = dict.fromkeys(Posting.Kind.values, 0)
    posted.update(postings.annotate(Sum("amount_micro_usd")))
    wallet, cost = Wallet.objects.get(pk=run.tenant_id), job.price.cost(job.usage)
    left = posted["credit"] + posted["refund"] - cost
    figures = {
        "The ledger's captures": (posted["capture"], cost),
        "The ledger's releases": (posted["release"], posted["hold"] - cost),
        "The hold's captures": (job.hold.captured_micro_usd, cost),
        "The hold's refunds": (job.hold.refunded_micro_usd, posted["refund"]),
        "The wallet's held funds": (wallet.held_micro_usd, 0),
        "The wallet's available funds": (wallet.available_micro_usd, left),
    }
    for what, (found, expected) in figures.items():
        if found != expected:
            yield f"{what} are {found} micro-USD, and should be {expected}."


def _usage_in(body: str) -> Tokens | None:
    try:
        usage = msgspec.json.decode(body, type=_Answer).usage
    except msgspec.DecodeError:
        return None
    return Tokens(usage.prompt_tokens, usage.completion_tokens)


def _text(tokens: Tokens | None) -> str:
    return f"{tokens.input} + {tokens.output} tokens" if tokens else "no usage"
