"""Puts a lease's images into a request, so that an engine gets an ordinary chat body."""

import msgspec

from workers.engines import RejectedError
from workers.messages import Lease, LeasedRequest


def with_images(lease: Lease, request: LeasedRequest) -> LeasedRequest:
    """The request with a `data:` URL for each image. No other URL can reach the engine."""
    if lease.images is msgspec.UNSET:
        return request
    body = msgspec.json.decode(request.body)
    for message in body.get("messages", ()):
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if image := part.get("image_url"):
                image["url"] = lease.images.get(image["url"])
                if image["url"] is None:
                    cause = "An image of this request is no longer stored: send the request again."
                    raise RejectedError(cause, status_code=500)
    return msgspec.structs.replace(request, body=msgspec.Raw(msgspec.json.encode(body)))
