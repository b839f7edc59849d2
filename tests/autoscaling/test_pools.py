from django.utils import timezone

from scheduling.forecasting.planning import planned_workers, refresh_recommendations
from scheduling.forecasting.scaling import desired_workers
from tests.autoscaling.test_autoscaler import launcher, step
from tests.pools.conftest import lines, measured, pooled

__all__ = ["launcher", "measured", "pooled", "step"]


def test_a_worker_is_started_only_for_work_that_the_pool_would_finish_late(
    harness, customer, launcher, step, measured
):
    harness.submit(customer, lines(8, "other"), window="5m")  # Too soon for a start to wait.
    step(start_seconds=120)
    measured.wanted()
    step(start_seconds=120)
    assert not launcher.machines

    harness.submit(customer, lines(600, "other"), window="8m")
    measured.wanted()
    step(start_seconds=120)

    assert [command[2] for command in launcher.machines.values()] == ["other"]


def test_a_pooled_worker_that_comes_back_to_a_model_is_one_worker(harness, customer, measured):
    model = harness.submit(customer, lines(600, "tiny"), window="24h").model
    harness.submit(customer, lines(8, "other"), window="8m")
    measured.wanted()
    now = timezone.now()

    (worker,) = planned_workers(model, now).values()

    assert worker.seconds_by(86_400) > worker.gone_in
    assert desired_workers(now) == {"tiny": 1, "other": 1}
    assert [each.workers for each in refresh_recommendations(now)] == [1, 1]
