"""Runs one request through vLLM's OpenAI handlers, from its token ids if it has them."""

import asyncio
import hashlib
import json
import uuid
from typing import Any

import msgspec

from workers import images
from workers.engines import CHAT, COMPLETIONS, EMBEDDINGS, RERANK, SCORE, Answer, RejectedError
from workers.engines.vllm.token_ids import Prompts, TokenIdCheck
from workers.engines.vllm.tool_grammar import chat_request_type
from workers.messages import Lease, LeasedRequest, Usage

# vLLM requires a message, though it reads none when it is given token ids.
_NO_MESSAGES = {"messages": [{"role": "user", "content": ""}]}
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


class Handlers:
    def __init__(self, engine: Any, state: Any, model_name: str) -> None:
        """`state` is vLLM's app state, which holds its handlers."""
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest
        from vllm.entrypoints.pooling.embed.protocol import EmbeddingCompletionRequest
        from vllm.entrypoints.pooling.scoring import protocol as scoring

        self.token_id_check = TokenIdCheck(self._render)
        self._engine, self._state, self._model_name = engine, state, model_name
        self._handlers: dict[str, tuple[Any, Any]] = {}
        if chat := state.openai_serving_chat:
            self._handlers[CHAT] = (chat_request_type(), chat.create_chat_completion)
        if completions := state.openai_serving_completion:
            self._handlers[COMPLETIONS] = (CompletionRequest, completions.create_completion)
        if embeddings := state.serving_embedding:
            self._handlers[EMBEDDINGS] = (EmbeddingCompletionRequest, embeddings)
        if scores := state.serving_scores:
            self._handlers[RERANK] = (scoring.RerankRequest, scores)
            self._handlers[SCORE] = (scoring.ScoreQueriesDocumentsRequest, scores)

    async def answer(
        self, lease: Lease, request: LeasedRequest, *, adapter: str | None = None
    ) -> Answer:
        """`adapter` is the engine's own name for the lease's."""
        if lease.endpoint not in self._handlers:
            raise RejectedError(f"This model does not serve {lease.endpoint}.")
        ours = {"request_id": f"{request.id}-{request.epoch}", "cache_salt": lease.cache_salt}
        fields = json.loads(bytes(request.body)) | ours | ({"model": adapter} if adapter else {})
        if lease.images:
            _salt_images(fields, lease.cache_salt)
        try:
            return await self._answer(lease.endpoint, fields, lease.prompts_of(request))
        except RejectedError:
            raise
        except Exception as error:
            raise _as_rejection(error) or error from None

    async def _answer(
        self, endpoint: str, fields: dict[str, Any], prompts: Prompts | None
    ) -> Answer:
        if prompts and await self.token_id_check.allows(endpoint, fields, prompts):
            if endpoint == EMBEDDINGS:
                return await self._embed(fields, prompts)
            if endpoint == CHAT:
                # This is how vLLM accepts a pre-tokenised chat. Its parsers still run.
                ids = {"kv_transfer_params": {"prompt_token_ids": prompts[0]}}
                fields = _NO_MESSAGES | fields | ids
            else:
                fields["prompt"] = prompts
        request_type, handle = self._handlers[endpoint]
        response = _raise_if_error(await handle(request_type(**fields)))
        if endpoint in (RERANK, SCORE):
            return _as_scores(response)
        return _as_embeddings(response) if endpoint == EMBEDDINGS else _as_answer(response)

    async def _embed(self, fields: dict[str, Any], prompts: Prompts) -> Answer:
        """Embeds on the engine directly, since vLLM's handler switches threads twice per input."""
        from vllm.entrypoints.pooling.utils import get_pooling_output_encoder
        from vllm.inputs import tokens_input

        request = self._handlers[EMBEDDINGS][0](**fields | {"input": ""})
        params = request.to_pooling_params()
        as_json = get_pooling_output_encoder(
            request.encoding_format, request.embed_dtype, request.endianness
        )

        async def embed(index: int) -> dict[str, Any]:
            prompt = tokens_input(prompts[index], cache_salt=request.cache_salt)
            key = f"embd-{request.request_id}-{index}"
            *_, output = [each async for each in self._engine.encode(prompt, params, key)]
            if output.error:
                raise RuntimeError(output.error.message)
            return {"index": index, "object": "embedding", "embedding": as_json(output)}

        tasks = [asyncio.ensure_future(embed(index)) for index in range(len(prompts))]
        try:
            data = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return _embeddings(data, self._model_name, sum(map(len, prompts)))

    async def _render(self, endpoint: str, fields: dict[str, Any]) -> Prompts | None:
        request = self._handlers[endpoint][0](**fields)
        if endpoint == CHAT:
            if self._state.openai_serving_chat.chat_template:
                return None  # The operator's template may match for one chat and not the next.
            rendered = await self._state.openai_serving_chat.render_chat_request(request)
            _, inputs = _raise_if_error(rendered)
        else:
            params = request.build_tok_params(self._engine.model_config)
            if params.do_lower_case:  # A match on one lower-case prompt would prove nothing.
                return None
            given = fields["input" if endpoint == EMBEDDINGS else "prompt"]
            texts = [{"prompt": text} for text in ([given] if isinstance(given, str) else given)]
            inputs = await self._engine.renderer.render_cmpl_async(texts, params)
        return [each.get("prompt_token_ids") for each in inputs]


def _salt_images(fields: dict[str, Any], salt: str) -> None:
    """Give each image a key of its tenant's own: vLLM's image caches ignore `cache_salt`."""
    for image in images.parts_of(fields):
        image["uuid"] = hashlib.sha256((salt + image["image_url"]["url"]).encode()).hexdigest()


def _raise_if_error(response: Any) -> Any:
    if failure := getattr(response, "error", None):
        raise RejectedError(failure.message, status_code=failure.code, param=failure.param)
    return response


def _as_rejection(error: Exception) -> RejectedError | None:
    """The error as a RejectedError, or None if the request did not cause it."""
    from pydantic import ValidationError
    from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

    if isinstance(error, ValidationError):
        first = error.errors()[0]
        field = str(first["loc"][0]) if first["loc"] else None
        return RejectedError(f"{field}: {first['msg']}" if field else first["msg"], param=field)
    failure = create_error_response(error).error
    if failure.code >= 500:
        return None
    return RejectedError(failure.message, status_code=failure.code, param=failure.param)


def _as_answer(response: Any) -> Answer:
    body = response.model_dump(mode="json")
    # The engine's id would reveal the request count across all tenants.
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


def _as_scores(response: Any) -> Answer:
    body = json.loads(response.body)
    tokens = body["usage"]["prompt_tokens"]
    body["id"] = f"score-{uuid.uuid4().hex}"
    body["usage"] = {"prompt_tokens": tokens, "total_tokens": tokens}
    return body, Usage(tokens)


def _as_embeddings(response: Any) -> Answer:
    """Converts the embedding handler's HTTP response, without parsing the vectors."""
    parts = msgspec.json.decode(response.body, type=dict[str, msgspec.Raw])
    tokens = json.loads(bytes(parts["usage"]))["prompt_tokens"]
    return _embeddings(parts["data"], parts["model"], tokens)


def _embeddings(data: object, model: object, tokens: int) -> Answer:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": model, "usage": usage}, Usage(tokens)
