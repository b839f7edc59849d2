import os
import re
from collections.abc import Iterable
from typing import Any

from django.core.wsgi import get_wsgi_application
from django.urls import get_resolver

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "inferenceflow.settings")

_django = get_wsgi_application()
get_resolver().url_patterns  # noqa: B018 - loads the views once, before the server forks.
_BOUNDARY = re.compile(r';\s*boundary\s*=\s*("[^"]*"|[^;"]*)', re.IGNORECASE)


def application(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
    # Django decodes with any codec that a Content-Type names, before it can report an error.
    if ";" in (content_type := environ.get("CONTENT_TYPE", "")):
        boundary = _BOUNDARY.search(content_type)
        environ["CONTENT_TYPE"] = content_type.partition(";")[0] + (boundary[0] if boundary else "")
    return _django(environ, start_response)
