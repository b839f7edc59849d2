"""From a request's body to what the engine will get, and its worst case in tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import msgspec

from billing.pricing import Tokens
from scheduling.fleet.catalog import endpoints_of
from scheduling.intake import drafts, engine_limits, prompt_bounds, truncation
from scheduling.intake.bodies import Body, ChatBody, EmbeddingBody
from scheduling.intake.chat_template import ChatTemplate
from scheduling.intake.drafts import Draft
from scheduling.intake.faults import Fault, Rejection
from scheduling.intake.tokenizer import Tokenizer
from scheduling.intake.translating import as_sent, translate
from scheduling.models import Job, ModelRevision, TokenizerFiles

# A text this many times the context is measured by its start first: tokenizing megabytes is slow.
_SUSPICIOUS_CHARACTERS_A_TOKEN = 8


@dataclass(frozen=True, slots=True)
class Measured:
    body: str
    worst: Tokens
    forces_length: bool
    # Exactly the ids that the engine must run, for each prompt. Empty if only a bound is known.
    prompts: Sequence[list[int]] = ()


class Measurer:
    """All of its queries are made when it is created, so a forked process may use it."""

    def __init__(self, revision: ModelRevision, endpoint: str) -> None:
        """Raises a Fault of the whole file if the model does not serve the endpoint."""
        _check_endpoint(revision, endpoint)
        self._tokenizer, template = _load(revision.pk), ChatTemplate.of(revision)
        self._vocabulary, self._traits = engine_limits.vocabulary_size(revision.pk), template.traits
        self._drafter, self._prompt_param = _drafter(endpoint, template, revision)
        self._is_chat = endpoint in (Job.Endpoint.CHAT, Job.Endpoint.RESPONSES)
        self._context = revision.context_length
        self._default_limit = revision.served_model.default_output_limit

    def measure(self, bodies: Sequence[dict[str, Any]]) -> list[Measured | Rejection]:
        drafted = [self._draft(fields) for fields in bodies]
        prompts = [p for draft in drafted if isinstance(draft, Draft) for p in draft.prompts]
        encoded = iter(self._encode([prompt for prompt in prompts if isinstance(prompt, str)]))
        return [
            self._judge(d, [next(encoded) if isinstance(p, str) else p for p in d.prompts])
            if isinstance(d, Draft)
            else d
            for d in drafted
        ]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A chat template writes the special tokens itself.
        return self._tokenizer.encode(texts, add_special_tokens=not self._is_chat)

    def _draft(self, fields: dict[str, Any]) -> Draft | Rejection:
        try:
            draft = self._drafter(translate(fields))
            engine_limits.check_token_ids(draft, self._vocabulary, self._prompt_param)
            if not self._traits.has_exact_ids and isinstance(draft.body, ChatBody):
                engine_limits.check_renderer(draft.body, self._traits.renderer)
            if draft.body.truncate_prompt_tokens is None:
                self._check_size(draft)
        except Rejection as rejection:
            return as_sent(rejection, fields)
        return draft

    def _check_size(self, draft: Draft) -> None:
        enough = self._context * _SUSPICIOUS_CHARACTERS_A_TOKEN
        for prompt in draft.prompts:
            if isinstance(prompt, str) and len(prompt) > 2 * enough:
                (start,) = self._encode([prompt[:enough]])
                if len(start) > self._context:
                    raise self._too_long(f"the prompt has more than {len(start):,}")

    def _judge(self, draft: Draft, prompts: list[list[int]]) -> Measured | Rejection:
        try:
            if self._traits.has_exact_ids:
                return self._fit(draft, prompts)
            # Where vLLM must make the ids itself, ours only stand for how many it may make.
            margin = [0] * prompt_bounds.margin(draft.body, self._traits.renderer)
            return replace(self._fit(draft, [ids and ids + margin for ids in prompts]), prompts=())
        except Rejection as rejection:
            return rejection

    def _fit(self, draft: Draft, prompts: list[list[int]]) -> Measured:
        body = draft.body
        if not all(prompts):
            raise Rejection("The prompt is empty.", param=self._prompt_param)
        if body.truncate_prompt_tokens is not None:
            prompts = self._truncate(draft, prompts, body.truncate_prompt_tokens)
        if isinstance(body, EmbeddingBody):
            return self._fit_inputs(body, prompts)
        longest, total = max(map(len, prompts)), sum(map(len, prompts))
        if longest >= self._context:
            raise self._too_long(f"the prompt has {longest:,}")
        limit = body.max_tokens or min(self._default_limit, self._context - longest)
        if longest + limit > self._context:
            raise self._too_long(f"the prompt has {longest:,} and the output limit is {limit:,}")
        body.max_tokens = engine_limits.fitting_output_limit(body, limit, total, len(prompts))
        worst = Tokens(total, body.max_tokens * body.n * len(prompts))
        forces_length = bool(body.ignore_eos or body.min_tokens)
        return Measured(msgspec.json.encode(body).decode(), worst, forces_length, prompts)

    def _fit_inputs(self, body: EmbeddingBody, prompts: list[list[int]]) -> Measured:
        """With no output to leave room for, an input may fill the context."""
        sizes = list(map(len, prompts))
        if (longest := max(sizes)) > self._context:
            which = f"input[{sizes.index(longest)}]" if len(sizes) > 1 else "the input"
            raise self._too_long(f"{which} has {longest:,}")
        return Measured(msgspec.json.encode(body).decode(), Tokens(sum(sizes)), False, prompts)

    def _truncate(self, draft: Draft, prompts: list[list[int]], asked: int) -> list[list[int]]:
        """vLLM keeps the end of a prompt, but the start of a text that it embeds."""
        body = draft.body
        limit = body.max_tokens or self._default_limit if isinstance(body, Body) else 0
        count = truncation.tokens_to_keep(asked, context=self._context, output_limit=limit)
        body.truncate_prompt_tokens = count
        has_special = isinstance(draft.prompts[0], str) and not self._is_chat
        special = self._special_tokens if has_special else truncation.SpecialTokens()
        return [truncation.truncate(ids, count, special, keep_end=bool(limit)) for ids in prompts]

    @cached_property
    def _special_tokens(self) -> truncation.SpecialTokens:
        return truncation.SpecialTokens.of(self._tokenizer)

    def _too_long(self, size: str) -> Rejection:
        message = f"The model's maximum context length is {self._context:,} tokens, but {size}."
        return Rejection(message, param=self._prompt_param, code="context_length_exceeded")


def _check_endpoint(revision: ModelRevision, endpoint: str) -> None:
    if endpoint not in (served := endpoints_of(revision)):
        name = revision.served_model.name
        message = f"The model {name!r} does not serve {endpoint}: it serves {', '.join(served)}."
        raise Fault("unsupported_endpoint", message, param="endpoint")


def _drafter(
    endpoint: str, template: ChatTemplate, revision: ModelRevision
) -> tuple[Callable[[dict[str, Any]], Draft], str]:
    """And the parameter that holds the endpoint's prompts."""
    match endpoint:
        case Job.Endpoint.CHAT:
            return partial(drafts.draft_chat, template=template), "messages"
        case Job.Endpoint.RESPONSES:
            return partial(drafts.draft_response, template=template), "input"
        case Job.Endpoint.EMBEDDINGS:
            return partial(drafts.draft_embedding, size=revision.embedding_size or 0), "input"
        case _:
            return drafts.draft_completion, "prompt"


@lru_cache(maxsize=4)
def _load(revision_id: int) -> Tokenizer:
    return Tokenizer(TokenizerFiles.objects.get(pk=revision_id).definition)
