"""What must be true after any faults, judged by what customers were given."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from billing.pricing import Tokens
from billing.rates import DEFAULT_TIERS
from experiments.drill.customers import Batch, Customer, Delivery, Line, Lines
from experiments.drill.site import Site

_PRICE = DEFAULT_TIERS[timedelta(hours=24)]


class Reference:
    """The answers and bills of an undisturbed run."""

    def __init__(self) -> None:
        self.answers: dict[Line, tuple[Any, Tokens]] = {}
        self.bills: dict[Lines, int] = {}

    def learn(self, lines: Lines, delivery: Delivery) -> None:
        self.bills[lines] = delivery.batch["inferenceflow"]["cost_micro_usd"]
        self.answers.update(zip(lines, map(_essence, delivery.answers), strict=True))

    def bill(self, answered: Lines) -> int:
        """For part of a file, the undisturbed usage of that part at the list price."""
        if answered in self.bills:
            return self.bills[answered]
        return _PRICE.cost(sum((self.answers[line][1] for line in answered), Tokens()))


def audit_batch(batch: Batch, delivery: Delivery, reference: Reference) -> Iterator[str]:
    for finding in (
        *_one_outcome_a_line(batch, delivery),
        *_right_ending(batch, delivery),
        *_same_answers_and_bill(batch, delivery, reference),
    ):
        yield f"{batch.id}: {finding}"


def audit_ledger(site: Site, customers: Sequence[Customer], spent: Counter[str]) -> Iterator[str]:
    """`spent` adds up, by customer, the bills of all batches so far."""
    for customer in customers:
        wallet, left = customer.wallet(), customer.opening_micro_usd - spent[customer.name]
        found = [wallet[f"{part}_micro_usd"] for part in ("available", "held", "debt")]
        if found != [left, 0, 0]:
            yield f"{customer.name}: available, held and debt are {found}, not {[left, 0, 0]}."
    submitted = sum(len(customer.batches) for customer in customers)
    if (jobs := len(site.query("SELECT 1 FROM scheduling_job"))) != submitted:
        yield f"{submitted} batches were submitted, but there are {jobs} jobs."
    if left_over := site.query("SELECT 1 FROM scheduling_request"):
        yield f"{len(left_over)} requests are left over from batches that have ended."
    if (reconciled := site.manage("reconcile")).returncode:
        yield f"The books do not balance: {reconciled.stdout}{reconciled.stderr}".strip()


def _one_outcome_a_line(batch: Batch, delivery: Delivery) -> Iterator[str]:
    outcomes = Counter(line["custom_id"] for line in delivery.answers + delivery.errors)
    submitted = Counter(line.custom_id for line in batch.lines)
    for custom_id in outcomes | submitted:
        if outcomes[custom_id] != submitted[custom_id]:
            yield f"{custom_id} has {outcomes[custom_id]} outcomes."
    counts = [delivery.batch["request_counts"][kind] for kind in ("total", "completed", "failed")]
    if counts != [len(batch.lines), len(delivery.answers), len(delivery.errors)]:
        yield f"its counts, {counts}, are not those of its files."


def _right_ending(batch: Batch, delivery: Delivery) -> Iterator[str]:
    was_cancelled = batch.answered_when_cancelled is not None
    if (status := delivery.batch["status"]) != ("cancelled" if was_cancelled else "completed"):
        yield f"it is {status}."
    if was_cancelled and len(delivery.answers) != batch.answered_when_cancelled:
        yield "answers were accepted or lost after it was cancelled."
    for line in delivery.errors:
        code = (line["error"] or line["response"]["body"]["error"])["code"]
        is_poison = line["custom_id"] == batch.poison
        if code != ("engine_crashed" if is_poison else was_cancelled and "batch_cancelled"):
            yield f"{line['custom_id']} failed with {code}."


def _same_answers_and_bill(batch: Batch, delivery: Delivery, reference: Reference) -> Iterator[str]:
    given = {answer["custom_id"]: _essence(answer) for answer in delivery.answers}
    answered = tuple(line for line in batch.lines if line.custom_id in given)
    for line in answered:
        if given[line.custom_id] != reference.answers.get(line):
            yield f"the answer to {line.custom_id} is not that of the undisturbed run."
    money = delivery.batch["inferenceflow"]
    due = reference.bill(tuple(line for line in answered if line in reference.answers))
    if money["cost_micro_usd"] != due:
        yield f"it cost {money['cost_micro_usd']} micro-USD, and {due} undisturbed."
    if money["held_micro_usd"]:
        yield f"it still holds {money['held_micro_usd']} micro-USD."


def _essence(answer: dict[str, Any]) -> tuple[Any, Tokens]:
    """Without the id and the time, which differ between runs."""
    body = answer["response"]["body"]
    usage = body["usage"]
    return body["choices"], Tokens(usage["prompt_tokens"], usage["completion_tokens"])
