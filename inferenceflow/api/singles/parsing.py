"""Parses a single request's call: how it is to be served. The rest is checked as a line's body."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import IO, Any

from django.conf import settings
from rest_framework import parsers, serializers
from rest_framework.request import Request

from billing.errors import DomainError
from billing.models import ApiKey
from inferenceflow.api.bodies import parse_object
from inferenceflow.api.fields import OneOf, validated
from inferenceflow.api.submissions import idempotency_key_of
from scheduling.intake.submission import parse_window
from scheduling.models import Job
from scheduling.singles.calls import Call

SOONEST = "soonest"
_TIERS = ["auto", "default", "flex", "scale", "priority", "fast", "ultrafast"]
_STREAMED = (Job.Endpoint.CHAT, Job.Endpoint.COMPLETIONS, Job.Endpoint.RESPONSES)
_ECHOED = ("instructions", "metadata", "parallel_tool_calls", "tool_choice", "tools")


class LineBodyParser(parsers.BaseParser):
    """A JSON parser with a line's limits. DRF would hold its own to the usual size of a body."""

    media_type = "application/json"

    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        return parse_object(stream, settings.MAX_JSON_DEPTH)


class StreamOptions(serializers.Serializer[Any]):
    include_usage = serializers.BooleanField(
        default=False, allow_null=True, help_text="End with a chunk that has the usage."
    )


class BackgroundOptions(serializers.Serializer[Any]):
    completion_window = serializers.CharField(
        max_length=20, default=SOONEST, allow_null=True, help_text="soonest, or from 10s to 7d."
    )

    def validate_completion_window(self, text: str | None) -> timedelta | None:
        try:
            return None if text in (None, SOONEST) else parse_window(str(text))
        except DomainError as error:
            raise serializers.ValidationError(f"{error} It may also be {SOONEST!r}.") from None


class CallRequest(serializers.Serializer[Any]):
    """The body of a batch line for the same endpoint, with these fields beside its own."""

    model = serializers.CharField(max_length=200, help_text="A served model's name.")
    service_tier = OneOf(_TIERS, default=None, allow_null=True, help_text="Only flex differs.")
    stream = serializers.BooleanField(
        default=False, allow_null=True, help_text="Reply with events. The text comes all at once."
    )
    stream_options = StreamOptions(default=None, allow_null=True, help_text="For a stream.")


class ResponseCallRequest(CallRequest):
    """The body of a /v1/responses line, with these fields beside its own."""

    background = serializers.BooleanField(
        default=False, allow_null=True, help_text="Reply at once, and finish by a deadline."
    )
    background_options = BackgroundOptions(
        default=None, allow_null=True, help_text="That deadline."
    )
    store = serializers.BooleanField(
        default=True, allow_null=True, help_text="If false, it is kept for only 25 minutes."
    )

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        attrs["window"] = (attrs["background_options"] or {}).get("completion_window")
        if attrs["window"] and not attrs["background"]:
            cause = "A completion window needs `background: true`."
            raise serializers.ValidationError({"background_options": cause})
        if attrs["window"] and attrs["service_tier"] == "flex":
            cause = "Flex takes the cheapest tier's window: give it or a window, not both."
            raise serializers.ValidationError({"service_tier": cause})
        return attrs | {"store": attrs["store"] is not False}


@dataclass(frozen=True, slots=True)
class Format:
    """How the answer is to be sent."""

    stream: bool
    include_usage: bool


def parse_call(request: Request, api_key: ApiKey, endpoint: str) -> tuple[Call, Format]:
    is_response = endpoint == Job.Endpoint.RESPONSES
    options = validated(ResponseCallRequest if is_response else CallRequest, request.data)
    body = {k: v for k, v in request.data.items() if k not in ("model", "background")}
    if not is_response and (request.data.get("background") or body.get("background_options")):
        message = "Only /v1/responses runs in the background: use that, or a batch."
        raise DomainError(message, code="unsupported_parameter", param="background")
    call = Call(
        api_key=api_key,
        endpoint=endpoint,
        model=options["model"],
        body=body,
        background=bool(options.get("background")),
        flex=options["service_tier"] == "flex",
        window=options.get("window"),
        store=options.get("store", False),
        echoed=_echoed(body, options) if is_response else "",
        idempotency_key=idempotency_key_of(request),
        retry_count=_retry_count(request),
    )
    stream = bool(options["stream"]) and endpoint in _STREAMED
    return call, Format(stream, bool((options["stream_options"] or {}).get("include_usage")))


def _echoed(body: dict[str, Any], options: dict[str, Any]) -> str:
    """What a Response shows of its request, also before it has an answer."""
    given = {name: body[name] for name in _ECHOED if body.get(name) is not None}
    tier = "flex" if options["service_tier"] == "flex" else "default"
    ours = {"model": options["model"], "service_tier": tier, "store": options["store"]}
    return json.dumps({"given": given, "ours": ours})


def _retry_count(request: Request) -> int | None:
    count = request.headers.get("X-Stainless-Retry-Count", "")
    return int(count) if count.isdecimal() and len(count) < 10 else None
