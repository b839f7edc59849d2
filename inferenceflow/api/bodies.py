"""Size and depth limits on request bodies, and content negotiation."""

import json
from collections.abc import Iterable, Mapping
from typing import IO, Any, BinaryIO, cast

from django.core.handlers.wsgi import LimitedStream
from django.http import HttpRequest
from rest_framework import exceptions, parsers
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from billing.errors import TooLargeError
from scheduling.prompts.nesting import is_deeper

MAX_BODY_DEPTH = 16


class LengthRequired(exceptions.APIException):
    status_code = 411
    default_code = "length_required"
    default_detail = "This server cannot read a chunked body: send a Content-Length header."


def limit_body(request: HttpRequest, max_bytes: int, error: TooLargeError) -> None:
    """Refuse an oversized body before reading it or, if it is chunked, once it passes the limit."""
    length = request.META.get("CONTENT_LENGTH", "")
    if length.isdecimal():
        if int(length) > max_bytes:
            raise error
    elif "Transfer-Encoding" in request.headers:
        if not request.META.get("wsgi.input_terminated"):
            raise LengthRequired
        # Django and DRF take a body of unknown length for an empty one.
        request.META["CONTENT_LENGTH"] = str(max_bytes)
        request._stream = cast(BinaryIO, _ChunkedBody(request.META["wsgi.input"], max_bytes, error))


class _ChunkedBody(LimitedStream):
    """A stream that raises at its size limit, where Django's would silently truncate the body."""

    def __init__(self, stream: Any, max_bytes: int, error: TooLargeError) -> None:
        super().__init__(stream, max_bytes + 1)
        self._bytes_left = max_bytes
        self._error = error

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise self._error
        return data


class JSONObjectParser(parsers.JSONParser):
    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        too_deep = f"The body is nested more than {MAX_BODY_DEPTH} levels deep."
        try:
            body = json.load(stream)
        except RecursionError:
            raise exceptions.ParseError(too_deep) from None
        except ValueError as error:
            raise exceptions.ParseError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(body, dict):
            raise exceptions.ParseError("The body must be a JSON object.")
        if is_deeper(body, MAX_BODY_DEPTH):
            raise exceptions.ParseError(too_deep)
        return body


class OneFormat(DefaultContentNegotiation):
    """Content negotiation for views that have exactly one parser and one renderer."""

    def select_parser(
        self, request: Request, parsers: Iterable[parsers.BaseParser]
    ) -> parsers.BaseParser:
        (parser,) = parsers
        if super().select_parser(request, [parser]) is None:
            message = f"Send this route's body with 'Content-Type: {parser.media_type}'."
            raise exceptions.UnsupportedMediaType(request.content_type, message)
        return parser

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        # The SDK downloads with "Accept: application/binary", and still expects errors as JSON.
        (renderer,) = renderers
        return renderer, renderer.media_type
