"""Secrets, and who may connect."""

from inferenceflow.settings.environment import env

SECRET_KEY = env.str("SECRET_KEY")
LOCAL_STACK = env.bool("LOCAL_STACK", default=False)
ALLOWED_HOSTS = env.list("ALLOWED_HOSTS", default=["localhost", "127.0.0.1", "[::1]"])
