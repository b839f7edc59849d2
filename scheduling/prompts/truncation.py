"""`truncate_prompt_tokens`: the token ids of a prompt that vLLM would keep."""

from dataclasses import dataclass
from typing import Self

from scheduling.prompts.errors import RequestError
from scheduling.prompts.tokenizer import Tokenizer

PARAM = "truncate_prompt_tokens"


@dataclass(frozen=True, slots=True)
class SpecialTokens:
    """How many tokens a tokenizer adds before and after a text. Truncation keeps them."""

    before: int = 0
    after: int = 0

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        (bare,), (whole,) = (tokenizer.encode(["a"], add_special_tokens=s) for s in (False, True))
        before = next(n for n in range(len(whole) + 1) if whole[n : n + len(bare)] == bare)
        return cls(before, len(whole) - len(bare) - before)


def tokens_to_keep(asked: int, *, context: int, output_limit: int) -> int:
    """How many prompt tokens to keep. -1 asks for as many as fit beside the output."""
    if asked == -1:
        return max(1, context - output_limit)
    if not 0 < asked <= context:
        message = f"`{PARAM}` is from 1 to the context length of {context:,}, or -1 for what fits."
        raise RequestError(message, param=PARAM)
    return asked


def truncate(ids: list[int], count: int, special: SpecialTokens, *, keep_end: bool) -> list[int]:
    if len(ids) <= count:
        return ids
    if count <= special.before + special.after:
        message = f"`{PARAM}` leaves no room beside the model's special tokens."
        raise RequestError(message, param=PARAM)
    if keep_end:
        return ids[: special.before] + ids[special.before - count :]
    return ids[: count - special.after] + ids[len(ids) - special.after :]
