"""Settings, from the environment first and then from the local stack's home."""

import environ

from inferenceflow.home import home_path, stack_env_path

env = environ.Env()
if stack_env_path().is_file():
    env.read_env(stack_env_path())

# Where things are.

SECRET_KEY = env.str("SECRET_KEY")
LOCAL_STACK = env.bool("LOCAL_STACK", default=False)
ALLOWED_HOSTS = env.list("ALLOWED_HOSTS", default=["localhost", "127.0.0.1", "[::1]"])
DATABASES = {"default": {**env.db("DATABASE_URL"), "CONN_MAX_AGE": 300, "CONN_HEALTH_CHECKS": True}}
REDIS_URL = env.str("REDIS_URL")
# GPU hosts are not trusted, so production gives them a Redis of their own.
WORKER_REDIS_URL = env.str("WORKER_REDIS_URL", default=REDIS_URL)
MEDIA_ROOT = env.str("STORAGE_ROOT", default=str(home_path() / "files"))

# Limits.

MAX_FILE_BYTES = env.int("MAX_FILE_BYTES", default=2**30)
MAX_FILE_LINES = env.int("MAX_FILE_LINES", default=1_000_000)
MAX_LINE_BYTES = env.int("MAX_LINE_BYTES", default=8 * 2**20)
MAX_CHOICES = env.int("MAX_CHOICES", default=128)
MAX_JSON_DEPTH = env.int("MAX_JSON_DEPTH", default=64)
MAX_SCHEMA_BYTES = env.int("MAX_SCHEMA_BYTES", default=256 * 2**10)

# Faults.

LEASE_SECONDS = env.float("LEASE_SECONDS", default=30)
LEASE_CEILING_SECONDS = env.float("LEASE_CEILING_SECONDS", default=2 * 3600)
WORKER_SILENT_SECONDS = env.float("WORKER_SILENT_SECONDS", default=10)

# The control worker.

CONTROL_CONCURRENCY = env.int("CONTROL_CONCURRENCY", default=4)
LARGE_FILE_BYTES = env.int("LARGE_FILE_BYTES", default=2**20)

CELERY_BROKER_URL = REDIS_URL
CELERY_TASK_DEFAULT_QUEUE = "inferenceflow:control"
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_CONCURRENCY = CONTROL_CONCURRENCY
CELERY_WORKER_HIJACK_ROOT_LOGGER = False
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
# Nothing waits for Redis to come back: the sweep repeats whatever was not sent.
CELERY_TASK_PUBLISH_RETRY = False
CELERY_BEAT_SCHEDULE = {
    # A tick that is not taken in time expires, so that missed ones do not pile up.
    task: {"task": task, "schedule": seconds, "options": {"expires": seconds}}
    for task, seconds in {
        "scheduling.sweep": 5,
    }.items()
}

# The API.

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["inferenceflow.api.authentication.ApiKeyAuthentication"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "inferenceflow.api.bodies.OneFormat",
    "DEFAULT_PARSER_CLASSES": ["inferenceflow.api.bodies.JSONObjectParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_METADATA_CLASS": None,
    "EXCEPTION_HANDLER": "inferenceflow.api.errors.handle_exception",
    "UNICODE_JSON": False,  # An error may quote a lone surrogate, which UTF-8 cannot hold.
}
DATA_UPLOAD_MAX_MEMORY_SIZE = 2**20  # Any body but an uploaded file.
DATA_UPLOAD_MAX_NUMBER_FILES = 1

# Django.

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "pgtrigger",
    "rest_framework",
    "billing",
    "scheduling",
    "inferenceflow",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
ROOT_URLCONF = "inferenceflow.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
USE_I18N = False
STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True  # No collectstatic step.
FILE_UPLOAD_PERMISSIONS = 0o600
FILE_UPLOAD_DIRECTORY_PERMISSIONS = 0o700

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        package: {"level": env.str("LOG_LEVEL", default="INFO")}
        for package in ("billing", "inferenceflow", "scheduling")
    },
}
