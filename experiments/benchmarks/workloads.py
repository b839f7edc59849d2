"""The files of the engine benchmark. Only `repeats` has equal lines, which would run once."""

import random
from dataclasses import dataclass, replace
from typing import Any

from experiments.benchmarks import batches
from experiments.benchmarks.text import words
from scheduling.models import Job
from workers.messages import ModelSpec

_QUESTION_TOKENS = 12
# Every value is from a short list, so that even random weights end the object.
_PROPERTIES = {
    "topic": {"enum": ["school", "house", "world"]},
    "when": {"enum": ["day", "year"]},
    "people": {"type": "boolean"},
}
_SCHEMA = {
    "type": "object",
    "properties": _PROPERTIES,
    "required": list(_PROPERTIES),
    "additionalProperties": False,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """The shape of a file. Output limits are equal, so starting long ones first gains nothing."""

    document_tokens: int
    output_tokens: int = 0  # If 0, the documents are embedded.
    instruction_tokens: int = 0  # Before every document.
    questions: int = 1  # About each document.
    copies: int = 1  # Of each line.
    texts: int = 1  # In each embedding line.
    has_schema: bool = False
    small_cache: bool = False
    margin: float = 1.25  # Enlarges a trial's estimate: a short trial runs in slower batches.

    @property
    def embeds(self) -> bool:
        return not self.output_tokens

    @property
    def endpoint(self) -> str:
        return Job.Endpoint.EMBEDDINGS if self.embeds else Job.Endpoint.CHAT

    @property
    def lines_per_document(self) -> int:
        return self.questions * self.copies

    def prompts(self, documents: int, seed: int) -> list[str]:
        """The prompts, grouped by document."""
        rng = random.Random(seed)
        instruction = f"{words(rng, self.instruction_tokens)}\n".lstrip()
        texts = [instruction + words(rng, self.document_tokens) for _ in range(documents)]
        asked = [
            f"{text}\n{words(rng, _QUESTION_TOKENS)}?"
            for text in texts
            for _ in range(self.questions)
        ]
        return [prompt for prompt in asked for _ in range(self.copies)]

    def lines(
        self, model: ModelSpec, documents: int, seed: int, *, shuffled: bool = True
    ) -> list[bytes]:
        if self.embeds:
            rng = random.Random(seed)
            bodies = ({"input": self._input(rng)} for _ in range(documents))
            return list(batches.batch_lines(model.name, self.endpoint, bodies))
        prompts = self.prompts(documents, seed)
        if shuffled:
            random.Random(seed).shuffle(prompts)
        parameters = self._parameters()
        if model.thinks_unasked is not None:  # Thinking defaults to off here, often on in vLLM.
            parameters["chat_template_kwargs"] = {"enable_thinking": False, "thinking": False}
        return list(batches.chat_lines(model.name, prompts, **parameters))

    def _input(self, rng: random.Random) -> str | list[str]:
        texts = [words(rng, self.document_tokens) for _ in range(self.texts)]
        return texts if self.texts > 1 else texts[0]

    def _parameters(self) -> dict[str, Any]:
        greedy = {"max_tokens": self.output_tokens, "temperature": 0}
        if not self.has_schema:
            return greedy | {"ignore_eos": True}
        schema = {"name": "record", "schema": _SCHEMA}
        return greedy | {"response_format": {"type": "json_schema", "json_schema": schema}}


_INDEPENDENT = Workload(document_tokens=60, output_tokens=32, margin=1.55)
_SHARED = Workload(document_tokens=450, questions=5, output_tokens=16)
_CLASSIFY = Workload(
    instruction_tokens=300, document_tokens=40 - _QUESTION_TOKENS, output_tokens=3, margin=2
)
_EMBED = Workload(document_tokens=40, margin=2)
WORKLOADS = {
    "independent": _INDEPENDENT,
    "shared_prefix": replace(_SHARED, small_cache=True),
    "shared_prefix_roomy": _SHARED,
    "classify": _CLASSIFY,
    "extract": replace(_CLASSIFY, output_tokens=64, has_schema=True),
    "embed": _EMBED,
    "embed_100": replace(_EMBED, texts=100),
    "repeats": replace(_INDEPENDENT, copies=2, margin=3),
}
# What runs when none is named.
FOR_GENERATED_MODELS = ("classify", "extract", "repeats", "embed", "embed_100")
FOR_CHAT_MODELS = ("independent", "shared_prefix", "shared_prefix_roomy", "repeats")
FOR_EMBEDDING_MODELS = ("embed", "embed_100")
