"""Reject requests that the engine would refuse or could not deliver, before any credit is held."""

from collections.abc import Iterable

import msgspec

from scheduling.prompts.bodies import Body, ChatBody, CompletionBody, EmbeddingBody
from scheduling.prompts.errors import RequestError
from scheduling.prompts.families import Renderer
from scheduling.prompts.parsing import ParsedRequest
from workers.messages import MAX_REPORT_BYTES

# The bytes of an answer's JSON for one token's text, and for one log probability in its long form
# (with its bytes or its rank) and in the short form of /v1/completions.
_TOKEN_BYTES = 6
_LONG_LOGPROB_BYTES = 100
_SHORT_LOGPROB_BYTES = 40


def check_renderer(body: ChatBody, renderer: Renderer) -> None:
    """Reject parameters that vLLM silently ignores for models that it renders without Jinja."""
    if renderer in (Renderer.HARMONY, Renderer.DEEPSEEK) and not body.add_generation_prompt:
        param = "continue_final_message" if body.continue_final_message else "add_generation_prompt"
    elif renderer is Renderer.HARMONY and body.truncate_prompt_tokens is not None:
        param = "truncate_prompt_tokens"
    else:
        return
    message = f"This model's chats cannot take `{param}`: remove it."
    raise RequestError(message, param=param, code="unsupported_parameter")


def check_token_ids(parsed: ParsedRequest, vocabulary: int, prompt_param: str) -> None:
    for prompt in parsed.prompts:
        if not isinstance(prompt, str):
            _check_ids(prompt, vocabulary, prompt_param)
    if isinstance(body := parsed.body, EmbeddingBody):
        return
    for param in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        if token_ids := getattr(body, param):
            _check_ids(token_ids, vocabulary, param)


def _check_ids(token_ids: Iterable[int], size: int, param: str) -> None:
    if (highest := max(token_ids, default=0)) >= size:
        message = f"`{param}` has the token id {highest}, but this model's ids end at {size - 1}."
        raise RequestError(message, param=param)


class _AddedToken(msgspec.Struct):
    id: int


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]


class _Definition(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def vocabulary_size(tokenizer_json: str) -> int:
    definition = msgspec.json.decode(tokenizer_json, type=_Definition)
    vocabulary = definition.model.vocab
    last = max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1
    return 1 + max([last, *(token.id for token in definition.added_tokens)])


def fitting_output_limit(body: Body, limit: int, input_tokens: int, prompts: int) -> int:
    """An output limit whose answer fits in a worker's report. Only a default limit is lowered."""
    per_input, per_output, param = bytes_per_token(body)
    room = MAX_REPORT_BYTES - per_input * input_tokens
    if (fitting := room // (per_output * body.n * prompts)) < limit:
        if body.max_tokens or fitting < 1:
            message = (
                f"The answer could pass {MAX_REPORT_BYTES // 2**20} MiB, the most for one line: "
                f"lower `{param}`, or shorten the {'output limit' if fitting > 0 else 'prompt'}."
            )
            raise RequestError(message, param=param, code="result_too_large")
        limit = fitting
    if body.min_tokens and body.min_tokens > limit:
        message = f"`min_tokens` is above the output limit, which is {limit:,}."
        raise RequestError(message, param="min_tokens")
    return limit


def bytes_per_token(body: Body) -> tuple[int, int, str]:
    """The answer's bytes per input token and per output token, and the parameter to blame."""
    per_input, per_output, param = 0, _TOKEN_BYTES, "n"
    listed = body.prompt_logprobs
    if isinstance(body, ChatBody) and body.logprobs:
        per_output += _LONG_LOGPROB_BYTES * (1 + (body.top_logprobs or 0))
        param = "top_logprobs" if body.top_logprobs else "n"
    elif isinstance(body, CompletionBody):
        if body.logprobs is not None:
            per_output += _SHORT_LOGPROB_BYTES * (2 + body.logprobs)
            param = "logprobs"
        if body.echo:
            per_input, listed = per_output * body.n, body.logprobs if listed is None else listed
    if listed is not None:
        copies = body.n if isinstance(body, CompletionBody) else 1  # There, each choice has them.
        per_input += _LONG_LOGPROB_BYTES * (1 + listed) * copies
    return per_input, per_output, param if body.prompt_logprobs is None else "prompt_logprobs"
