import json

import pytest
from django.core.management import call_command

from experiments.simulation.pools import LOAD_SECONDS, PoolRun
from experiments.simulation.week import HOUR, WeekJob


def job(number, model, work, deadline):
    times = {"arrival": 0, "deadline": deadline, "work": work, "estimated_work": work}
    return WeekJob(id=number, tenant_id=0, model=model, **times)


def test_a_simulated_worker_pays_for_each_load_and_runs_one_model_at_a_time():
    run = PoolRun([job(0, 0, 600, 2 * HOUR), job(1, 1, 600, HOUR)], workers=1).run()

    assert run.loads == 2
    assert run.ends[1] == pytest.approx(LOAD_SECONDS + 600, abs=30)
    assert run.ends[0] == pytest.approx(2 * (LOAD_SECONDS + 600), abs=60)


@pytest.mark.slow
def test_eight_models_on_two_workers_are_on_time_at_sixty_percent_load(capsys):
    call_command("simulate", "--scenario", "pool", "--json")

    figures = json.loads(capsys.readouterr().out)
    assert (figures["simulated"], figures["load"], figures["models"]) == (True, 0.6, 8)
    assert figures["on_time"] >= 0.99
