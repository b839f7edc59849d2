"""PostgreSQL, Redis and the control worker."""

from inferenceflow.settings.environment import env
from workers.redis_urls import broker_url

DATABASES = {"default": {**env.db("DATABASE_URL"), "CONN_MAX_AGE": 300, "CONN_HEALTH_CHECKS": True}}
DATABASES["default"].setdefault("OPTIONS", {}).setdefault("connect_timeout", 10)
# PostgreSQL disconnects a dispatcher that is idle for this long, which frees its lock.
DISPATCHER_STALL_SECONDS = max(2, env.float("DISPATCHER_STALL_SECONDS", default=20))
REDIS_URL = env.str("REDIS_URL")
# GPU hosts are not trusted, so production gives them a Redis of their own.
WORKER_REDIS_URL = env.str("WORKER_REDIS_URL", default=REDIS_URL)
# That same Redis, at the address by which other machines reach it. It needs no password.
HOST_REDIS_URL = env.str("HOST_REDIS_URL", default="")
HOST_MAX_SLOTS = env.int("HOST_MAX_SLOTS", default=512)

CONTROL_CONCURRENCY = env.int("CONTROL_CONCURRENCY", default=4)
LARGE_FILE_BYTES = env.int("LARGE_FILE_BYTES", default=2**20)
BURST_WAIT_SECONDS = env.float("BURST_WAIT_SECONDS", default=0.25)

CELERY_BROKER_URL = broker_url(REDIS_URL)
CELERY_TASK_DEFAULT_QUEUE = "inferenceflow:control"
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_CONCURRENCY = CONTROL_CONCURRENCY
CELERY_WORKER_HIJACK_ROOT_LOGGER = False
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
# Nothing waits for Redis to come back: the sweep repeats whatever was not sent.
CELERY_TASK_PUBLISH_RETRY = False
CELERY_BROKER_TRANSPORT_OPTIONS = {
    "max_retries": 0,
    "socket_connect_timeout": 2,
    "socket_timeout": 5,
}
