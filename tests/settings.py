"""Production's settings, cut off from the developer's own stack.

The addresses are placeholders: fixtures replace them with those of servers that they start.
"""

import os

os.environ["INFERENCEFLOW_HOME"] = os.devnull
os.environ.update(
    SECRET_KEY="only-for-tests",
    LOCAL_STACK="true",
    DATABASE_URL="postgres:////nonexistent/inferenceflow",
    REDIS_URL="redis://127.0.0.1:0/0",
)

from inferenceflow.settings import *  # noqa: F403
