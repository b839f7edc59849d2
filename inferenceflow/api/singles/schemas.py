"""Each call's body, for the OpenAPI document alone: `scheduling.prompts` checks these fields."""

from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from inferenceflow.api.singles.parsing import CallRequest, ResponseCallRequest

_TEXT = {"type": "string"}
_TOKEN_IDS = {"type": "array", "items": {"type": "integer"}}


def _text_or_list(item: dict[str, Any], help_text: str) -> serializers.JSONField:
    @extend_schema_field({"anyOf": [_TEXT, {"type": "array", "items": item}]})
    class TextOrList(serializers.JSONField):
        pass

    return TextOrList(help_text=help_text)


def _prompts(help_text: str) -> serializers.JSONField:
    return _text_or_list({"anyOf": [_TEXT, {"type": "integer"}, _TOKEN_IDS]}, help_text)


class ChatCallRequest(CallRequest):
    """The body of a /v1/chat/completions line. It takes that line's other fields too."""

    messages = serializers.ListField(
        child=serializers.DictField(),
        help_text="Each has a `role`, and a `content`: a text, or a list of text and image parts.",
    )


class CompletionCallRequest(CallRequest):
    """The body of a /v1/completions line. It takes that line's other fields too."""

    prompt = _prompts("A text or its token ids, or a list of either.")


class EmbeddingCallRequest(CallRequest):
    """The body of a /v1/embeddings line. It takes that line's other fields too."""

    input = _prompts("A text or its token ids, or a list of either.")


class RerankCallRequest(CallRequest):
    """The body of a /v1/rerank line. It takes that line's other fields too."""

    query = serializers.CharField(help_text="It is billed again beside each document.")
    documents = _text_or_list(_TEXT, "The texts to rank.")
    top_n = serializers.IntegerField(
        min_value=0, default=0, help_text="Return only so many of the best. 0 returns all."
    )


class ScoreCallRequest(CallRequest):
    """The body of a /v1/score line. It takes that line's other fields too."""

    queries = _text_or_list(_TEXT, "One query, or one for each document. Also named `text_1`.")
    documents = _text_or_list(_TEXT, "The texts to score. Also named `text_2`.")


class CreateResponseRequest(ResponseCallRequest):
    """The body of a /v1/responses line. It takes that line's other fields too."""

    input = _text_or_list({"type": "object"}, "A text, or a list of messages and function calls.")
