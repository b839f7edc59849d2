"""vLLM's `AsyncLLMEngine`, behind vLLM's own OpenAI handlers."""

import contextlib
import json
import logging
import multiprocessing
import os
import signal
import uuid
from collections.abc import Awaitable, Callable
from multiprocessing.process import BaseProcess
from typing import Any

import msgspec

from workers.engines import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    RESPONSES,
    Answer,
    RejectedError,
    responses,
)
from workers.engines.vllm import start
from workers.engines.vllm.arguments import default_arguments, own_arguments
from workers.messages import Lease, LeasedRequest, ModelSpec, OwnArguments, Telemetry, Usage
from workers.meter import Meter

log = logging.getLogger(__name__)

# These log a request's errors with the text that caused them.
_QUOTING_LOGGERS = ("entrypoints", "parser", "reasoning", "renderers", "tool_parsers")

# vLLM's own fields. Left in as nulls, they are a quarter of a short response.
_EXTRA_FIELDS = (
    "ec_transfer_params",
    "kv_transfer_params",
    "metrics",
    "prompt_logprobs",
    "prompt_text",
    "prompt_token_ids",
    "routed_experts",
    "stop_reason",
    "token_ids",
)


class VllmEngine:
    def __init__(self, arguments: list[str], *, has_gpu: bool) -> None:
        self._arguments = default_arguments(has_gpu=has_gpu) + arguments
        self._has_gpu = has_gpu
        self._engine: Any = None
        self._handlers: dict[str, tuple[Any, Callable[[Any], Awaitable[Any]]]] = {}
        self._cores: list[BaseProcess] = []
        self._meter = Meter()
        self._steps = 0
        self._own_arguments: OwnArguments | None = None
        self._last_step = Telemetry()

    async def prepare(self) -> None:
        self._options = await start.prepare(self._arguments, has_gpu=self._has_gpu)
        self._own_arguments = own_arguments(self._options)

    async def load(self, model: ModelSpec) -> None:
        engine, state = await start.load(self._options, model, self._record_step)
        self._handlers = _handlers_of(state)
        self._engine, self._meter = engine, Meter()
        self._cores = multiprocessing.active_children()
        for name in _QUOTING_LOGGERS:
            logging.getLogger(f"vllm.{name}").setLevel(logging.CRITICAL)

    async def answer(self, lease: Lease, request: LeasedRequest) -> Answer:
        if lease.endpoint == RESPONSES:
            return await responses.answer_by_chat(self, lease, request)
        if lease.endpoint not in self._handlers:
            raise RejectedError(f"This model does not serve {lease.endpoint}.")
        request_type, handle = self._handlers[lease.endpoint]
        ours = {"request_id": f"{request.id}-{request.epoch}", "cache_salt": lease.cache_salt}
        try:
            with self._meter.request():
                response = await handle(request_type(**json.loads(bytes(request.body)) | ours))
        except Exception as error:
            raise _as_rejection(error) or error from None
        if refusal := getattr(response, "error", None):
            raise RejectedError(refusal.message, status_code=refusal.code, param=refusal.param)
        return _as_embeddings(response) if lease.endpoint == EMBEDDINGS else _as_answer(response)

    def is_dead(self) -> bool:
        return self._engine is not None and bool(self._engine.errored)

    def progress(self) -> float:
        return self._steps

    def telemetry(self) -> Telemetry:
        if self._engine is None:
            return Telemetry(own_arguments=self._own_arguments)
        if not self._meter.in_flight:
            # vLLM takes no step while idle, so its last word may be from before an abort.
            self._last_step = Telemetry(running=0, waiting=0, kv_usage=0.0)
        return msgspec.structs.replace(
            self._last_step,
            in_flight=self._meter.in_flight,
            counters=self._meter.read(),
            own_arguments=self._own_arguments,
        )

    def close(self) -> None:
        # The engine keeps nothing worth an orderly stop, and a hung one would not make it.
        for core in {*self._cores, *multiprocessing.active_children()}:
            if core.pid:
                # The group has the core's own children, also when the core itself is dead.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(core.pid, signal.SIGKILL)
            core.kill()
            core.join(5)

    def _record_step(self, stats: Any, iteration: Any) -> None:
        self._steps += 1
        # A step with no output is part of a long prompt, whose tokens are counted at its end.
        if iteration is not None:
            self._meter.record(
                input_tokens=iteration.prompt_token_stats.computed,
                cached_tokens=iteration.prompt_token_stats.cached_tokens,
                output_tokens=iteration.num_generation_tokens,
                preemptions=iteration.num_preempted_reqs,
            )
        if stats is not None:
            self._last_step = Telemetry(
                running=stats.num_running_reqs,
                waiting=stats.num_waiting_reqs,
                kv_usage=min(max(stats.kv_cache_usage, 0.0), 1.0),
            )


def _handlers_of(state: Any) -> dict[str, tuple[Any, Any]]:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.pooling.embed.protocol import EmbeddingCompletionRequest

    handlers = {}
    if chat := state.openai_serving_chat:
        handlers[CHAT] = (ChatCompletionRequest, chat.create_chat_completion)
    if completions := state.openai_serving_completion:
        handlers[COMPLETIONS] = (CompletionRequest, completions.create_completion)
    if embeddings := state.serving_embedding:
        handlers[EMBEDDINGS] = (EmbeddingCompletionRequest, embeddings)
    return handlers


def _as_rejection(error: Exception) -> RejectedError | None:
    """None if the fault is not the request's."""
    from pydantic import ValidationError
    from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

    if isinstance(error, ValidationError):
        first = error.errors()[0]
        field = str(first["loc"][0]) if first["loc"] else None
        return RejectedError(f"{field}: {first['msg']}" if field else first["msg"], param=field)
    refusal = create_error_response(error).error
    if refusal.code >= 500:
        return None
    return RejectedError(refusal.message, status_code=refusal.code, param=refusal.param)


def _as_answer(response: Any) -> Answer:
    body = response.model_dump(mode="json")
    # The engine's id counts the requests of all tenants.
    body["id"] = f"{body['id'].partition('-')[0]}-{uuid.uuid4().hex}"
    for part in (body, *body["choices"]):
        for field in _EXTRA_FIELDS:
            if part.get(field) is None:
                part.pop(field, None)
    usage = body["usage"]
    return body, Usage(
        usage["prompt_tokens"],
        usage["completion_tokens"] or 0,
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
    )


def _as_embeddings(response: Any) -> Answer:
    """This handler gives an HTTP response. Its vectors are passed on without being parsed."""
    parts = msgspec.json.decode(response.body, type=dict[str, msgspec.Raw])
    tokens = json.loads(bytes(parts["usage"]))["prompt_tokens"]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    body = {"object": "list", "data": parts["data"], "model": parts["model"], "usage": usage}
    return body, Usage(tokens)
