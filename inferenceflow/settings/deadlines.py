"""Predictions and promises."""

from inferenceflow.settings.environment import env

SCHEDULER_V2_ENABLED = env.bool("SCHEDULER_V2_ENABLED", default=False)
ESTIMATOR_CALIBRATED = env.bool("ESTIMATOR_CALIBRATED", default=False)
