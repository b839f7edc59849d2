"""Serializer fields for OpenAI's conventions."""

from datetime import datetime, timedelta
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from billing.errors import DomainError
from billing.money import parse_usd
from scheduling.models import Job


class Constant(serializers.ChoiceField):
    """A response field with a fixed value, such as `object`."""

    def __init__(self, value: str) -> None:
        super().__init__(choices=[value], help_text=f"Always `{value}`.")
        self._value = value

    def get_attribute(self, instance: object) -> str:
        return self._value


class UnixTime(serializers.IntegerField):
    def to_representation(self, value: datetime) -> int:  # type: ignore[override]
        return int(value.timestamp())


class OneOf(serializers.ChoiceField):
    """A choice field whose error message lists the accepted values."""

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str) or data not in self.choices:
            accepted = " or ".join(repr(choice) for choice in self.choices)
            raise serializers.ValidationError(f"Use {accepted}.")
        return data


class Endpoint(OneOf):
    """A batch endpoint, normalised to start with `/v1`, which Azure's clients leave out."""

    def __init__(self) -> None:
        paths = Job.Endpoint.values
        super().__init__(
            [*paths, *(path.removeprefix("/v1") for path in paths)],
            help_text="The endpoint of every line. A model lists those that it serves.",
        )

    def to_internal_value(self, data: Any) -> str:
        return "/v1" + super().to_internal_value(data).removeprefix("/v1")


@extend_schema_field({"type": ["string", "number"], "examples": ["2.50"]})
class Usd(serializers.Field[int, Any, int, Any]):
    """An amount in dollars, as a number or a string, parsed to micro-USD."""

    def to_internal_value(self, data: Any) -> int:
        try:
            return parse_usd(str(data))
        except DomainError as error:
            raise serializers.ValidationError(str(error)) from None


class Metadata(serializers.DictField):
    MAX_PAIRS, MAX_KEY, MAX_VALUE = 16, 64, 512

    child = serializers.CharField(allow_blank=True, trim_whitespace=False, max_length=MAX_VALUE)
    _key = serializers.CharField(trim_whitespace=False, max_length=MAX_KEY)

    def run_child_validation(self, data: dict[str, Any]) -> dict[str, str]:
        if len(data) > self.MAX_PAIRS:
            raise serializers.ValidationError(f"It holds at most {self.MAX_PAIRS} pairs.")
        for key, value in data.items():
            self._check_key(key)
            if not isinstance(value, str):
                raise serializers.ValidationError({key: "Metadata values must be strings."})
        return dict(super().run_child_validation(data))

    def _check_key(self, key: str) -> None:
        try:
            self._key.run_validation(key)
        except serializers.ValidationError:
            raise serializers.ValidationError(
                f"A key has 1 to {self.MAX_KEY} characters, none of them NUL or a lone surrogate."
            ) from None


class ExpiresAfter(serializers.Serializer[Any]):
    """When a file is deleted."""

    MIN_SECONDS, MAX_SECONDS = 3_600, 2_592_000

    anchor = OneOf(["created_at"], help_text="What the time counts from: the file's creation.")
    seconds = serializers.IntegerField(
        min_value=MIN_SECONDS,
        max_value=MAX_SECONDS,
        help_text="How long the file is kept, at most as long as the service keeps any.",
    )

    def validate(self, attrs: dict[str, Any]) -> timedelta:
        return timedelta(seconds=attrs["seconds"])


def validated(serializer: type[serializers.Serializer[Any]], data: object) -> dict[str, Any]:
    parsed = serializer(data=data)
    parsed.is_valid(raise_exception=True)
    return dict(parsed.validated_data)
