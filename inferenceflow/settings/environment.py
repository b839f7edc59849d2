"""The environment first, then the local stack's own file."""

import os

import environ

from inferenceflow.home import read_env, stack_env_path

env = environ.Env()
# A service with another database must not pick up the secrets and switches of a local stack.
_database = read_env(stack_env_path()).get("DATABASE_URL")
if _database and os.environ.get("DATABASE_URL", _database) == _database:
    env.read_env(stack_env_path())
