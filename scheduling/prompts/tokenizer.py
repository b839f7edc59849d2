"""Tokenize with either API of the `tokenizers` library.

A control plane installed alone gets version 1, which is some thirty times faster. One that shares
an environment with vLLM is pinned to 0.23, where a prefix that texts share is tokenized once.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import tokenizers

from scheduling.prompts.splitting import Splitter


class Tokenizer:
    def __init__(self, definition: str) -> None:
        tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
        self._splitter: Splitter | None = None
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            self._encode_batch = tokenizer.compile().encode_batch
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
            self._encode_batch = tokenizer.encode_batch_fast
            self._splitter = Splitter(tokenizer)
            self._special_ids = _special_ids(tokenizer)

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        if self._splitter and (around := self._special_ids if add_special_tokens else ([], [])):
            parts = self._splitter.split(texts)
            distinct = list(dict.fromkeys(chain.from_iterable(parts)))
            if len(distinct) < sum(map(len, parts)):
                ids = dict(zip(distinct, self._encode(distinct, False), strict=True))
                return [_joined(around[0], *(ids[p] for p in each), around[1]) for each in parts]
        return self._encode(list(texts), add_special_tokens)

    def special_tokens_in_a_pair(self) -> int:
        """How many tokens it adds around and between the two texts of a cross-encoder's input."""
        (empty,) = self._encode_batch([("", "")], add_special_tokens=True)
        return len(empty.ids)

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        encodings = self._encode_batch(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]


def _special_ids(tokenizer: Any) -> tuple[list[int], list[int]] | None:
    """The ids that the tokenizer adds before and after any text, if that is all that it does."""
    try:
        plain, marked = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    except Exception:  # `tokenizers` raises a bare one if the vocabulary lacks the letter.
        return None
    own = [index for index, is_added in enumerate(marked.special_tokens_mask) if not is_added]
    if not own or marked.ids[own[0] : own[-1] + 1] != plain.ids:
        return None
    return marked.ids[: own[0]], marked.ids[own[-1] + 1 :]


def _joined(*lists: list[int]) -> list[int]:
    joined: list[int] = []
    for each in lists:
        joined += each
    return joined
