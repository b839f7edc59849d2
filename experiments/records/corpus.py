"""The synthetic batch of an experiment: the same lines on every machine and Python version."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

ENDPOINT = "/v1/chat/completions"

# One token each in the usual tokenizers, so a prompt's words are about its tokens.
_VOCABULARY = (
    "order parcel price customer invoice late early broken refund account report river market "
    "winter garden engine letter window station doctor teacher music paper water city road bridge "
    "morning evening number question answer small large quiet bright heavy simple open closed "
    "found lost sent paid asked moved built changed checked kept before after under between with "
    "without because although the a every some this that"
)
_WORDS = _VOCABULARY.split()


@dataclass(frozen=True, slots=True, kw_only=True)
class Corpus:
    """A corpus's parameters. Lengths are means: a line has 0.5 to 1.5 times as much."""

    requests: int
    input_words: int = 32
    output_tokens: int = 16
    seed: int = 0

    def __str__(self) -> str:
        return (
            f"{self.requests:,} requests of about {self.input_words:,} words in and "
            f"{self.output_tokens:,} tokens out, seed {self.seed}"
        )

    def digest(self) -> str:
        """The SHA-256 of the generated lines, so that a change to this module changes it too."""
        digest = hashlib.sha256()
        for line in self.lines(model=""):
            digest.update(line)
        return digest.hexdigest()

    def lines(self, model: str) -> Iterator[bytes]:
        for number, body in enumerate(self.bodies(), 1):
            envelope = {"custom_id": f"r{number}", "method": "POST", "url": ENDPOINT}
            yield json.dumps({**envelope, "body": {"model": model, **body}}).encode() + b"\n"

    def bodies(self) -> Iterator[dict[str, Any]]:
        return map(self._body, range(1, self.requests + 1))

    def _body(self, number: int) -> dict[str, Any]:
        source = hashlib.shake_128(f"{self.seed}:{number}".encode())
        drawn = source.digest(8 + 2 * self.input_words)
        length = _around(self.input_words, drawn[:4])
        text = " ".join(_WORDS[byte % len(_WORDS)] for byte in drawn[8 : 8 + length])
        return {
            "messages": [
                # Without one, some chat templates add a long system message of their own.
                {"role": "system", "content": "Summarise."},
                {"role": "user", "content": f"{number}: {text}"},
            ],
            "temperature": 0,
            # Batching changes a model's arithmetic, and so where it would stop. With a set
            # length, every policy does the same work.
            "max_tokens": _around(self.output_tokens, drawn[4:8]),
            "ignore_eos": True,
        }


def _around(mean: int, drawn: bytes) -> int:
    spread = mean // 2
    return mean - spread + int.from_bytes(drawn) % (2 * spread + 1)
