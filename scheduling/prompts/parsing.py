"""Parse a request of any endpoint into a checked body and its prompts, not yet tokenized."""

from dataclasses import dataclass
from typing import Any

from django.conf import settings

from scheduling.prompts.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    FunctionsChat,
    Prompts,
    StoredImage,
)
from scheduling.prompts.chat_template import ChatTemplate
from scheduling.prompts.errors import RequestError
from scheduling.prompts.parameters import check_body
from scheduling.prompts.responses import as_chat
from workers.messages import MAX_REPORT_BYTES

Prompt = str | list[int]

MAX_EMBEDDING_INPUTS = 2048  # OpenAI's limit.
_BYTES_PER_NUMBER = {"float": 24, "base64": 6}  # At most, in an answer's JSON.


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    body: Body | EmbeddingBody
    prompts: list[Prompt]


def parse_chat(fields: dict[str, Any], template: ChatTemplate) -> ParsedRequest:
    chat = check_body(fields, FunctionsChat if "functions" in fields else ChatBody)
    return _check_choices(chat, [template.render(chat)])


def parse_response(fields: dict[str, Any], template: ChatTemplate) -> ParsedRequest:
    chat = as_chat(fields)
    return ParsedRequest(chat, [template.render(chat, "input")])


def parse_completion(fields: dict[str, Any]) -> ParsedRequest:
    completion = check_body(fields, CompletionBody)
    return _check_choices(completion, _as_prompt_list(completion.prompt, "prompt"))


def parse_embedding(fields: dict[str, Any], size: int) -> ParsedRequest:
    body = check_body(fields, EmbeddingBody)
    prompts, dimensions = _as_prompt_list(body.input, "input"), body.dimensions or size
    if not all(prompts):  # Once tokenized, special tokens would hide an empty input.
        raise RequestError("An input is empty.", param="input")
    if dimensions > size:
        message = f"This model's vectors have {size:,} dimensions, and cannot be made longer."
        raise RequestError(message, param="dimensions")
    fitting = MAX_REPORT_BYTES // (dimensions * _BYTES_PER_NUMBER[body.encoding_format] + 64)
    if len(prompts) > (limit := min(MAX_EMBEDDING_INPUTS, fitting)):
        raise RequestError(
            f"A request has {limit:,} inputs at most: split this one.", param="input"
        )
    if dimensions == size:  # vLLM refuses any `dimensions` for a non-Matryoshka model.
        body.dimensions = None
    return ParsedRequest(body, prompts)


def take_images(body: Body | EmbeddingBody) -> list[StoredImage]:
    """A chat's images. Their parts are left with only a URL, as the engine's types want."""
    images = []
    for message in body.messages if isinstance(body, ChatBody) else ():
        for part in message.content if isinstance(message.content, list) else ():
            if part.image_url:
                images.append(part.image_url)
                part.image_url = {"url": part.image_url.url}
    return images


def _check_choices(body: Body, prompts: list[Prompt]) -> ParsedRequest:
    if body.n * len(prompts) > settings.MAX_CHOICES:
        raise RequestError(f"A request gives {settings.MAX_CHOICES} choices at most.", param="n")
    return ParsedRequest(body, prompts)


def _as_prompt_list(prompts: Prompts, param: str) -> list[Prompt]:
    if isinstance(prompts, str):
        return [prompts]
    if len({type(item) for item in prompts}) > 1:
        raise RequestError("A list of prompts cannot mix text and token ids.", param=param)
    token_ids = [item for item in prompts if isinstance(item, int)]
    return [token_ids] if token_ids else [item for item in prompts if not isinstance(item, int)]
