import json
from collections import Counter

import pytest
from django.core.management import call_command

from experiments.simulation.week import DAY, HOUR, WEEK, week_of_jobs


def test_a_week_has_its_load_its_windows_and_a_daily_peak():
    jobs = week_of_jobs(load=0.3, workers=4, seed=0, models=8)

    by_quarter = Counter(int((job.arrival + 3 * HOUR) % DAY // (6 * HOUR)) for job in jobs)
    assert sum(job.work for job in jobs) == pytest.approx(0.3 * 4 * WEEK, rel=0.01)
    assert all(HOUR <= job.deadline - job.arrival <= DAY for job in jobs)
    assert by_quarter[2] > 2.5 * by_quarter[0]
    assert {job.model for job in jobs} == set(range(8))
    assert jobs == week_of_jobs(load=0.3, workers=4, seed=0, models=8)


def test_starting_late_costs_far_less_than_starting_on_any_queue_and_is_on_time(capsys):
    call_command("simulate", "--scenario=autoscale", "--load=0.1", "--seed=7", "--json")

    week = json.loads(capsys.readouterr().out)
    assert week["work_hours"] < week["gpu_hours"] < 0.7 * week["gpu_hours_reactive"]
    assert week["gpu_hours_reactive"] < week["gpu_hours_always_on"] == pytest.approx(4 * 168, 0.01)
    assert week["on_time"] >= 0.99
