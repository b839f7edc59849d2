import json

import pytest
from django.core.management import CommandError
from django.db import transaction
from django.db.models import F
from django.utils import timezone

from billing.models import Hold, Wallet
from experiments.models import Run
from experiments.runs.audit import audit
from experiments.runs.plans import get_run
from scheduling.models import Job, Outcome, RequestTrace
from tests.experiments.played import experiment


def add_one(rows, field):
    return lambda: rows.update(**{field: F(field) + 1})


def edit_timings(change):
    def edit():
        recording = json.loads(Run.objects.get().recording_json)
        change(recording["timings"])
        Run.objects.update(recording_json=json.dumps(recording))

    return edit


def swap(first, second):
    def change(timings):
        timings[0][first], timings[0][second] = timings[0][second], timings[0][first]

    return edit_timings(change)


def test_every_kind_of_disagreement_fails_the_audit(lab, worker):
    lab.run("a", worker)
    assert "a is clean: 4 requests on the simulated engine" in experiment("audit", "a")

    line = Outcome.objects.filter(line=2)
    damage = {
        "it was settled before it was leased": swap(5, 6),
        "it was finished before it was started": swap(8, 9),
        "3 timings, not one for each of its 4": edit_timings(list.pop),
        "its trace differs": lambda: RequestTrace.objects.update(started=None),
        "Line 2: ": add_one(line, "input_tokens"),
        "its answer has no usage": lambda: line.update(body="{}"),
        "3 outcomes for 4": line.delete,
        "Its job was billed for": add_one(Job.objects, "output_tokens"),
        "The ledger's captures": lambda: Job.objects.update(output_rate=5),
        "The hold's captures": add_one(Hold.objects, "captured_micro_usd"),
        "hold is not closed": lambda: Hold.objects.update(closed_at=None),
        "available funds": add_one(Wallet.objects, "available_micro_usd"),
        "is not its worker": lambda: Run.objects.update(workers=["w2"]),
    }
    for complaint, do_damage in damage.items():
        with transaction.atomic():
            do_damage()
            assert complaint in " ".join(audit(get_run("a")))
            for action in ("audit", "compare", "economics"):
                with pytest.raises(CommandError, match="fails its audit"):
                    experiment(action, "a")
            transaction.set_rollback(True)


def test_a_sequential_run_whose_requests_overlapped_fails(lab, worker):
    run = lab.finish(lab.begin("a", "sequential"), worker, at_once=True)
    assert audit(run) == ["w1 ran 4 requests at once, under sequential."]


def test_a_run_outlives_the_retention_of_its_traces_and_answers(lab, worker):
    lab.run("a", worker)
    before = experiment("compare", "a")
    with transaction.atomic():
        RequestTrace.objects.all().delete()
        Outcome.objects.all().delete()
        Job.objects.update(purged_at=timezone.now())
        assert experiment("compare", "a") == before
        transaction.set_rollback(True)
