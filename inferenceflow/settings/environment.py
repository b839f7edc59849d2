"""Reads settings from the environment first, then from the local stack's env file."""

import os

import environ

from inferenceflow.stack.home import Home, read_env

env = environ.Env()
_stack_env = Home().stack_env
_local = read_env(_stack_env)
# A separately configured service must not pick up the secrets and switches of a local stack.
_is_separate = "DATABASE_URL" in os.environ and any(
    os.environ.get(name, _local.get(name)) != _local.get(name)
    for name in ("DATABASE_URL", "SECRET_KEY")
)
if _local and not _is_separate:
    env.read_env(_stack_env)
