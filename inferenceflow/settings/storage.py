"""Where tenants' files are kept: in a folder, or in an S3-compatible bucket."""

import re
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from inferenceflow.settings.environment import env
from inferenceflow.stack.home import home_path


def _bucket(url: str) -> dict[str, Any]:
    if not (parts := re.fullmatch(r"s3://([\w.-]+)(?:/+(.*?)/*)?", url)):
        raise ImproperlyConfigured("STORAGE_ROOT is a folder, s3://BUCKET or s3://BUCKET/PREFIX")
    options = {"bucket_name": parts[1], "location": parts[2] or ""}
    return {"BACKEND": "inferenceflow.storage.bucket.BucketStorage", "OPTIONS": options}


_root = env.str("STORAGE_ROOT", default="") or str(home_path() / "files")
_FOLDER = {"BACKEND": "inferenceflow.storage.folder.DurableStorage"}

MEDIA_ROOT = "" if "://" in _root else _root
STORAGES = {
    "default": _FOLDER if MEDIA_ROOT else _bucket(_root),
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}
