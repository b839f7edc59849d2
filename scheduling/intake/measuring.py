"""From a request's body to what the engine will get, and its worst case in tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
from django.conf import settings

from billing.pricing import Tokens
from scheduling.intake.bodies import Body, ChatBody, CompletionBody
from scheduling.intake.chat_template import ChatTemplate
from scheduling.intake.faults import Rejection
from scheduling.intake.parameters import check_body
from scheduling.intake.tokenizer import Tokenizer
from scheduling.models import Job, ModelRevision, TokenizerFiles

Prompt = str | list[int]

# A text this many times the context is measured by its start first: tokenizing megabytes is slow.
_SUSPICIOUS_CHARACTERS_A_TOKEN = 8


@dataclass(frozen=True, slots=True)
class Measured:
    body: str
    worst: Tokens
    forces_length: bool
    tokens: Sequence[int] = ()  # Of its first prompt, if an engine could cache them.


@dataclass(frozen=True, slots=True)
class _Draft:
    body: Body
    prompts: list[Prompt]


class Measurer:
    def __init__(self, revision: ModelRevision, endpoint: str) -> None:
        self._tokenizer, self._template = _load(revision.pk)
        self._is_chat = endpoint == Job.Endpoint.CHAT
        self._context = revision.context_length
        self._default_limit = revision.served_model.default_output_limit

    def measure(self, bodies: Sequence[dict[str, Any]]) -> list[Measured | Rejection]:
        drafts = [self._draft(fields) for fields in bodies]
        prompts = [p for draft in drafts if isinstance(draft, _Draft) for p in draft.prompts]
        encoded = iter(self._encode([prompt for prompt in prompts if isinstance(prompt, str)]))
        return [
            self._fit(d.body, [next(encoded) if isinstance(p, str) else p for p in d.prompts])
            if isinstance(d, _Draft)
            else d
            for d in drafts
        ]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A chat template writes the special tokens itself.
        return self._tokenizer.encode(texts, add_special_tokens=not self._is_chat)

    def _draft(self, fields: dict[str, Any]) -> _Draft | Rejection:
        try:
            if self._is_chat:
                chat = check_body(fields, ChatBody)
                draft = _Draft(chat, [self._template.render(chat)])
            else:
                completion = check_body(fields, CompletionBody)
                draft = _Draft(completion, _prompts_of(completion))
            self._check_size(draft)
        except Rejection as rejection:
            return rejection
        return draft

    def _check_size(self, draft: _Draft) -> None:
        if draft.body.n * len(draft.prompts) > settings.MAX_CHOICES:
            raise Rejection(f"A request gives {settings.MAX_CHOICES} choices at most.", param="n")
        enough = self._context * _SUSPICIOUS_CHARACTERS_A_TOKEN
        for prompt in draft.prompts:
            if isinstance(prompt, str) and len(prompt) > 2 * enough:
                (start,) = self._encode([prompt[:enough]])
                if len(start) > self._context:
                    raise self._too_long(f"the prompt has more than {len(start):,}")

    def _fit(self, body: Body, prompts: list[list[int]]) -> Measured | Rejection:
        longest = max(map(len, prompts))
        if not all(prompts):
            return Rejection("The prompt is empty.", param=self._prompt_param)
        if longest >= self._context:
            return self._too_long(f"the prompt has {longest:,}")
        limit = body.max_tokens or min(self._default_limit, self._context - longest)
        if longest + limit > self._context:
            return self._too_long(f"the prompt has {longest:,} and the output limit is {limit:,}")
        body.max_tokens = limit
        worst = Tokens(sum(map(len, prompts)), limit * body.n * len(prompts))
        forces_length = bool(body.ignore_eos or body.min_tokens)
        return Measured(msgspec.json.encode(body).decode(), worst, forces_length, prompts[0])

    def _too_long(self, size: str) -> Rejection:
        message = f"The model's maximum context length is {self._context:,} tokens, but {size}."
        return Rejection(message, param=self._prompt_param, code="context_length_exceeded")

    @property
    def _prompt_param(self) -> str:
        return "messages" if self._is_chat else "prompt"


def _prompts_of(body: CompletionBody) -> list[Prompt]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    if len({type(item) for item in body.prompt}) > 1:
        raise Rejection("A list of prompts cannot mix text and token ids.", param="prompt")
    token_ids = [item for item in body.prompt if isinstance(item, int)]
    return [token_ids] if token_ids else [item for item in body.prompt if not isinstance(item, int)]


@lru_cache(maxsize=4)
def _load(revision_id: int) -> tuple[Tokenizer, ChatTemplate]:
    files = TokenizerFiles.objects.get(pk=revision_id)
    return Tokenizer(files.definition), ChatTemplate(files.chat_templates, files.special_tokens)
