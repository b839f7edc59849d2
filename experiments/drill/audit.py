"""The invariants that must hold after any faults, checked against what customers received."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from billing.pricing import Tokens
from billing.rates import DEFAULT_TIERS
from experiments.drill.customers import Batch, BatchResults, Customer, Line, Lines
from experiments.drill.target import Target

_PRICE = DEFAULT_TIERS[timedelta(hours=24)]


class Reference:
    """The answers and bills of an undisturbed run."""

    def __init__(self) -> None:
        self.answers: dict[Line, tuple[Any, Tokens]] = {}
        self.bills: dict[Lines, int] = {}

    def learn(self, lines: Lines, results: BatchResults) -> None:
        self.bills[lines] = results.batch["inferenceflow"]["cost_micro_usd"]
        self.answers.update(zip(lines, map(_comparable, results.answers), strict=True))

    def bill(self, answered: Lines) -> int:
        """The micro-USD due for these lines: the undisturbed bill, or the usage at list price."""
        if answered in self.bills:
            return self.bills[answered]
        return _PRICE.cost(sum((self.answers[line][1] for line in answered), Tokens()))


def audit_batch(batch: Batch, results: BatchResults, reference: Reference) -> Iterator[str]:
    for finding in (
        *_one_outcome_per_line(batch, results),
        *_expected_status(batch, results),
        *_matches_reference(batch, results, reference),
    ):
        yield f"{batch.id}: {finding}"


def audit_ledger(
    target: Target, customers: Sequence[Customer], spent: Counter[str]
) -> Iterator[str]:
    """Yield each problem with wallets, jobs or the ledger. `spent` sums bills by customer."""
    for customer in customers:
        wallet, left = customer.wallet(), customer.opening_micro_usd - spent[customer.name]
        found = [wallet[f"{part}_micro_usd"] for part in ("available", "held", "debt")]
        if found != [left, 0, 0]:
            yield f"{customer.name}: available, held and debt are {found}, not {[left, 0, 0]}."
    submitted = sum(len(customer.batches) for customer in customers)
    jobs = len(target.query("SELECT 1 FROM scheduling_job WHERE kind = 'batch'"))
    if jobs != submitted:
        yield f"{submitted} batches were submitted, but there are {jobs} jobs."
    if left_over := target.query("SELECT 1 FROM scheduling_request"):
        yield f"{len(left_over)} requests are left over from batches that have ended."
    if (reconciled := target.manage("reconcile")).returncode:
        yield f"Reconciliation fails: {reconciled.stdout}{reconciled.stderr}".strip()


def _one_outcome_per_line(batch: Batch, results: BatchResults) -> Iterator[str]:
    outcomes = Counter(line["custom_id"] for line in results.answers + results.errors)
    submitted = Counter(line.custom_id for line in batch.lines)
    for custom_id in outcomes | submitted:
        if outcomes[custom_id] != submitted[custom_id]:
            yield f"{custom_id} has {outcomes[custom_id]} outcomes."
    counts = [results.batch["request_counts"][kind] for kind in ("total", "completed", "failed")]
    if counts != [len(batch.lines), len(results.answers), len(results.errors)]:
        yield f"its counts, {counts}, are not those of its files."


def _expected_status(batch: Batch, results: BatchResults) -> Iterator[str]:
    was_cancelled = batch.answered_when_cancelled is not None
    if (status := results.batch["status"]) != ("cancelled" if was_cancelled else "completed"):
        yield f"it is {status}."
    if was_cancelled and len(results.answers) != batch.answered_when_cancelled:
        yield "answers were accepted or lost after it was cancelled."
    for line in results.errors:
        code = (line["error"] or line["response"]["body"]["error"])["code"]
        is_poison = line["custom_id"] == batch.poison
        if code != ("engine_crashed" if is_poison else was_cancelled and "batch_cancelled"):
            yield f"{line['custom_id']} failed with {code}."


def _matches_reference(batch: Batch, results: BatchResults, reference: Reference) -> Iterator[str]:
    given = {answer["custom_id"]: _comparable(answer) for answer in results.answers}
    answered = tuple(line for line in batch.lines if line.custom_id in given)
    for line in answered:
        if given[line.custom_id] != reference.answers.get(line):
            yield f"the answer to {line.custom_id} is not that of the undisturbed run."
    money = results.batch["inferenceflow"]
    due = reference.bill(tuple(line for line in answered if line in reference.answers))
    if money["cost_micro_usd"] != due:
        yield f"it cost {money['cost_micro_usd']} micro-USD, and {due} undisturbed."
    if money["held_micro_usd"]:
        yield f"it still holds {money['held_micro_usd']} micro-USD."


def _comparable(answer: dict[str, Any]) -> tuple[Any, Tokens]:
    """An answer's choices and usage, without the id and time that differ between runs."""
    body = answer["response"]["body"]
    usage = body["usage"]
    return body["choices"], Tokens(usage["prompt_tokens"], usage["completion_tokens"])
