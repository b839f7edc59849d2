"""What a served model can do in a chat: its own traits, and what its operator has set."""

from dataclasses import dataclass, replace

import msgspec

from scheduling.catalog.served_models import endpoints_of
from scheduling.fleet.workers import ready_workers
from scheduling.models import Job, ModelRevision, ServedModel, TokenizerFiles
from scheduling.prompts.chat_template import ChatTemplate
from scheduling.prompts.families import Thinking, Traits
from workers.messages import OwnArguments


@dataclass(frozen=True, slots=True)
class ChatSettings:
    traits: Traits
    thinking_default: bool | None  # The operator's. None leaves it to the chat template.

    @property
    def thinks_by_default(self) -> bool:
        if self.traits.thinking is Thinking.OPTIONAL and self.thinking_default is not None:
            return self.thinking_default
        return self.traits.thinks_unasked


def chat_settings(revision: ModelRevision) -> ChatSettings:
    traits, default = revision.traits, revision.served_model.thinks_by_default
    for own in _own_arguments(revision.served_model):
        if own.chat_template:
            traits = replace(traits, shows_tools=True)
        if own.tool_parser:
            traits = replace(traits, tool_parser="--tool-call-parser")
        if own.thinks_by_default is not None:
            default = own.thinks_by_default
    return ChatSettings(traits, default)


def chat_template_of(revision: ModelRevision) -> ChatTemplate:
    files = TokenizerFiles.objects.defer("definition").get(pk=revision.pk)
    chats = chat_settings(revision)
    return ChatTemplate(
        files.chat_templates, files.special_tokens, chats.traits, chats.thinking_default
    )


def describe_chats(revision: ModelRevision) -> str | None:
    """One line for the operator, or None for a model that does not chat."""
    if Job.Endpoint.CHAT not in endpoints_of(revision):
        return None
    settings = chat_settings(revision)
    if settings.traits.thinking is not Thinking.OPTIONAL:
        return str(settings.traits)
    return f"{settings.traits}, {'on' if settings.thinks_by_default else 'off'} by default"


def _own_arguments(model: ServedModel) -> list[OwnArguments]:
    """Those of the ready workers or, while there is none, of the one last heard from."""
    workers = list(ready_workers().filter(served_model=model).order_by("pk"))
    if not workers:
        workers = list(model.workers.exclude(last_seen_at=None).order_by("-last_seen_at")[:1])
    reports = (worker.telemetry.get("own_arguments", {}) for worker in workers)
    return [msgspec.convert(report, OwnArguments) for report in reports]
