"""Check and count the bodies of /v1/score and /v1/rerank: pairs of texts for a cross-encoder.

The engine reads each pair as one input, so a query counts again beside every document.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from scheduling.prompts import truncation
from scheduling.prompts.bodies import Truncation
from scheduling.prompts.errors import RequestError
from scheduling.prompts.parameters import check_body, required
from scheduling.prompts.tokenizer import Tokenizer
from scheduling.prompts.translating import translate
from workers.messages import MAX_REPORT_BYTES

MAX_PAIRS = 2048
# The worker tokenizes the query once for each pair, and sends a rerank's documents back.
MAX_PAIR_BYTES = MAX_REPORT_BYTES // 2
_RESULT_BYTES = 100  # Of one pair's score, in an answer's JSON.

Texts = str | Annotated[list[str], Meta(min_length=1)]
Limit = Annotated[int, Meta(ge=0, le=2**31 - 1)]  # 0 is no limit.


class _Options(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    use_activation: bool | None = None
    max_tokens_per_query: Limit = 0
    max_tokens_per_doc: Limit = 0
    truncate_prompt_tokens: Truncation | None = None


class RerankBody(_Options, kw_only=True):
    query: str
    documents: Texts
    top_n: Limit = 0
    return_documents: bool | None = None  # Dropped: vLLM always returns them.


class ScoreBody(_Options, kw_only=True):
    queries: Texts | None = None
    documents: Texts | None = None
    # vLLM's other names. Validation moves them to the two fields above.
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


class _Side(NamedTuple):
    param: str  # As the customer wrote it.
    texts: list[str]


class _Pairs(NamedTuple):
    body: RerankBody | ScoreBody
    queries: _Side  # One, or one for each document.
    documents: _Side


class CountedPairs(NamedTuple):
    body: str
    tokens: int
    answer_bytes: int


class PairCounter:
    def __init__(self, tokenizer: Tokenizer, *, context: int, reranks: bool) -> None:
        self._tokenizer, self._context, self._reranks = tokenizer, context, reranks
        self._special = tokenizer.special_tokens_in_a_pair()

    def measure(self, bodies: Sequence[dict[str, Any]]) -> list[CountedPairs | RequestError]:
        """Each body's count, or its error. All texts are tokenized in one batch."""
        results = [self._parse(fields) for fields in bodies]
        parsed = [each for each in results if isinstance(each, _Pairs)]
        texts = list({text: None for p in parsed for text in p.queries.texts + p.documents.texts})
        encoded = self._tokenizer.encode(texts, add_special_tokens=False)
        lengths = dict(zip(texts, map(len, encoded), strict=True))
        return [self._count(r, lengths) if isinstance(r, _Pairs) else r for r in results]

    def _parse(self, fields: dict[str, Any]) -> _Pairs | RequestError:
        try:
            pairs = (_parse_rerank if self._reranks else _parse_score)(translate(fields))
            _check_pairs(pairs)
            self._resolve_limits(pairs.body)
        except RequestError as error:
            return error
        return pairs

    def _resolve_limits(self, body: _Options) -> None:
        # vLLM refuses a limit that reaches the context length, and other services' defaults do.
        body.max_tokens_per_query = min(body.max_tokens_per_query, self._context - 1)
        body.max_tokens_per_doc = min(body.max_tokens_per_doc, self._context - 1)
        if (asked := body.truncate_prompt_tokens) is not None:
            kept = truncation.tokens_to_keep(asked, context=self._context, output_limit=0)
            if kept < self._special + 2:
                message = f"`{truncation.PARAM}` leaves no room beside the model's special tokens."
                raise RequestError(message, param=truncation.PARAM)
            body.truncate_prompt_tokens = kept

    def _count(self, pairs: _Pairs, lengths: dict[str, int]) -> CountedPairs | RequestError:
        body, pair_limit, sizes = pairs.body, pairs.body.truncate_prompt_tokens, []
        for index, (query, document) in enumerate(_each_pair(pairs)):
            query_tokens = _at_most(lengths[query], body.max_tokens_per_query) + self._special
            size = query_tokens + _at_most(lengths[document], body.max_tokens_per_doc)
            size = _at_most(size, pair_limit)
            if size > self._context:
                return self._too_long(pairs.documents.param, index, size)
            # With a limit on documents, vLLM cuts only the document to make a pair fit.
            if body.max_tokens_per_doc and query_tokens >= (pair_limit or math.inf):
                message = "The query leaves no room for a document: set `max_tokens_per_query`."
                return RequestError(message, param=pairs.queries.param)
            sizes.append(size)
        encoded = msgspec.json.encode(body)
        echoed = len(encoded) if self._reranks else 0
        return CountedPairs(encoded.decode(), sum(sizes), echoed + _RESULT_BYTES * len(sizes))

    def _too_long(self, param: str, index: int, size: int) -> RequestError:
        return RequestError(
            f"The model's maximum context length is {self._context:,} tokens, but the query and "
            f"{param}[{index}] have {size:,}. `{truncation.PARAM}: -1` cuts each pair to fit.",
            param=param,
            code="context_length_exceeded",
        )


def _parse_rerank(fields: dict[str, Any]) -> _Pairs:
    body = check_body(fields, RerankBody)
    body.return_documents = None
    return _Pairs(body, _side("query", body.query), _side("documents", body.documents))


def _parse_score(fields: dict[str, Any]) -> _Pairs:
    body = check_body(fields, ScoreBody)
    queries = _take_one_of(body, "queries", "text_1", "data_1")
    documents = _take_one_of(body, "documents", "items", "text_2", "data_2")
    body.queries, body.documents = queries.texts, documents.texts
    return _Pairs(body, queries, documents)


def _take_one_of(body: ScoreBody, *names: str) -> _Side:
    """Remove from the body the one of these equivalent fields that it has."""
    param, *others = [name for name in names if getattr(body, name) is not None] or names[:1]
    if others:
        raise RequestError(f"`{param}` and `{others[0]}` mean the same: give one.", param=others[0])
    side = _side(param, required(getattr(body, param), param))
    setattr(body, param, None)
    return side


def _side(param: str, texts: Texts) -> _Side:
    return _Side(param, [texts] if isinstance(texts, str) else texts)


def _check_pairs(pairs: _Pairs) -> None:
    _, queries, documents = pairs
    if not all(queries.texts):
        raise RequestError("A query is empty.", param=queries.param)
    if len(queries.texts) not in (1, len(documents.texts)):
        raise RequestError(
            f"`{queries.param}` has {len(queries.texts):,} texts and `{documents.param}` has "
            f"{len(documents.texts):,}: give one query, or one for each document.",
            param=queries.param,
        )
    if len(documents.texts) > MAX_PAIRS:
        message = f"A request has {MAX_PAIRS:,} pairs at most: split this one."
        raise RequestError(message, param=documents.param)
    repeats = len(documents.texts) // len(queries.texts)
    if repeats * _size_bytes(queries) + _size_bytes(documents) > MAX_PAIR_BYTES:
        raise RequestError(
            f"A request's pairs hold {MAX_PAIR_BYTES // 2**20} MiB at most, with the query counted "
            "in each: split this one.",
            param=documents.param,
        )


def _size_bytes(side: _Side) -> int:
    return len(msgspec.json.encode(side.texts))


def _each_pair(pairs: _Pairs) -> Iterator[tuple[str, str]]:
    queries, documents = pairs.queries.texts, pairs.documents.texts
    return zip(queries * (len(documents) // len(queries)), documents, strict=True)


def _at_most(tokens: int, limit: int | None) -> int:
    return min(tokens, limit or tokens)
