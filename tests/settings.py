"""Production's settings, cut off from the developer's own stack.

The addresses are placeholders: fixtures replace them with those of servers that they start.
"""

import os
from unittest import mock

from inferenceflow.cli.django_commands import PLACEHOLDERS

# No program that a test starts may inherit the developer's addresses, nor the placeholders.
os.environ["INFERENCEFLOW_HOME"] = os.devnull
for _name in (
    *PLACEHOLDERS,
    "WORKER_REDIS_URL",
    "STORAGE_ROOT",
    "OPENAI_BASE_URL",
    "OPENAI_API_KEY",
    "RUNPOD_API_KEY",
    "VAST_API_KEY",
    "LAMBDA_API_KEY",
    "GUARD_RUNPOD_API_KEY",
):
    os.environ.pop(_name, None)

with mock.patch.dict(os.environ, PLACEHOLDERS):
    from inferenceflow.settings import *  # noqa: F403

BURST_WAIT_SECONDS = 0
