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
