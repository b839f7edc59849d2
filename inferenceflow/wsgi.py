"""The WSGI application. Each open call holds a thread of its server, which `asgi` avoids."""

import os
from collections.abc import Iterable
from typing import Any

from django.core.wsgi import get_wsgi_application
from django.urls import get_resolver

from inferenceflow.web.content_type import without_charset

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "inferenceflow.settings")

_django = get_wsgi_application()
get_resolver().url_patterns  # noqa: B018 - loads the views once, before the server forks.


def application(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
    if content_type := environ.get("CONTENT_TYPE"):
        environ["CONTENT_TYPE"] = without_charset(content_type)
    return _django(environ, start_response)
