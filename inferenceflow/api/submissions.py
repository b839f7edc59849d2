"""What a create call asks for: its body, our options, and the headers that mark a retry."""

import difflib
from typing import Any

from rest_framework import serializers
from rest_framework.request import Request

from billing.errors import DomainError
from inferenceflow.api.fields import ExpiresAfter, Metadata, OneOf, Usd, validated
from scheduling.intake.submission import Submission
from scheduling.models import Job

MAX_IDEMPOTENCY_KEY = 255


class Options(serializers.Serializer[Any]):
    admission = OneOf(["best_effort", "strict"], default=None, allow_null=True)
    max_cost_usd = Usd(default=None, allow_null=True)
    skip_invalid_lines = serializers.BooleanField(default=None, allow_null=True)


class BatchRequest(Options):
    input_file_id = serializers.CharField(max_length=100)
    endpoint = OneOf(Job.Endpoint.values)
    completion_window = serializers.CharField(max_length=20)
    metadata = Metadata(default=None, allow_null=True)
    output_expires_after = ExpiresAfter(default=None, allow_null=True)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        self._refuse_misspelt_options()
        # Some client libraries pass on nothing but `metadata`, so the options may stand there.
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
        """Libraries add fields of their own, which are ignored. A mistyped cost cap must not be."""
        names = list(Options().fields)
        for field in self.initial_data.keys() - self.fields.keys():
            if meant := difflib.get_close_matches(field, names, n=1, cutoff=0.8):
                raise serializers.ValidationError({field: f"Did you mean {meant[0]!r}?"})


def submission_of(request: Request) -> Submission:
    body = validated(BatchRequest, request.data)
    return Submission(
        input_file_id=body["input_file_id"],
        endpoint=body["endpoint"],
        completion_window=body["completion_window"],
        metadata=body["metadata"],
        strict=body["admission"] == "strict",
        max_cost_micro_usd=body["max_cost_usd"],
        skip_invalid_lines=bool(body["skip_invalid_lines"]),
        output_expires_after=body["output_expires_after"],
    )


def idempotency_key_of(request: Request) -> str:
    key = request.headers.get("Idempotency-Key", "")
    if len(key) > MAX_IDEMPOTENCY_KEY or "\0" in key:
        raise DomainError(
            f"An Idempotency-Key has at most {MAX_IDEMPOTENCY_KEY} characters, none of them NUL.",
            param="Idempotency-Key",
        )
    return key


def is_retry(request: Request) -> bool:
    """OpenAI's SDKs repeat a create with no idempotency key. Only this count shows it."""
    count = request.headers.get("X-Stainless-Retry-Count", "")
    return count.isdecimal() and bool(count.strip("0"))
