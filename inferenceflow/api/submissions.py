"""Parses a call to create or retry a batch: its body, our options and its idempotency headers."""

import difflib
from typing import Any

from drf_spectacular.utils import OpenApiExample, OpenApiParameter, extend_schema_serializer
from rest_framework import serializers
from rest_framework.request import Request

from billing.errors import DomainError
from inferenceflow.api.fields import Endpoint, ExpiresAfter, Metadata, OneOf, Usd, validated
from scheduling.intake.submission import Submission
from scheduling.models import Job

MAX_IDEMPOTENCY_KEY = 255
_WINDOW_HELP = (
    "The time from now to the deadline: any duration from `10s` to `7d`, such as `37m`. It also "
    "chooses the model's tier of rates."
)
IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key",
    {"type": "string", "maxLength": MAX_IDEMPOTENCY_KEY},
    OpenApiParameter.HEADER,
    description="The same key and body give the same batch, however often they are sent.",
)


class Options(serializers.Serializer[Any]):
    admission = OneOf(
        ["best_effort", "strict"],
        default=None,
        allow_null=True,
        help_text="`strict` asks for a promise: the batch runs only if its deadline fits beside "
        "earlier promises, and holds its worst-case cost. Otherwise it fails at no "
        "cost, usually with a `counter_offer`. The default, `best_effort`, is never "
        "refused for its deadline, and may be late.",
    )
    max_cost_usd = Usd(
        default=None,
        allow_null=True,
        help_text="The most that the batch may cost, in dollars. Lines that do not fit end with "
        "`max_cost_reached`.",
    )
    skip_invalid_lines = serializers.BooleanField(
        default=None,
        allow_null=True,
        help_text="If true, malformed lines go to the error file and the rest run. By default "
        "they fail the batch.",
    )


@extend_schema_serializer(examples=[OpenApiExample("Sooner", {"completion_window": "1h"})])
class Terms(Options):
    """The terms that a retry may change from those of the original batch."""

    completion_window = serializers.CharField(
        max_length=20, default=None, allow_null=True, help_text=_WINDOW_HELP
    )
    metadata = Metadata(
        default=None,
        allow_null=True,
        help_text="Up to 16 pairs of strings. It may also hold `admission`, `max_cost_usd` and "
        "`skip_invalid_lines`, for a library that passes on nothing else.",
    )
    output_expires_after = ExpiresAfter(
        default=None, allow_null=True, help_text="When the result files are deleted."
    )

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        self._refuse_misspelt_options()
        # Some client libraries pass on nothing but `metadata`, so it may hold the options.
        options = Options(data=attrs["metadata"] or {})
        if not options.is_valid():
            raise serializers.ValidationError({"metadata": options.errors})
        for name, value in options.validated_data.items():
            if attrs[name] is None:
                attrs[name] = value
            elif value not in (None, attrs[name]):
                raise serializers.ValidationError({name: "The metadata gives it another value."})
        return attrs

    def _refuse_misspelt_options(self) -> None:
        """Refuse a mistyped option. Other unknown fields are ignored, as libraries add some."""
        names = list(Options().fields)
        for field in self.initial_data.keys() - self.fields.keys():
            if meant := difflib.get_close_matches(field, names, n=1, cutoff=0.8):
                raise serializers.ValidationError({field: f"Did you mean {meant[0]!r}?"})


_EXAMPLE = {
    "input_file_id": "file-…",
    "endpoint": Job.Endpoint.CHAT.value,
    "completion_window": "6h",
    "max_cost_usd": "2.50",
}


@extend_schema_serializer(examples=[OpenApiExample("With a cap", _EXAMPLE)])
class BatchRequest(Terms):
    """A new batch. Its options may also be given in `metadata`, as strings."""

    input_file_id = serializers.CharField(max_length=100, help_text="The id of an uploaded file.")
    endpoint = Endpoint()
    completion_window = serializers.CharField(max_length=20, help_text=_WINDOW_HELP)


def submission_of(request: Request) -> Submission:
    body = validated(BatchRequest, request.data)
    return Submission(body["input_file_id"], body["endpoint"], **_given_terms(body))


def changed_terms(request: Request) -> dict[str, Any]:
    return _given_terms(validated(Terms, request.data))


def _given_terms(body: dict[str, Any]) -> dict[str, Any]:
    """The terms that the body sets, keyed by the fields of `Submission`."""
    terms = {
        "completion_window": body["completion_window"],
        "metadata": body["metadata"],
        "strict": body["admission"] and body["admission"] == "strict",
        "max_cost_micro_usd": body["max_cost_usd"],
        "skip_invalid_lines": body["skip_invalid_lines"],
        "output_expires_after": body["output_expires_after"],
    }
    return {name: value for name, value in terms.items() if value is not None}


def idempotency_key_of(request: Request) -> str:
    key = request.headers.get("Idempotency-Key", "")
    if len(key) > MAX_IDEMPOTENCY_KEY or "\0" in key:
        raise DomainError(
            f"An Idempotency-Key has at most {MAX_IDEMPOTENCY_KEY} characters, none of them NUL.",
            param="Idempotency-Key",
        )
    return key


def is_retry(request: Request) -> bool:
    """Whether an OpenAI SDK is retrying this call, which it does with no idempotency key."""
    count = request.headers.get("X-Stainless-Retry-Count", "")
    return count.isdecimal() and bool(count.strip("0"))
