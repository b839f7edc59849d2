import re
from datetime import timedelta

from django.db.models import F
from django.utils import timezone

from scheduling.forecasting.planning import refresh_recommendations
from scheduling.models import Launch
from tests.admin.conftest import operator
from tests.admin.pages import panel, url
from tests.autoscaling.test_autoscaler import launcher, measured, step
from tests.scheduling.test_planning import submit_an_hours_work

__all__ = ["launcher", "measured", "operator", "step"]


def test_it_shows_the_coming_start_then_the_launch_and_its_gpu_hours(
    harness, customer, operator, step, measured
):
    submit_an_hours_work(harness, customer, "24h")
    step()
    refresh_recommendations(timezone.now())
    page = operator.get("/admin/")
    assert re.search(r"tiny 0 in (19|20)h.* allow a later start", panel(page, "autoscaling"))
    assert "autoscale starts a worker for them" in panel(page, "health")

    harness.submit(customer, 1, window="1m")
    step()
    Launch.objects.update(created_at=F("created_at") - timedelta(hours=10))
    shown = panel(operator.get("/admin/"), "autoscaling")
    assert "auto-1 (names) tiny starting" in shown
    assert operator.get(url("change", Launch, Launch.objects.get().pk)).status_code == 200

    Launch.objects.update(ended_at=F("created_at") + timedelta(hours=2))
    shown = panel(operator.get("/admin/"), "autoscaling")
    assert "with 1 start: 2.00 GPU-hours used, against 10.00 with 1 worker always on" in shown
