"""The environment first, then the local stack's own file."""

import environ

from inferenceflow.home import stack_env_path

env = environ.Env()
if stack_env_path().is_file():
    env.read_env(stack_env_path())
