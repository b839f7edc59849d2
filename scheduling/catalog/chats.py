"""A served model's chat capabilities: its own traits, and the operator's overrides."""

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
    thinking_default: bool | None  # Set by the operator. None defers to the chat template.

    @property
    def thinks_by_default(self) -> bool:
        if self.traits.thinking is Thinking.OPTIONAL and self.thinking_default is not None:
            return self.thinking_default
        return self.traits.thinks_unasked


def chat_settings(revision: ModelRevision, model: ServedModel | None = None) -> ChatSettings:
    """`model` is the one that is asked for, which may be an adapter on the revision."""
    traits, default = revision.traits, (model or revision.served_model).thinks_by_default
    for arguments in _operator_arguments(revision.served_model):
        if arguments.chat_template:
            traits = replace(traits, shows_tools=True)
        if arguments.tool_parser:
            traits = replace(traits, tool_parser="--tool-call-parser")
        if arguments.thinks_by_default is not None:
            default = arguments.thinks_by_default
    return ChatSettings(traits, default)


def chat_template_of(revision: ModelRevision, model: ServedModel | None = None) -> ChatTemplate:
    files = TokenizerFiles.objects.defer("definition").get(pk=revision.pk)
    chat = chat_settings(revision, model)
    traits, default = chat.traits, chat.thinking_default
    return ChatTemplate(files.chat_templates, files.special_tokens, traits, default)


def describe_chats(revision: ModelRevision, model: ServedModel | None = None) -> str | None:
    """A one-line summary for the operator, or None if the model does not serve chats."""
    if Job.Endpoint.CHAT not in endpoints_of(revision):
        return None
    settings = chat_settings(revision, model)
    text = str(settings.traits)
    if settings.traits.thinking is Thinking.OPTIONAL:
        text += f", {'on' if settings.thinks_by_default else 'off'} by default"
    return f"{text}; {vision}" if (vision := revision.vision) else text


def _operator_arguments(model: ServedModel) -> list[OwnArguments]:
    """The operator's vLLM arguments on each ready worker, or else on the last one seen."""
    workers = list(ready_workers().filter(served_model=model).order_by("pk"))
    if not workers:
        workers = list(model.workers.exclude(last_seen_at=None).order_by("-last_seen_at")[:1])
    reports = (worker.telemetry.get("own_arguments", {}) for worker in workers)
    return [msgspec.convert(report, OwnArguments) for report in reports]
