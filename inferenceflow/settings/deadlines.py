"""Predictions and promises."""

from django.core.exceptions import ImproperlyConfigured

from inferenceflow.settings.environment import env

SCHEDULER_V2_ENABLED = env.bool("SCHEDULER_V2_ENABLED", default=False)
ESTIMATOR_CALIBRATED = env.bool("ESTIMATOR_CALIBRATED", default=False)

# The share of the workers' time that may be promised, and how much of that one tenant may take.
PROMISE_SHARE = env.float("PROMISE_SHARE", default=0.7)
PROMISE_TENANT_SHARE = env.float("PROMISE_TENANT_SHARE", default=1.0)
if not (0 <= PROMISE_SHARE <= 1 and 0 <= PROMISE_TENANT_SHARE <= 1):
    raise ImproperlyConfigured("PROMISE_SHARE and PROMISE_TENANT_SHARE are from 0 to 1")

# What the control plane adds to the engines' time. The defaults were measured on two cores.
CONTROL_REQUESTS_PER_SECOND = env.float("CONTROL_REQUESTS_PER_SECOND", default=1500)
ROUND_TRIP_SECONDS = env.float("ROUND_TRIP_SECONDS", default=0.05)
RESULT_BYTES_PER_SECOND = env.float("RESULT_BYTES_PER_SECOND", default=20e6)
if RESULT_BYTES_PER_SECOND < 1:
    raise ImproperlyConfigured("RESULT_BYTES_PER_SECOND is at least 1")
if not (CONTROL_REQUESTS_PER_SECOND >= 1 and 0 <= ROUND_TRIP_SECONDS <= 60):
    raise ImproperlyConfigured(
        "CONTROL_REQUESTS_PER_SECOND is at least 1, and ROUND_TRIP_SECONDS from 0 to 60"
    )
