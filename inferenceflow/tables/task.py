"""What is asked of every row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.prompt import Prompt, bind, bind_column
from inferenceflow.tables.schema import Json, type_of, unwrapped

CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"


@dataclass(frozen=True, kw_only=True)
class Task:
    """Its fields are plain JSON, so `Task(**dataclasses.asdict(task))` survives being stored."""

    prompt: str | None = None  # A text file needs none.
    system: str | None = None
    schema: Json | None = None
    choices: Sequence[str] | None = None
    embed: str | None = None  # The column to embed, in place of a prompt.
    images: Sequence[str] = ()  # Columns that hold or name images and PDFs.
    new_columns: Sequence[str] | Mapping[str, str] = ()  # In order, or by their default names.
    parameters: Json = field(default_factory=dict)  # More of each body, such as `max_tokens`.

    def __post_init__(self) -> None:
        if self.schema is not None and self.choices is not None:
            raise TableError("Give a schema or choices, not both.")
        for_chat = (self.prompt, self.system, self.schema, self.choices, self.images or None)
        samples = self.parameters.keys() & {"max_tokens", "temperature"}
        if self.embed is not None and (samples or any(each is not None for each in for_chat)):
            raise TableError(
                "An embedding is of a column alone: it takes no prompt, system prompt, schema,"
                " choices, images, output limit or temperature."
            )
        if self.choices is not None and not _are_choices(self.choices):
            raise TableError("The choices must be two or more different texts, none of them empty.")
        if self.schema is not None:
            type_of(unwrapped(self.schema))

    @property
    def endpoint(self) -> str:
        return CHAT if self.embed is None else EMBEDDINGS

    def for_lines(self) -> Self:
        """Return the task for a text file, whose lines are by default sent as they are."""
        has_default = self.prompt is None and self.embed is None and not self.images
        return replace(self, prompt="{text}") if has_default else self

    def bind(self, columns: Sequence[str], known_images: tuple[int, ...] = ()) -> Prompt:
        if self.embed is not None:
            return bind_column(self.embed, columns)
        if (self.images or known_images) and not self.prompt:
            raise TableError(
                "The prompt must say what to ask of each image or PDF.",
                hint="Give one such as --prompt 'What is the total?'.",
            )
        return bind(self.prompt or "", columns, images=self.images, known_images=known_images)

    def body(self, content: str | list[Json]) -> Json:
        if self.embed is not None:
            return {"input": content, **self.parameters}
        opening = [{"role": "system", "content": self.system}] if self.system else []
        body: Json = {"messages": [*opening, {"role": "user", "content": content}]}
        if self.schema is not None:
            wanted = {"name": "answer", "schema": unwrapped(self.schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        if self.choices is not None:
            body["structured_outputs"] = {"choice": list(self.choices)}
        return {**body, **self.parameters}


def _are_choices(choices: Sequence[Any]) -> bool:
    are_texts = all(isinstance(choice, str) and choice.strip() for choice in choices)
    return are_texts and not isinstance(choices, str) and len(set(choices)) > 1
