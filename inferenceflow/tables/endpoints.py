"""Finds the endpoint of a batch file, whose lines need not name it."""

from collections.abc import Callable, Iterable

from inferenceflow.tables.schema import Json
from inferenceflow.tables.task import CHAT, EMBEDDINGS

_COMPLETIONS = "/v1/completions"
_RESPONSES = "/v1/responses"
_RERANK = "/v1/rerank"
_SCORE = "/v1/score"
_ENDPOINTS = (CHAT, EMBEDDINGS, _COMPLETIONS, _RESPONSES, _RERANK, _SCORE)
_BY_FIELD = {
    "prompt": _COMPLETIONS,
    "input": _RESPONSES,
    "query": _RERANK,
    "queries": _SCORE,
    "text_1": _SCORE,
    "data_1": _SCORE,
    "messages": CHAT,
}


def endpoint_of(requests: Iterable[Json], *, model_embeds: Callable[[], bool]) -> str:
    """Return the first URL of any request, or the endpoint that takes its body's fields."""
    for request in requests:
        if isinstance(url := request.get("url"), str) and url.startswith("/v1/"):
            return url
        if f"/v1{url}" in _ENDPOINTS:  # As Azure writes it.
            return f"/v1{url}"
        fields = {} if "url" in request else body_of(request)
        if found := next((each for name, each in _BY_FIELD.items() if name in fields), None):
            return EMBEDDINGS if found == _RESPONSES and model_embeds() else found
    return CHAT


def body_of(request: Json) -> Json:
    return body if isinstance(body := request.get("body"), dict) else {}
