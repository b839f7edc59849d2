"""An engine with no model, for tests and benchmarks of the control plane."""

import asyncio
import base64
import hashlib
import heapq
import itertools
import math
import struct
import time
import uuid
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from workers.engines import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    RERANK,
    RESPONSES,
    SCORE,
    Answer,
    RejectedError,
    SetupError,
)
from workers.engines.responses import answer_by_chat
from workers.engines.simulated_constraints import OutputConstraints
from workers.engines.simulated_scores import PairsBody
from workers.messages import (
    MAX_ADAPTER_RANK,
    MAX_SLOTS,
    Feature,
    Lease,
    LeasedRequest,
    ModelSpec,
    Telemetry,
    Usage,
)
from workers.meter import Meter

MAX_RANDOM_TOKENS = 256
FULL_SPEED_REQUESTS = 32
# The fixed cost of a step, counted in requests. It makes a lone request reach a seventh of the
# full speed, which is about what vLLM does on a CPU.
STEP_OVERHEAD = 8

# One token each in the usual tokenizers, so an answer's length in words is its length in tokens.
_VOCABULARY = (
    "the of and to in is that it for on with as was at by this from or have an they which one "
    "you all we can more if will up out about who so what time there when make like just know "
    "take people into year good some them see other than then now look only come over think "
    "also back after use"
)
_WORDS = _VOCABULARY.split()
_CHARACTERS_PER_TOKEN = 4


class _Output(NamedTuple):
    text: str
    tokens: int
    called: str | None = None  # For a tool call, the function's name. `text` is its arguments.


class _Body(OutputConstraints, kw_only=True):
    max_tokens: Annotated[int, msgspec.Meta(ge=0)]
    messages: list[Any] | None = None
    prompt: str | list[Any] | None = None
    n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    min_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    ignore_eos: bool | None = None
    adapter: str | None = None  # The revision of the lease's, which changes the answer.

    def prompts(self) -> list[Any]:
        if self.messages:
            return [self.messages]
        if not self.prompt:
            raise RejectedError("The request has no prompt.")
        return _as_prompts(self.prompt)

    def draw(self, prompt: Any, choice: int) -> _Output:
        seed = [prompt, choice, self.adapter] if self.adapter else [prompt, choice]
        source = hashlib.shake_128(msgspec.json.encode(seed, order="sorted"))
        shortest = self.max_tokens if self.ignore_eos else self.min_tokens or 0
        if self.is_constrained:  # The text is never truncated, and its tokens are estimated.
            text, called = self.fill(source.digest(16), _WORDS)
            tokens = max(1 + len(text) // _CHARACTERS_PER_TOKEN, shortest)
            return _Output(text, min(tokens, self.max_tokens), called)
        drawn = 1 + int.from_bytes(source.digest(4)) % min(self.max_tokens or 1, MAX_RANDOM_TOKENS)
        length = min(max(drawn, shortest), self.max_tokens)
        words = [_WORDS[byte % len(_WORDS)] for byte in source.digest(4 + length)[4:]]
        return _Output(" ".join(words), length)


class _EmbeddingBody(msgspec.Struct):
    input: str | Annotated[list[Any], msgspec.Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None

    def draw(self, prompt: Any, size: int) -> list[float] | str:
        """A unit vector derived from a hash of the prompt, so unrelated to its meaning."""
        source = hashlib.shake_128(msgspec.json.encode(prompt))
        drawn = [byte - 127.5 for byte in source.digest(self.dimensions or size)]
        length = math.hypot(*drawn)
        packing = struct.Struct(f"<{len(drawn)}f")
        packed = packing.pack(*(value / length for value in drawn))
        if self.encoding_format == "base64":
            return base64.b64encode(packed).decode()
        return list(packing.unpack(packed))


_BodyT = TypeVar("_BodyT", _Body, _EmbeddingBody, PairsBody)


def _decode(request: LeasedRequest, body_type: type[_BodyT]) -> _BodyT:
    try:
        return msgspec.json.decode(request.body, type=body_type)
    except msgspec.DecodeError as error:
        raise RejectedError(str(error)) from error


def _as_prompts(prompt: str | list[Any]) -> list[Any]:
    """The prompts as a list. A list of integers is a single prompt of token ids."""
    return prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]


def throughput(speed: float, requests: int) -> float:
    """Total output tokens a second with this many requests in flight."""
    share = requests / (STEP_OVERHEAD + requests)
    full_share = FULL_SPEED_REQUESTS / (STEP_OVERHEAD + FULL_SPEED_REQUESTS)
    return speed * min(1.0, share / full_share)


class _Decoder:
    """Simulates decoding as processor sharing: requests split the speed evenly, on one timer."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._spans: dict[asyncio.Future[None], tuple[float, int]] = {}  # Start and length.
        self._ended_tokens = 0.0
        self._requests = 0
        self._position = 0.0  # Virtual time: the tokens of a request in flight since the start.
        self._updated_at = 0.0
        self._ends: list[tuple[float, int, asyncio.Future[None]]] = []
        self._order = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    async def generate(self, tokens: int, parts: int = 1) -> None:
        await asyncio.gather(*(self._generate((tokens + n) // parts) for n in range(parts)))

    async def _generate(self, tokens: int) -> None:
        end = asyncio.get_running_loop().create_future()
        start = self.position()
        self._spans[end] = (start, tokens)
        heapq.heappush(self._ends, (start + tokens, next(self._order), end))
        self._step(joined=1)
        try:
            await end
        finally:
            self._step(joined=-1)
            del self._spans[end]
            self._ended_tokens += min(self._position - start, tokens)

    def generated(self) -> int:
        """Output tokens so far, including those of unfinished requests."""
        position = self.position()
        unfinished = sum(min(position - start, tokens) for start, tokens in self._spans.values())
        return round(self._ended_tokens + unfinished)

    def position(self) -> float:
        now = asyncio.get_running_loop().time()
        self._position += (now - self._updated_at) * self._rate()
        self._updated_at = now
        return self._position

    def _rate(self) -> float:
        return throughput(self._speed, self._requests) / max(self._requests, 1)

    def _step(self, joined: int = 0) -> None:
        position = self.position()
        self._requests += joined
        while self._ends and (self._ends[0][0] <= position or self._ends[0][2].done()):
            end = heapq.heappop(self._ends)[2]
            if not end.done():
                end.set_result(None)
        if self._timer:
            self._timer.cancel()
        if self._ends:
            delay = (self._ends[0][0] - position) / self._rate()
            self._timer = asyncio.get_running_loop().call_later(delay, self._step)


class SimulatedEngine:
    def __init__(
        self,
        *,
        speed: float | None = None,
        load_seconds: float = 0,
        fails_to_load: str | None = None,
        die_on: str | None = None,
        hang_on: str | None = None,
    ) -> None:
        self._load_seconds = load_seconds
        self._fails_to_load = fails_to_load
        self._decoder = _Decoder(speed) if speed else None
        self._die_on = die_on
        self._hang_on = hang_on
        self._dead = False
        self._hung = False
        self._answered = 0
        self._meter: Meter | None = None
        self._metered_position, self._metered_tokens = 0.0, 0

    async def prepare(self) -> None:
        pass

    async def load(self, model: ModelSpec) -> None:
        await asyncio.sleep(self._load_seconds)
        if model.name == self._fails_to_load:
            raise SetupError(f"{model.name} cannot be loaded, by --simulated-fail-to-load.")
        self._model, self._meter = model, Meter()

    async def answer(self, lease: Lease, request: LeasedRequest) -> Answer:
        if lease.endpoint == RESPONSES:
            return await answer_by_chat(self, lease, request)
        if lease.endpoint == EMBEDDINGS and self._model.embedding_size:
            return await self._embed(request, self._model.embedding_size)
        if lease.endpoint in (RERANK, SCORE) and self._model.scores_pairs:
            return await self._score(request, reranks=lease.endpoint == RERANK)
        body = self._parse(lease.endpoint, request)
        body.adapter = lease.adapter.revision if lease.adapter else None
        prompts = body.prompts()
        self._inject_faults(prompts)
        texts = [body.draw(prompt, choice) for prompt in prompts for choice in range(body.n or 1)]
        usage = Usage(request.input_tokens, sum(text.tokens for text in texts))
        await self._work(usage.output_tokens, prompt_tokens=usage.input_tokens)
        response = self._response(lease.endpoint == CHAT, texts, body.max_tokens, usage)
        return response | ({"model": lease.adapter.name} if lease.adapter else {}), usage

    def room(self) -> int:
        return MAX_SLOTS

    def features(self) -> list[Feature]:
        # No token ids: its answers are drawn from the prompts' text.
        return [Feature.SCORES, Feature.ADAPTERS]

    def is_dead(self) -> bool:
        return self._dead

    def progress(self) -> float:
        if self._decoder and not self._hung:
            return self._decoder.position()
        return self._answered

    def telemetry(self) -> Telemetry:
        if self._meter is None:
            return Telemetry()
        if self._decoder:
            # A simulated step is the time in which each request gains one token.
            position, tokens = self._decoder.position(), self._decoder.generated()
            gained = max(0, tokens - self._metered_tokens)
            self._record(self._meter, steps=position - self._metered_position, tokens=gained)
            self._metered_position = position
            self._metered_tokens += gained
        requests = self._meter.in_flight
        return Telemetry(
            in_flight=requests,
            running=requests,
            waiting=0,
            counters=self._meter.read(),
            adapter_rank=MAX_ADAPTER_RANK,
        )

    def close(self) -> None:
        pass

    def _parse(self, endpoint: str, request: LeasedRequest) -> _Body:
        if endpoint not in (CHAT, COMPLETIONS):
            raise RejectedError(f"This model does not serve {endpoint}.")
        body = _decode(request, _Body)
        context_length = self._model.context_length
        room = context_length - request.input_tokens // len(body.prompts())
        if room <= 0:
            raise RejectedError(f"The prompt fills the context of {context_length} tokens.")
        body.max_tokens = min(body.max_tokens, room)
        return body

    def _inject_faults(self, prompts: list[Any]) -> None:
        if self._die_on and self._die_on in str(prompts):
            self._dead = True
        if self._hang_on and self._hang_on in str(prompts):
            self._hung = True

    async def _embed(self, request: LeasedRequest, size: int) -> Answer:
        body, tokens = _decode(request, _EmbeddingBody), request.input_tokens
        prompts = _as_prompts(body.input)
        self._inject_faults(prompts)
        await self._work(tokens, parts=len(prompts))
        data = [
            {"object": "embedding", "index": index, "embedding": body.draw(prompt, size)}
            for index, prompt in enumerate(prompts)
        ]
        return self._without_output({"object": "list", "data": data}, tokens)

    async def _score(self, request: LeasedRequest, *, reranks: bool) -> Answer:
        body = _decode(request, PairsBody)
        self._inject_faults(pairs := body.pairs())
        await self._work(request.input_tokens, parts=len(pairs))
        return self._without_output(body.answer(reranks=reranks), request.input_tokens)

    def _without_output(self, fields: dict[str, Any], tokens: int) -> Answer:
        return fields | {
            "model": self._model.name,
            "system_fingerprint": "simulated",
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }, Usage(tokens)

    def _record(self, meter: Meter, *, steps: float, tokens: int, prompt_tokens: int = 0) -> None:
        if self._model.embedding_size or self._model.scores_pairs:  # Their input takes the time.
            meter.record(steps=steps, input_tokens=tokens)
        else:
            meter.record(steps=steps, input_tokens=prompt_tokens, output_tokens=tokens)

    async def _work(self, tokens: int, *, prompt_tokens: int = 0, parts: int = 1) -> None:
        """Waits out the tokens' time. `parts` run concurrently, like embedding inputs in vLLM."""
        meter = self._meter or Meter()
        with meter.request():
            instant = 0 if self._decoder else tokens
            self._record(meter, steps=instant, tokens=instant, prompt_tokens=prompt_tokens)
            if self._decoder and not self._dead:
                await self._decoder.generate(tokens, parts)
            if self._hung:
                await asyncio.Event().wait()
            if self._dead:
                raise RuntimeError("The simulated engine was told to die.")
        self._answered += 1

    def _response(
        self, is_chat: bool, texts: list[_Output], limit: int, usage: Usage
    ) -> dict[str, Any]:
        return {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self._model.name,
            "system_fingerprint": "simulated",
            "choices": [_choice(is_chat, index, text, limit) for index, text in enumerate(texts)],
            "usage": {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
        }


def _choice(is_chat: bool, index: int, output: _Output, limit: int) -> dict[str, Any]:
    key, content = ("message", _message(output)) if is_chat else ("text", output.text)
    reason = "length" if output.tokens == limit else "tool_calls" if output.called else "stop"
    return {"index": index, key: content, "logprobs": None, "finish_reason": reason}


def _message(output: _Output) -> dict[str, Any]:
    if output.called is None:
        return {"role": "assistant", "content": output.text}
    function = {"name": output.called, "arguments": output.text}
    call = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}
