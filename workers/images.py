"""Puts a lease's images into a request, so that an engine gets an ordinary chat body."""

from collections.abc import Iterator
from typing import Any

import msgspec

from workers.engines import RejectedError
from workers.messages import Lease, LeasedRequest


def with_images(lease: Lease, request: LeasedRequest) -> LeasedRequest:
    """The request with a `data:` URL for each image, in place of the name that it is stored by."""
    if lease.images is msgspec.UNSET:
        return request
    body = msgspec.json.decode(request.body)
    for part in parts_of(body):
        if not (url := lease.images.get(part["image_url"]["url"])):
            cause = "An image of this request is no longer stored: send the request again."
            raise RejectedError(cause, status_code=500)
        part["image_url"]["url"] = url
    return msgspec.structs.replace(request, body=msgspec.Raw(msgspec.json.encode(body)))


def parts_of(body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A chat's `image_url` parts."""
    for message in body.get("messages", ()):
        if isinstance(parts := message.get("content"), list):
            yield from (part for part in parts if "image_url" in part)
