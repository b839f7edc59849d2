"""Runs the admission test for a strict job, and explains a refusal, with a counter-offer."""

import math
from datetime import timedelta

from django.conf import settings

from billing.errors import DomainError
from scheduling.forecasting.snapshot import Snapshot
from scheduling.models import Job
from scheduling.policy.durations import LONGEST_WINDOW, SHORTEST_WINDOW, format_duration

# A counter-offer is padded, so that it outlasts the client's reply and the next speed sample.
_OFFER_MARGIN = 1.03
_OFFER_SPARE_SECONDS = 2


class PromiseRefusedError(DomainError):
    def __init__(self, message: str, *, code: str, counter_offer: str = "") -> None:
        super().__init__(message, code=code, param="admission")
        self.counter_offer = counter_offer


def check_promise(job: Job, snapshot: Snapshot) -> None:
    """Raises PromiseRefusedError unless the job's deadline can be promised. To act on the result,
    hold the served model's lock from before the snapshot was read."""
    speed_model = snapshot.speed_model
    if not settings.SCHEDULER_V2_ENABLED or not settings.ESTIMATOR_CALIBRATED:
        raise _uncalibrated("This service has promises switched off")
    if not snapshot.has_workers:
        raise _unachievable("No worker is ready for this model, so no deadline can be promised.")
    if speed_model and speed_model.gives_way:
        raise _unachievable(
            "This model runs on a server that gives way to other traffic, so no deadline can be "
            "promised: send the batch as best_effort."
        )
    if speed_model is None or not speed_model.calibrated:
        raise _uncalibrated(
            "Too little is known of this model's speed until the operator runs "
            "`inferenceflow calibrate`"
        )
    if snapshot.pools and not snapshot.pools.can_promise_on(snapshot.model.pk):
        raise _uncalibrated(
            "How long this model takes to load is not known until the operator runs "
            "`inferenceflow calibrate`"
        )
    test = snapshot.admission_test(speed_model, job)
    open_job = snapshot.as_open_job(job, with_repeats=True)  # Copying an answer takes time too.
    if test.can_promise(open_job):
        return
    refusal = f"A window of {job.completion_window} cannot be promised"
    longest = int(LONGEST_WINDOW.total_seconds())
    seconds = test.shortest_window(open_job, range(1, longest + 1))
    if seconds is None:
        raise _unachievable(
            f"{refusal}, nor any other: split the batch, or send it as best_effort."
        )
    # A completion window starts at the create call, so it must cover validation too.
    validating = (snapshot.now - job.created_at).total_seconds()
    padded = seconds * _OFFER_MARGIN + validating + _OFFER_SPARE_SECONDS
    window = timedelta(seconds=math.ceil(padded))
    offer = format_duration(min(max(window, SHORTEST_WINDOW), LONGEST_WINDOW))
    raise _unachievable(f"{refusal}; {offer} could be, just now.", offer)


def _uncalibrated(cause: str) -> PromiseRefusedError:
    message = f"{cause}: send the batch as best_effort."
    return PromiseRefusedError(message, code="estimator_uncalibrated")


def _unachievable(message: str, offer: str = "") -> PromiseRefusedError:
    return PromiseRefusedError(message, code="deadline_unachievable", counter_offer=offer)
