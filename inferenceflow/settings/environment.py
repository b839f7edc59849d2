"""The environment first, then the local stack's own file."""

import os

import environ

from inferenceflow.stack.home import Home, read_env

env = environ.Env()
_stack_env = Home().stack_env
_local = read_env(_stack_env)
# A service that is set up apart must not pick up the secrets and switches of a local stack.
_is_apart = "DATABASE_URL" in os.environ and any(
    os.environ.get(name, _local.get(name)) != _local.get(name)
    for name in ("DATABASE_URL", "SECRET_KEY")
)
if _local and not _is_apart:
    env.read_env(_stack_env)
