"""Decide whether a request's model thinks (reasons) before it answers."""

from scheduling.prompts.bodies import ChatBody, TemplateOptions, ThinkingSwitch
from scheduling.prompts.errors import RequestError
from scheduling.prompts.families import MISTRAL, Renderer, Thinking, Traits

_HARMONY_EFFORTS = ("low", "medium", "high")


def resolve(body: ChatBody, traits: Traits, *, default: bool | None) -> None:
    """Write the thinking choice into the body, in the form that template and parser both read.

    `default` is the operator's choice for a request that makes none.
    """
    requested = _requested(body)
    wanted = default if requested is None else requested
    body.enable_thinking = body.thinking = body.chat_template_kwargs = None
    if traits.renderer is Renderer.HARMONY:
        _check_harmony_effort(body.reasoning_effort)
    elif traits.family == MISTRAL.name or traits.is_mistral_format:
        # Mistral's library refuses template options, and knows one level of effort.
        body.reasoning_effort = "high" if wanted and traits.thinking is Thinking.OPTIONAL else None
    elif traits.thinking is Thinking.ALWAYS:
        # A parser that is told "off" would leave the reasoning in the answer.
        _switch(body, on=True)
    elif traits.thinking is Thinking.OPTIONAL and wanted is not None:
        _switch(body, on=wanted)
    elif requested is not None:  # A worker may have a template of the operator's own.
        _switch(body, on=requested)


def _requested(body: ChatBody) -> bool | None:
    """The request's own choice, if any. As in vLLM, a switch overrides `reasoning_effort`."""
    options, thinking = body.chat_template_kwargs or TemplateOptions(), body.thinking
    if isinstance(thinking, ThinkingSwitch):
        thinking = thinking.type == "enabled"
    switches = {options.enable_thinking, options.thinking, body.enable_thinking, thinking} - {None}
    if len(switches) > 1:
        message = "The request turns thinking both on and off: keep one of those fields."
        raise RequestError(message, param="thinking" if thinking is not None else "enable_thinking")
    if switches:
        return switches.pop()
    return body.reasoning_effort != "none" if body.reasoning_effort else None


def _switch(body: ChatBody, *, on: bool) -> None:
    body.chat_template_kwargs = TemplateOptions(enable_thinking=on, thinking=on)
    if on and body.reasoning_effort == "none":
        body.reasoning_effort = None


def _check_harmony_effort(effort: str | None) -> None:
    if effort and effort not in _HARMONY_EFFORTS:
        message = f"This model always thinks, with an effort of {', '.join(_HARMONY_EFFORTS)}."
        raise RequestError(message, param="reasoning_effort")
