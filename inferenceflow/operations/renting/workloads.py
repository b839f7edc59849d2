"""Finds the model and counts the tokens that `compare_costs` prices. It needs no database."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from django.db import OperationalError

from billing.errors import DomainError
from inferenceflow.operations.renting.catalog import size_of, snapshot_of
from providers import cache
from providers.costs import Measurement
from providers.fit import ModelSize
from scheduling.catalog.served_models import DEFAULT_MAX_OUTPUT
from scheduling.catalog.sources import ModelSnapshot, fetch_snapshot
from scheduling.intake.errors import LineError
from scheduling.intake.reader import read_lines
from scheduling.intake.validation import file_limits
from scheduling.models import ModelRevision
from scheduling.prompts import parsing
from scheduling.prompts.bodies import Body
from scheduling.prompts.chat_template import ChatTemplate
from scheduling.prompts.errors import RequestError
from scheduling.prompts.pairs import PairCounter
from scheduling.prompts.tokenizer import Tokenizer

_CHUNK_LINES = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    snapshot: ModelSnapshot
    size: ModelSize
    context_length: int
    default_output_limit: int
    measurements: list[Measurement]


@dataclass(slots=True)
class Counts:
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0  # At each request's limit.


def find_model(name: str) -> Model:
    """Look `name` up as a served model, else as `register_model` would: on the hub or on disk."""
    served, measurements = None, []
    with contextlib.suppress(OperationalError):
        served = ModelRevision.objects.filter(served_model__name=name, is_current=True).first()
    snapshot = snapshot_of(served) if served else fetch_snapshot(name, None)
    with contextlib.suppress(OperationalError):
        measurements = cache.measurements_of(snapshot.repository, snapshot.revision)
    context = snapshot.default_context
    limit = min(DEFAULT_MAX_OUTPUT, context // 4)
    return Model(
        snapshot=snapshot,
        size=size_of(snapshot),
        context_length=served.context_length if served else context,
        default_output_limit=served.served_model.default_output_limit if served else limit,
        measurements=measurements,
    )


def model_named_in(path: Path) -> str:
    _, body = next(_bodies(path))
    if not isinstance(name := body.get("model"), str) or not name.isprintable():
        raise DomainError(f"The first request of {path} names no model: give --model.")
    return name


def count_tokens(path: Path, model: Model) -> Counts:
    files = model.snapshot
    tokenizer = Tokenizer(files.tokenizer)
    if files.scores_pairs:
        return _count_pairs(path, tokenizer, model.context_length)
    template = ChatTemplate(files.chat_templates, files.special_tokens, files.traits, False)
    counts, bodies = Counts(), _bodies(path)
    while group := list(itertools.islice(bodies, _CHUNK_LINES)):
        texts: list[str] = []
        for number, fields in group:
            try:
                parsed = _parse(fields, template, files.embedding_size)
            except RequestError as error:
                raise DomainError(f"Line {number} of {path}: {error}") from None
            prompts, body = parsed.prompts, parsed.body
            texts += [prompt for prompt in prompts if isinstance(prompt, str)]
            counts.input_tokens += sum(len(p) for p in prompts if not isinstance(p, str))
            if isinstance(body, Body):
                limit = body.max_tokens or model.default_output_limit
                counts.output_tokens += len(prompts) * body.n * limit
        counts.requests += len(group)
        counts.input_tokens += sum(map(len, tokenizer.encode(texts, add_special_tokens=False)))
    return counts


def _count_pairs(path: Path, tokenizer: Tokenizer, context: int) -> Counts:
    rerank, score = (PairCounter(tokenizer, context=context, reranks=r) for r in (True, False))
    counts = Counts()
    for number, fields in _bodies(path):
        fields.pop("model", None)
        (counted,) = (rerank if "query" in fields else score).measure([fields])
        if isinstance(counted, RequestError):
            raise DomainError(f"Line {number} of {path}: {counted}")
        counts.requests += 1
        counts.input_tokens += counted.tokens
    return counts


def _parse(
    fields: dict[str, Any], template: ChatTemplate, embedding_size: int | None
) -> parsing.ParsedRequest:
    """Parse a body, inferring its endpoint from it and the model: a line may lack a `url`."""
    fields.pop("model", None)
    if embedding_size:
        return parsing.parse_embedding(fields, embedding_size)
    if "input" in fields:
        return parsing.parse_response(fields, template)
    if "prompt" in fields:
        return parsing.parse_completion(fields)
    return parsing.parse_chat(fields, template)


def _bodies(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        with path.open("rb") as file:
            for line in read_lines(file, file_limits()):
                if isinstance(line, LineError):
                    raise line
                yield line.number, _body(line.text, f"Line {line.number} of {path}")
    except OSError as error:
        raise DomainError(f"{path} cannot be read ({error.strerror or error}).") from None
    except LineError as error:
        raise DomainError(f"{path}: {error}") from None


def _body(text: str, where: str) -> dict[str, Any]:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        line = msgspec.json.decode(text)
        if isinstance(line, dict) and isinstance(body := line.get("body"), dict):
            return body
    raise DomainError(f"{where} is not a batch request: a JSON object with a `body`.")
