"""Check and tokenize request bodies: what the engine will get, and its worst case in tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, cast

import msgspec

from billing.pricing import Tokens
from scheduling.catalog.chats import chat_template_of
from scheduling.catalog.served_models import endpoints_of
from scheduling.intake.errors import LineError
from scheduling.models import Adapter, Job, ModelRevision, TokenizerFiles
from scheduling.prompts import engine_limits, parsing, prompt_bounds, truncation
from scheduling.prompts.bodies import Body, ChatBody, EmbeddingBody, StoredImage
from scheduling.prompts.chat_template import ChatTemplate
from scheduling.prompts.errors import RequestError
from scheduling.prompts.pairs import PairCounter
from scheduling.prompts.parsing import ParsedRequest
from scheduling.prompts.tokenizer import Tokenizer
from scheduling.prompts.translating import as_sent, translate

# Tokenizing megabytes is slow, so a text far longer than the context is first checked by its start.
_PRECHECK_CHARACTERS_PER_TOKEN = 8
_PLACEHOLDER_TOKENS = 16  # At most, of what vLLM writes for an image if the template does not.

_DECIMAL_BYTES, _BASE64_BYTES = 21, 6  # Of one number of an embedding.


@dataclass(frozen=True, slots=True)
class CountedRequest:
    body: str
    worst: Tokens
    forces_length: bool  # By `ignore_eos` or `min_tokens`.
    # Exactly the ids that the engine must run, for each prompt. Empty if only a bound is known.
    prompts: Sequence[list[int]] = ()
    # The size of its answer, apart from the text around it: so many bytes, and more for each token.
    answer_bytes: int = 0
    bytes_per_token: int = 0
    images: Sequence[StoredImage] = ()


class TokenCounter:
    """Counts requests for one model. Only `__init__` queries, so a forked process may use it."""

    def __init__(
        self, revision: ModelRevision, endpoint: str, adapter: Adapter | None = None
    ) -> None:
        """Raises LineError if the model does not serve the endpoint."""
        self.adapter, self.model = adapter, (adapter or revision).served_model
        _check_endpoint(revision, endpoint, self.model.name)
        self._tokenizer = _load_tokenizer(revision.pk)
        template = chat_template_of(revision, self.model)
        self._vocabulary, self._traits = _vocabulary_size(revision.pk), template.traits
        self._parser, self._prompt_param = _parser(endpoint, template, revision)
        self._is_chat = endpoint in (Job.Endpoint.CHAT, Job.Endpoint.RESPONSES)
        self._context, self._dimensions = revision.context_length, revision.embedding_size or 0
        self._default_limit = self.model.default_output_limit
        self.vision = revision.vision if self._is_chat else None
        self._places_images = bool(self.vision) and template.places_images
        self._pairs: PairCounter | None = None
        if revision.scores_pairs:
            reranks = endpoint == Job.Endpoint.RERANK
            self._pairs = PairCounter(self._tokenizer, context=self._context, reranks=reranks)

    def measure(self, bodies: Sequence[dict[str, Any]]) -> list[CountedRequest | RequestError]:
        """Each body's counted request, or its error. All texts are tokenized in one batch."""
        if self._pairs:
            return [
                each
                if isinstance(each, RequestError)
                else CountedRequest(each.body, Tokens(each.tokens), False, (), each.answer_bytes)
                for each in self._pairs.measure(bodies)
            ]
        results = [self._parse(fields) for fields in bodies]
        prompts = [p for each in results if isinstance(each, ParsedRequest) for p in each.prompts]
        encoded = iter(self._encode([prompt for prompt in prompts if isinstance(prompt, str)]))
        return [
            self._count(each, [next(encoded) if isinstance(p, str) else p for p in each.prompts])
            if isinstance(each, ParsedRequest)
            else each
            for each in results
        ]

    def measure_read(
        self, bodies: Sequence[dict[str, Any] | RequestError]
    ) -> list[CountedRequest | RequestError]:
        """`measure`, for what an `ImageReader` returned."""
        counted = iter(self.measure([each for each in bodies if isinstance(each, dict)]))
        return [next(counted) if isinstance(each, dict) else each for each in bodies]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A chat template writes the special tokens itself.
        return self._tokenizer.encode(texts, add_special_tokens=not self._is_chat)

    def _parse(self, fields: dict[str, Any]) -> ParsedRequest | RequestError:
        try:
            parsed = self._parser(translate(fields))
            engine_limits.check_token_ids(parsed, self._vocabulary, self._prompt_param)
            if not self._traits.has_exact_ids and isinstance(parsed.body, ChatBody):
                engine_limits.check_renderer(parsed.body, self._traits.renderer)
            if parsed.body.truncate_prompt_tokens is None:
                self._precheck_length(parsed)
        except RequestError as error:
            return as_sent(error, fields)
        return parsed

    def _precheck_length(self, parsed: ParsedRequest) -> None:
        characters = self._context * _PRECHECK_CHARACTERS_PER_TOKEN
        for prompt in parsed.prompts:
            if isinstance(prompt, str) and len(prompt) > 2 * characters:
                (start,) = self._encode([prompt[:characters]])
                if len(start) > self._context:
                    raise self._too_long(f"the prompt has more than {len(start):,}")

    def _count(
        self, parsed: ParsedRequest, prompts: list[list[int]]
    ) -> CountedRequest | RequestError:
        try:
            if self.vision and (images := parsing.take_images(parsed.body)):
                return self._fit_images(parsed, len(prompts[0]), images, self.vision.is_exact)
            if self._traits.has_exact_ids:
                return self._fit(parsed, prompts)
            # vLLM renders this model's prompts itself, so these ids are only an upper bound.
            margin = [0] * prompt_bounds.margin(parsed.body, self._traits.renderer)
            return replace(self._fit(parsed, [ids and ids + margin for ids in prompts]), prompts=())
        except RequestError as error:
            return error

    def _fit(self, parsed: ParsedRequest, prompts: list[list[int]]) -> CountedRequest:
        """Truncate the prompts if asked, and set an output limit that fits the context."""
        body = parsed.body
        if not all(prompts):
            raise RequestError("The prompt is empty.", param=self._prompt_param)
        if body.truncate_prompt_tokens is not None:
            prompts = self._truncate(parsed, prompts, body.truncate_prompt_tokens)
        if isinstance(body, EmbeddingBody):
            return self._fit_embedding(body, prompts)
        longest, total = max(map(len, prompts)), sum(map(len, prompts))
        if longest >= self._context:
            raise self._too_long(f"the prompt has {longest:,}")
        limit = body.max_tokens or min(self._default_limit, self._context - longest)
        if longest + limit > self._context:
            raise self._too_long(f"the prompt has {longest:,} and the output limit is {limit:,}")
        body.max_tokens = engine_limits.fitting_output_limit(body, limit, total, len(prompts))
        worst = Tokens(total, body.max_tokens * body.n * len(prompts))
        forces_length = bool(body.ignore_eos or body.min_tokens)
        per_input, per_output, _ = engine_limits.bytes_per_token(body)
        encoded = msgspec.json.encode(body).decode()
        return CountedRequest(encoded, worst, forces_length, prompts, per_input * total, per_output)

    def _fit_images(
        self, parsed: ParsedRequest, text_tokens: int, images: list[StoredImage], is_exact: bool
    ) -> CountedRequest:
        """Count a chat with images. It has no token ids, since the engine places its images."""
        body = cast(ChatBody, parsed.body)
        if body.truncate_prompt_tokens is not None:
            message = "A prompt with images cannot be truncated: remove `truncate_prompt_tokens`."
            raise RequestError(message, param="truncate_prompt_tokens")
        placeholder = -1 if self._places_images else _PLACEHOLDER_TOKENS
        total = text_tokens + prompt_bounds.margin(body, self._traits.renderer)
        total += sum(image.tokens + placeholder for image in images)
        if not is_exact:  # A bound must not refuse what fits. The engine refuses what does not.
            limit = body.max_tokens or min(self._default_limit, self._context // 4)
            total = max(text_tokens, min(total, self._context - limit))
        return replace(self._fit(parsed, [[0] * total]), prompts=(), images=images)

    def _fit_embedding(self, body: EmbeddingBody, prompts: list[list[int]]) -> CountedRequest:
        """Count an embedding request. It has no output, so an input may fill the context."""
        sizes = list(map(len, prompts))
        if (longest := max(sizes)) > self._context:
            which = f"input[{sizes.index(longest)}]" if len(sizes) > 1 else "the input"
            raise self._too_long(f"{which} has {longest:,}")
        encoded = msgspec.json.encode(body).decode()
        numbers = len(prompts) * (body.dimensions or self._dimensions)
        size = numbers * (_BASE64_BYTES if body.encoding_format == "base64" else _DECIMAL_BYTES)
        return CountedRequest(encoded, Tokens(sum(sizes)), False, prompts, size)

    def _truncate(
        self, parsed: ParsedRequest, prompts: list[list[int]], asked: int
    ) -> list[list[int]]:
        """Truncate as vLLM does: keep the end of a prompt, but the start of an embedding input."""
        body = parsed.body
        limit = body.max_tokens or self._default_limit if isinstance(body, Body) else 0
        count = truncation.tokens_to_keep(asked, context=self._context, output_limit=limit)
        body.truncate_prompt_tokens = count
        has_special = isinstance(parsed.prompts[0], str) and not self._is_chat
        special = self._special_tokens if has_special else truncation.SpecialTokens()
        return [truncation.truncate(ids, count, special, keep_end=bool(limit)) for ids in prompts]

    @cached_property
    def _special_tokens(self) -> truncation.SpecialTokens:
        return truncation.SpecialTokens.of(self._tokenizer)

    def _too_long(self, size: str) -> RequestError:
        message = f"The model's maximum context length is {self._context:,} tokens, but {size}."
        return RequestError(message, param=self._prompt_param, code="context_length_exceeded")


def _check_endpoint(revision: ModelRevision, endpoint: str, name: str) -> None:
    if endpoint not in (served := endpoints_of(revision)):
        message = f"The model {name!r} does not serve {endpoint}: it serves {', '.join(served)}."
        raise LineError("unsupported_endpoint", message, param="endpoint")


def _parser(
    endpoint: str, template: ChatTemplate, revision: ModelRevision
) -> tuple[Callable[[dict[str, Any]], ParsedRequest], str]:
    """The endpoint's parse function, and the name of the parameter that holds its prompts."""
    match endpoint:
        case Job.Endpoint.CHAT:
            return partial(parsing.parse_chat, template=template), "messages"
        case Job.Endpoint.RESPONSES:
            return partial(parsing.parse_response, template=template), "input"
        case Job.Endpoint.EMBEDDINGS:
            return partial(parsing.parse_embedding, size=revision.embedding_size or 0), "input"
        case _:
            return parsing.parse_completion, "prompt"


@lru_cache(maxsize=4)
def _load_tokenizer(revision_id: int) -> Tokenizer:
    return Tokenizer(TokenizerFiles.objects.get(pk=revision_id).definition)


@lru_cache(maxsize=256)
def _vocabulary_size(revision_id: int) -> int:
    return engine_limits.vocabulary_size(TokenizerFiles.objects.get(pk=revision_id).definition)
