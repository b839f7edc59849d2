"""The actions of `inferenceflow experiment` that make and read runs."""

import contextlib
import signal
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from django.core.management.base import CommandError

from billing.errors import DomainError
from billing.money import parse_usd
from billing.pricing import Price
from experiments.models import Run
from experiments.output import Output, aligned, write_file
from experiments.records.corpus import Corpus
from experiments.runs import comparison, statement
from experiments.runs.audit import audit, caveats
from experiments.runs.plans import RunPlan, get_run
from experiments.runs.runner import InterruptedRunError, Runner
from inferenceflow.stack.options import IntRange
from scheduling.policy.durations import parse_duration
from workers.messages import MAX_SLOTS

INTERRUPTED = 130
_MOST_PROBLEMS_SHOWN = 20


def run_arguments(parser: ArgumentParser) -> None:
    add, usual = parser.add_argument, Corpus(requests=1)
    add("name", metavar="NAME")
    add("--policy", choices=Run.Policy.values, required=True)
    add("--requests", type=IntRange(1, 10**9), required=True, metavar="N")
    about = "of each worker, for the fixed policy (default: what it was started with)"
    add("--slots", type=IntRange(1, MAX_SLOTS), metavar="N", help=about)
    add("--model", help="a served model (default: the one that has ready workers)")
    length, about = IntRange(1, 10**6), "a request's mean (default: %(default)s)"
    add("--input-words", type=length, default=usual.input_words, metavar="N", help=about)
    add("--output-tokens", type=length, default=usual.output_tokens, metavar="N", help=about)
    add("--seed", type=IntRange(0, 2**32), default=usual.seed, metavar="N")
    add("--allow-traffic", action="store_true", help="start even if other jobs are running")


def run(options: Namespace, output: Output) -> None:
    """Run a synthetic corpus under one slot policy. The same command resumes it."""
    corpus = Corpus(
        requests=options.requests,
        input_words=options.input_words,
        output_tokens=options.output_tokens,
        seed=options.seed,
    )
    plan = RunPlan(
        name=options.name,
        policy=options.policy,
        corpus=corpus,
        slots=options.slots,
        model=options.model,
        allow_traffic=options.allow_traffic,
    )
    try:
        with _stop_signals() as stop:
            columns = comparison.compare([Runner(output.say, stop).run(plan)])
    except InterruptedRunError as error:
        raise CommandError(str(error), returncode=INTERRUPTED) from None
    output.result(columns[0].as_json(), _comparison_lines(columns))


def name_argument(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")


def cancel(options: Namespace, output: Output) -> None:
    """Give up an interrupted run, and cancel its job."""
    Runner(output.say).cancel(get_run(options.name))
    output.result({"name": options.name, "cancelled": True}, [f"{options.name} is cancelled."])


def list_runs(options: Namespace, output: Output) -> None:
    """List the runs."""
    head = ["name", "state", "policy", "engine", "requests"]
    rows = [
        [run.name, _state(run), run.policy_label, run.engine, run.corpus.requests]
        for run in Run.objects.defer("recording_json").order_by("pk")
    ]
    cells = [[word.upper() for word in head], *([str(cell) for cell in row] for row in rows)]
    data = [dict(zip(head, row, strict=True)) for row in rows]
    output.result(data, aligned(cells, left=4) if rows else ["No runs yet."])


def audit_run(options: Namespace, output: Output) -> None:
    """Check a run's timings, usage, charges and ledger. Exits 0 only if they agree."""
    run = get_run(options.name)
    problems, notes = audit(run), caveats(run) if run.finished_at else []
    verdict = (
        f"{run} is clean: {run.corpus.requests:,} requests on {run.engine_label}. Every timing is "
        "in order, the policy held, and usage, charges and ledger agree."
    )
    output.result(
        {
            "name": run.name,
            "engine": run.engine,
            "clean": not problems,
            "faults": problems,
            "caveats": notes,
        },
        [*(problems[:_MOST_PROBLEMS_SHOWN] or [verdict]), *notes],
    )
    if problems:
        raise CommandError(f"{run} fails its audit, with {len(problems):,} problem(s).")


def compare_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="+", metavar="NAME")
    about = "the HTML report (default: %(default)s)"
    add("-o", "--output", type=Path, default=Path("comparison.html"), metavar="FILE", help=about)
    add("--hourly-usd", metavar="USD", help="of all the workers (default: an instance's quote)")


def compare(options: Namespace, output: Output) -> None:
    """Set runs side by side, in a table and an HTML report."""
    from experiments.runs.report import render_report  # Matplotlib is slow to load.

    runs = [get_run(name) for name in dict.fromkeys(options.names)]
    columns = comparison.compare(runs, hourly_micro_usd=_usd(options.hourly_usd))
    write_file(options.output, render_report(columns))
    output.result([column.as_json() for column in columns], _comparison_lines(columns))
    output.say(f"The report is in {options.output}.")


def economics_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    about = "USD for a million tokens elsewhere, such as 0.15,0.60"
    parser.add_argument("--reference-price", metavar="INPUT,OUTPUT", help=about)
    add = parser.add_argument_group("a machine that InferenceFlow did not rent").add_argument
    add("--hourly-usd", metavar="USD", help="of all the workers")
    add("--storage-usd", metavar="USD", help="over the whole uptime")
    add("--ancillary-usd", metavar="USD", help="traffic and other fees, over the whole uptime")
    add("--uptime", metavar="DURATION", help="the time paid for (default: the run's own)")
    add = parser.add_argument_group("the provider's invoice, which is stored").add_argument
    add("--invoice-usd", metavar="USD", help="its total, with every fee")
    add("--attested-by", metavar="NAME", help="who has read it")


def economics(options: Namespace, output: Output) -> None:
    """Work out the cost of a million tokens, and the margin, over all the paid uptime."""
    run, reference = get_run(options.name), _price(options.reference_price)
    own = statement.OwnMachine(
        hourly_micro_usd=_usd(options.hourly_usd),
        storage_micro_usd=_usd(options.storage_usd),
        ancillary_micro_usd=_usd(options.ancillary_usd),
        uptime=None if options.uptime is None else parse_duration(options.uptime),
    )
    if (total := _usd(options.invoice_usd)) is not None:
        statement.attest(run, own, total_micro_usd=total, by=options.attested_by or "")
    elif options.attested_by:
        raise DomainError("--attested-by goes with --invoice-usd.")
    report = statement.build(run, own, reference)
    tokens, names = report.work.tokens, ", ".join(each.name for each in report.counted)
    lines = [
        run.setting_label,
        f"{tokens.input:,} input and {tokens.output:,} output tokens in "
        f"{report.work.working_seconds:,.1f} s, from {names}",
        *report.notes,
    ]
    for table in report.tables():
        lines += ["", *aligned(table)]
    output.result(report.as_json(), lines)


def _comparison_lines(columns: list[comparison.Column]) -> list[str]:
    table = aligned(comparison.table(columns))
    return [*comparison.heading(columns), *comparison.notes(columns), "", *table]


def _state(run: Run) -> str:
    job = run.job
    if job and job.status not in (job.Status.VALIDATING, job.Status.IN_PROGRESS):
        return job.status
    return "interrupted" if run.settings_before is None else "running"


def _usd(text: str | None) -> int | None:
    return None if text is None else parse_usd(text)


def _price(text: str | None) -> Price | None:
    if text is None:
        return None
    if text.count(",") != 1:
        raise DomainError(
            f"{text[:40]!r} is not a price: write INPUT,OUTPUT in USD for a million tokens, such "
            "as 0.15,0.60."
        )
    return Price(*map(parse_usd, text.split(",")))


@contextlib.contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second kills the process; beat cleans up."""
    stop, signums = threading.Event(), (signal.SIGINT, signal.SIGTERM)

    def ask(*_: object) -> None:
        stop.set()
        for signum in signums:
            signal.signal(signum, signal.SIG_DFL)

    earlier = {signum: signal.signal(signum, ask) for signum in signums}
    try:
        yield stop
    finally:
        for signum, handler in earlier.items():
            signal.signal(signum, handler)
