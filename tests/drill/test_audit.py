"""Each of the audit's checks can fail."""

import copy

import pytest

from experiments.drill.audit import Reference, audit_batch
from experiments.drill.customers import Batch, BatchResults, Line

LINES = (Line("a", "One", 8), Line("b", "Two", 8))


def answer(custom_id):
    usage = {"prompt_tokens": 100, "completion_tokens": 25}
    return {"custom_id": custom_id, "response": {"body": {"choices": ["yes"], "usage": usage}}}


CLEAN = BatchResults(
    {
        "status": "completed",
        "request_counts": {"total": 2, "completed": 2, "failed": 0},
        "inferenceflow": {"cost_micro_usd": 20, "held_micro_usd": 0},
    },
    [answer("a"), answer("b")],
    [],
)
CRASHED = {"custom_id": "b", "error": {"code": "engine_crashed"}}


def findings(results):
    reference = Reference()
    reference.learn(LINES, CLEAN)
    return " ".join(audit_batch(Batch("batch_1", None, LINES), results, reference))


@pytest.mark.parametrize(
    ("spoil", "finding"),
    [
        (lambda d: d.answers.pop(), "b has 0 outcomes"),
        (lambda d: d.answers.pop(), "cost 20 micro-USD, and 10 undisturbed"),
        (lambda d: d.answers.append(answer("a")), "a has 2 outcomes"),
        (lambda d: d.answers.append(answer("c")), "c has 1 outcomes"),
        (lambda d: d.errors.append(CRASHED), "b failed with engine_crashed"),
        (lambda d: d.answers[0]["response"]["body"].update(choices=[]), "the answer to a"),
        (lambda d: d.batch.update(status="expired"), "it is expired"),
        (lambda d: d.batch["request_counts"].update(completed=3), "not those of its files"),
        (lambda d: d.batch["inferenceflow"].update(cost_micro_usd=21), "cost 21"),
        (lambda d: d.batch["inferenceflow"].update(held_micro_usd=1), "still holds 1"),
    ],
)
def test_it_finds(spoil, finding):
    results = copy.deepcopy(CLEAN)
    assert findings(results) == ""

    spoil(results)

    assert finding in findings(results)
