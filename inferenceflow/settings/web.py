"""Django itself, and the API."""

INSTALLED_APPS = [
    "inferenceflow",  # First, so that its templates extend the admin's.
    "unfold",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "pgtrigger",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "billing",
    "providers",
    "scheduling",
    "experiments",
    "inferenceflow.console",
]
MIDDLEWARE = [
    "inferenceflow.monitoring.routes.middleware",  # First: probes use no TLS, and any host name.
    "django.middleware.security.SecurityMiddleware",
    "inferenceflow.console.content_security.middleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "inferenceflow.web.limits.middleware",  # Last: it reads the session. The CSRF check follows it.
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
                "inferenceflow.operations.reconciliation.mismatch_banner",
            ],
            # Not in `templatetags`, which the theme loads while the admin is half imported.
            "libraries": {
                "console": "inferenceflow.console.tags",
                "operations": "inferenceflow.admin.tags",
            },
        },
    }
]
ROOT_URLCONF = "inferenceflow.urls"
CSRF_FAILURE_VIEW = "inferenceflow.console.errors.csrf_failure"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
USE_I18N = False
STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True  # No collectstatic step.
FILE_UPLOAD_PERMISSIONS = 0o600
FILE_UPLOAD_DIRECTORY_PERMISSIONS = 0o700

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["inferenceflow.api.authentication.ApiKeyAuthentication"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "inferenceflow.api.bodies.OneFormat",
    "DEFAULT_PARSER_CLASSES": ["inferenceflow.api.bodies.JSONObjectParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_SCHEMA_CLASS": "inferenceflow.api.schema.AutoSchema",
    "DEFAULT_METADATA_CLASS": None,
    "EXCEPTION_HANDLER": "inferenceflow.api.errors.handle_exception",
    "UNICODE_JSON": False,  # An error may quote a lone surrogate, which UTF-8 cannot hold.
}
DATA_UPLOAD_MAX_MEMORY_SIZE = 2**20  # Any body but an uploaded file.
DATA_UPLOAD_MAX_NUMBER_FILES = 1
