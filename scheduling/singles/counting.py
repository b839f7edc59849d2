"""Checking and counting a single request, as validation does a line."""

import copy
import time
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from billing.errors import DomainError
from scheduling.intake.errors import LineError
from scheduling.intake.token_counter import CountedRequest, TokenCounter
from scheduling.media.packs import Pack
from scheduling.media.reading import ImageReader, OutOfTimeError
from scheduling.media.turns import decoding_turn
from scheduling.models import Adapter, ModelRevision
from scheduling.prompts.attachments import has_attachments
from scheduling.prompts.errors import RequestError
from scheduling.prompts.vision import Vision
from scheduling.singles.calls import Call

MAX_DECODING_SECONDS = 60


def count(
    call: Call, revision: ModelRevision, adapter: Adapter | None, pack: Pack
) -> CountedRequest:
    """Raises DomainError if the request cannot run. Its images go in `pack`."""
    model = (adapter or revision).served_model
    version = (model.default_output_limit, model.thinks_by_default, int(time.monotonic()))
    try:
        counter = _token_counter(revision, adapter, call.endpoint, version)
    except LineError as error:
        raise DomainError(str(error), code=error.code, param="model") from None
    body: dict[str, Any] | RequestError = call.body
    if counter.vision and has_attachments(call.body):
        body = _read_images(call, counter.vision, revision.context_length, pack)
    (counted,) = counter.measure_read([body])
    if isinstance(counted, RequestError):
        raise DomainError(str(counted), code=counted.code, param=counted.param)
    return counted


def _read_images(
    call: Call, vision: Vision, context: int, pack: Pack
) -> dict[str, Any] | RequestError:
    tenant = call.api_key.tenant
    with decoding_turn(tenant.pk):
        ends_at = time.monotonic() + MAX_DECODING_SECONDS
        reader = ImageReader(tenant=tenant, vision=vision, context=context, ends_at=ends_at)
        try:
            # A copy, since the call's own body tells a retry from a new call.
            return reader.read([copy.deepcopy(call.body)], pack)[0]
        except OutOfTimeError:
            message = (
                f"This call's images and PDFs take more than {MAX_DECODING_SECONDS} seconds to "
                "decode: send fewer, or send the request in a batch."
            )
            return RequestError(message, code="image_too_complex")


@lru_cache(maxsize=4)
def _token_counter(
    revision: ModelRevision, adapter: Adapter | None, endpoint: str, version: Hashable
) -> TokenCounter:
    """A counter that a burst of calls shares, since making one takes several queries."""
    return TokenCounter(revision, endpoint, adapter)
