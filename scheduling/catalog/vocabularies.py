"""Tokenizers that come as ranked byte strings, Mistral's and Kimi's, as a `tokenizer.json`.

One library then counts the tokens of every model.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# Where Kimi cuts a text before it merges bytes. Its repository states this only in code.
_KIMI_PATTERN = "|".join(
    [
        r"\p{Han}+",
        _WORD % f"{_CAPITAL}*{_SMALL}+",
        _WORD % f"{_CAPITAL}+{_SMALL}*",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
# The start of the list that older tekken files leave to Mistral's library.
_OLD_TEKKEN_SPECIALS = {1: "<s>", 2: "</s>", 9: "[TOOL_CALLS]"}

# A byte-level tokenizer spells the bytes that are not printable from U+0100 up.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_SPELLING = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}


def from_tekken(text: str) -> str:
    """Control tokens come first. They are never read from a text, so they are not added tokens."""
    tekken = json.loads(text)
    config = tekken["config"]
    reserved = config["default_num_special_tokens"]
    named = {each["rank"]: each["token_str"] for each in tekken.get("special_tokens") or ()}
    controls = [(named or _OLD_TEKKEN_SPECIALS).get(n, f"<SPECIAL_{n}>") for n in range(reserved)]
    entries = tekken["vocab"][: config["default_vocab_size"] - reserved]
    tokens = [_spell(entry["token_bytes"]) for entry in entries]
    return _definition(controls, tokens, config["pattern"], added={})


def from_tiktoken(text: str, added: Mapping[int, str]) -> str:
    tokens = [_spell(line.split()[0]) for line in text.splitlines() if line]
    return _definition([], tokens, _KIMI_PATTERN, added=added)


def _spell(encoded: str) -> str:
    return base64.b64decode(encoded).decode("latin-1").translate(_SPELLING)


def _definition(
    controls: Sequence[str], tokens: Sequence[str], pattern: str, *, added: Mapping[int, str]
) -> str:
    # Any two neighbours that make a token may merge, and the token of the lowest rank goes first.
    known = set(tokens)
    merges = [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    vocabulary = {token: number for number, token in enumerate([*controls, *tokens])}
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **plain}
            for number, token in sorted(added.items())
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split, by_bytes | {"use_regex": False}],
        },
        "decoder": by_bytes,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": vocabulary | {token: number for number, token in added.items()},
            "merges": merges,
        },
    }
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":"))
