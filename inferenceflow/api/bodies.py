"""Size and depth limits on request bodies, and content negotiation."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, cast

from django.conf import settings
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


@dataclass(frozen=True, slots=True)
class BodyLimit:
    """The most bytes that a body may have, and the error beyond that.

    A view that takes more than the default has a function `body_limit(request)` that returns one:
    a static method of its class, or an attribute of its function. That runs in a thread, before any
    of the body is read, so it may query the database, and may refuse the call with a DomainError.
    """

    max_bytes: int
    message: str
    code: str | None = None
    param: str | None = None

    def error(self) -> TooLargeError:
        return TooLargeError(self.message, code=self.code, param=self.param)


def default_limit(request: HttpRequest) -> BodyLimit:
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    return BodyLimit(limit, f"A request's body is at most {limit:,} bytes.")


def view_of(function: Callable[..., Any]) -> object:
    """The class of a class-based view, or else the function itself."""
    return getattr(function, "view_class", function)


def stated_size(request: HttpRequest) -> int | None:
    length = request.META.get("CONTENT_LENGTH", "")
    return int(length) if length.isdecimal() else None


def has_body(request: HttpRequest) -> bool:
    if (size := stated_size(request)) is not None:
        return size > 0
    return "Transfer-Encoding" in request.headers or request.method == "POST"


def check_stated_size(request: HttpRequest, function: Callable[..., Any]) -> None:
    """Refuse a body that says it is over the limit of this view, and keep that for `limit_of`."""
    limit = getattr(view_of(function), "body_limit", default_limit)(request)
    vars(request)["body_limit"] = limit
    if (stated_size(request) or 0) > limit.max_bytes:
        raise limit.error()


def limit_of(request: HttpRequest) -> BodyLimit:
    return cast(BodyLimit, vars(request)["body_limit"])


def allow_chunked_body(request: HttpRequest) -> None:
    """Under WSGI, read a chunked body up to its limit. Django and DRF would take it as empty."""
    if stated_size(request) is None and "Transfer-Encoding" in request.headers:
        if not request.META.get("wsgi.input_terminated"):
            raise LengthRequired
        limit = limit_of(request)
        request.META["CONTENT_LENGTH"] = str(limit.max_bytes)
        request._stream = cast(BinaryIO, _ChunkedBody(request.META["wsgi.input"], limit))


class _ChunkedBody(LimitedStream):
    """A stream that raises at its size limit, where Django's would silently truncate the body."""

    def __init__(self, stream: Any, limit: BodyLimit) -> None:
        super().__init__(stream, limit.max_bytes + 1)
        self._bytes_left = limit.max_bytes
        self._error = limit.error

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise self._error()
        return data


class JSONObjectParser(parsers.JSONParser):
    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        return parse_object(stream, MAX_BODY_DEPTH)


def parse_object(stream: IO[Any], max_depth: int) -> dict[str, Any]:
    too_deep = f"The body is nested more than {max_depth} levels deep."
    try:
        body = json.load(stream)
    except RecursionError:
        raise exceptions.ParseError(too_deep) from None
    except ValueError as error:
        raise exceptions.ParseError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise exceptions.ParseError("The body must be a JSON object.")
    if is_deeper(body, max_depth):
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
