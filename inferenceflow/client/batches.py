"""Reads counts, costs and InferenceFlow's extra fields from the SDK's batches and models."""

from dataclasses import dataclass
from typing import Any, Self

from openai.types import Batch, Model

UNFINISHED = ("validating", "in_progress", "finalizing")
FINAL = ("completed", "failed", "expired", "cancelled")


@dataclass(frozen=True, kw_only=True)
class Totals:
    lines: int
    answered: int
    failed: int
    input_tokens: int
    output_tokens: int
    cost_micro_usd: int

    @classmethod
    def of(cls, batch: Batch) -> Self:
        counts, usage = batch.request_counts, batch.usage
        return cls(
            lines=counts.total if counts else 0,
            answered=counts.completed if counts else 0,
            failed=counts.failed if counts else 0,
            input_tokens=usage.input_tokens if usage else 0,
            output_tokens=usage.output_tokens if usage else 0,
            cost_micro_usd=extension(batch).get("cost_micro_usd", 0),
        )

    @property
    def ended(self) -> int:
        return self.answered + self.failed


def extension(resource: Batch | Model) -> dict[str, Any]:
    """Return the fields that InferenceFlow adds to OpenAI's."""
    return (resource.model_extra or {}).get("inferenceflow") or {}


def endpoints_of(model: Model) -> list[str]:
    return extension(model).get("endpoints") or []


def sees_images(model: Model) -> bool:
    return bool(extension(model).get("capabilities", {}).get("images"))
