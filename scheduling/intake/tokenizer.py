"""Token ids from either API of the `tokenizers` library.

A control plane installed alone gets version 1, which is some thirty times faster. One that shares
an environment with vLLM is held to 0.23.
"""

from collections.abc import Sequence
from typing import Any

import tokenizers


class Tokenizer:
    def __init__(self, definition: str) -> None:
        tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            self._encode_batch = tokenizer.compile().encode_batch
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
            self._encode_batch = tokenizer.encode_batch_fast

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        encodings = self._encode_batch(list(texts), add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]
