"""Extracts an answer's text, finish reason and error from any endpoint's result line."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

Json = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    text: str = ""
    finish_reason: str = ""
    error: str = ""
    vector: list[float] | None = None

    @classmethod
    def of(cls, outcome: Json) -> Self:
        body = (outcome.get("response") or {}).get("body") or {}
        if error := outcome.get("error") or body.get("error"):
            return cls(error=error.get("message") or error.get("code") or "No reason was given.")
        match body:
            case {"results": ranked}:
                return cls("\n".join(map(_ranked, ranked)))
            case {"data": [{"score": _}, *_] as scored}:
                return cls("\n".join(str(each["score"]) for each in scored))
        if "data" in body:
            vectors = [each["embedding"] for each in body["data"]]
            is_one = len(vectors) == 1 and isinstance(vectors[0], list)
            return cls("\n".join(map(_vector, vectors)), vector=vectors[0] if is_one else None)
        if "output" in body:
            text = "\n".join(part for item in body["output"] for part in _output(item))
            return cls(text.strip(), "length" if body.get("status") == "incomplete" else "stop")
        choices = body.get("choices", [])
        reasons = [choice.get("finish_reason") or "" for choice in choices]
        reason = "length" if "length" in reasons else next(iter(reasons), "")
        return cls("\n--\n".join(map(_choice, choices)), reason)

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason == "length"


def _choice(choice: Json) -> str:
    message = choice.get("message") or {}
    functions = [call.get("function") for call in message.get("tool_calls") or []]
    calls = map(json.dumps, filter(None, [*functions, message.get("function_call")]))
    return "\n".join(filter(None, [choice.get("text"), message.get("content"), *calls])).strip()


def _output(item: Json) -> Iterator[str]:
    if item.get("type") == "function_call":
        yield json.dumps({name: item.get(name) for name in ("name", "arguments")})
    elif item.get("type") == "message":
        yield from (part.get("text") or "" for part in item.get("content") or [])


def _ranked(result: Json) -> str:
    """One line of a rerank's answer: a document's score, its index and its start."""
    start = textwrap.shorten((result["document"].get("text") or "")[:400], 80, placeholder=" ...")
    return f"{result['relevance_score']:.4f}  [{result['index']}] {start}"


def _vector(embedding: list[float] | str) -> str:
    if isinstance(embedding, str):
        return f"{embedding[:32]}... (base64)"
    start = ", ".join(f"{number:.4f}" for number in embedding[:4])
    return f"[{start}, ...] ({len(embedding)} dimensions)"
