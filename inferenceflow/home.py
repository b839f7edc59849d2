"""Where a local stack keeps its data, and how the other commands find it."""

import os
from pathlib import Path


def home_path() -> Path:
    return Path(os.environ.get("INFERENCEFLOW_HOME") or "~/.inferenceflow").expanduser().absolute()


def stack_env_path() -> Path:
    """The local stack's settings and secrets, written by `up`."""
    return home_path() / "stack.env"
