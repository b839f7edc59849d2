"""The ASGI application, which `inferenceflow serve web` runs."""

import os

import django
from django.urls import get_resolver

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "inferenceflow.settings")
django.setup(set_prefix=False)

from inferenceflow.web.handler import Handler  # noqa: E402 - it imports models.

application = Handler()
get_resolver().url_patterns  # noqa: B018 - loads the views once, before the server forks.
