"""Patches vLLM's chat handler where its parsers would give a wrong answer or token count."""

import argparse
from collections.abc import Sequence
from typing import Any

from workers.engines import RejectedError
from workers.messages import ModelSpec

_THINK, _END_THINK = "<think>", "</think>"


def correct_chat_handler(state: Any, options: argparse.Namespace, model: ModelSpec) -> None:
    if not (chat := state.openai_serving_chat):
        return
    if chat.parser_cls:
        parser_class = _corrected(chat.parser_cls, options, has_parser=_has_parser(options, model))
        chat.parser_cls = state.online_renderer.parser = parser_class
    create = chat.create_chat_completion

    async def create_chat_completion(request: Any, *args: Any) -> Any:
        _check_tool_choice(request, options, model)
        if "reasoning_parser" not in options.own_arguments:
            _set_thinking_default(request, options, model)
        return await create(request, *args)

    chat.create_chat_completion = create_chat_completion


def _has_parser(options: argparse.Namespace, model: ModelSpec) -> bool:
    return bool(model.tool_parser) or "tool_call_parser" in options.own_arguments


def _check_tool_choice(request: Any, options: argparse.Namespace, model: ModelSpec) -> None:
    """Rejects automatic tool choice with no parser. Validation allows it if any worker has one."""
    if request.tools and request.tool_choice == "auto" and not _has_parser(options, model):
        message = "This worker has no parser for the model's tool calls: force a call instead."
        raise RejectedError(message, param="tools")


def _set_thinking_default(request: Any, options: argparse.Namespace, model: ModelSpec) -> None:
    """Makes the template's thinking default explicit, since the parser's default can differ.

    This applies only to models registered without a default. A request with constrained output has
    always been answered without thinking, and its output limit leaves no room for any.
    """
    stated = (options.default_chat_template_kwargs or {}) | (request.chat_template_kwargs or {})
    is_stated = request.reasoning_effort or stated.keys() & {"enable_thinking", "thinking"}
    if model.thinks_unasked is None or is_stated:
        return
    is_constrained = _is_forced(request) or request.extract_structured_outputs() is not None
    thinks = model.thinks_unasked and not is_constrained
    request.chat_template_kwargs = {"enable_thinking": thinks, "thinking": thinks}


def _is_forced(request: Any) -> bool:
    return bool(request.tools) and request.tool_choice not in (None, "none", "auto")


def _corrected(parser_class: Any, options: argparse.Namespace, *, has_parser: bool) -> Any:
    from vllm.tool_parsers import ToolParserManager

    # Mistral's parser would put a grammar of its own on every request. That needs another backend,
    # and fails with mistral_common 1.13.
    is_mistral = options.tool_call_parser == "mistral"
    # Without that grammar it does not constrain a forced call. Gemma 4's parser never does.
    forces_calls = has_parser and not is_mistral and options.tool_call_parser != "gemma4"
    hermes = ToolParserManager.get_tool_parser("hermes")

    class CorrectedParser(parser_class):  # type: ignore[misc]
        _prompt: Sequence[int] = ()
        _has_reasoning = False

        def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
            self._prompt = prompt_token_ids
            super().set_prompt_token_ids(prompt_token_ids)

        def adjust_request(self, request: Any) -> Any:
            self._choose_tool_parser(request)
            if is_mistral:
                request.skip_special_tokens = False
                # Also starts a constraint at once, not after reasoning that may never come.
                request._grammar_from_parser = True
            return super().adjust_request(request)

        def parse(self, model_output: str, request: Any, **kwargs: Any) -> Any:
            self._choose_tool_parser(request)
            if request.continue_final_message and self._continues_answer(model_output):
                self._reasoning_parser = None
            reasoning, content, calls = super().parse(model_output, request, **kwargs)
            self._has_reasoning = bool(reasoning)
            return reasoning, content, calls

        def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
            """Also counts after a `<think>` in the prompt, where DeepSeek's parsers give 0."""
            if not self._has_reasoning:
                return 0
            if count := super().count_reasoning_tokens(token_ids):
                return int(count)
            end = self.model_tokenizer.convert_tokens_to_ids([_END_THINK])[0]
            return token_ids.index(end) if end in token_ids else len(token_ids)

        def _choose_tool_parser(self, request: Any) -> None:
            if not forces_calls and _is_forced(request):
                self._tool_parser = hermes(self.model_tokenizer, request.tools)
                if request.tool_choice != "required":
                    # The name is known, so no token is spent on tags that the model never learnt.
                    self._tool_parser.structural_tag_model = None
                    self._tool_parser.supports_required_and_named = True

        def _continues_answer(self, output: str) -> bool:
            """Whether a prefilled message is past its reasoning. vLLM checks only the output."""
            if getattr(self._reasoning_parser, "reasoning_end_str", None) != _END_THINK:
                return False
            prompt = self.model_tokenizer.decode(self._prompt, skip_special_tokens=False)
            is_open = prompt.rfind(_THINK) > prompt.rfind(_END_THINK)
            return not (is_open or _THINK in output or _END_THINK in output)

    return CorrectedParser
