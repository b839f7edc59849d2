"""Convert Mistral's tekken and Kimi's tiktoken vocabularies to a `tokenizer.json`.

The `tokenizers` library then counts the tokens of every model.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# Kimi's pre-tokenizer pattern. Its repository states this only in code.
_KIMI_PATTERN = "|".join(
    [
        r"\p{Han}+",
        _WORD % f"{_UPPER}*{_LOWER}+",
        _WORD % f"{_UPPER}+{_LOWER}*",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
# Older tekken files list no special tokens. These are among the defaults of Mistral's library.
_OLD_TEKKEN_SPECIALS = {1: "<s>", 2: "</s>", 9: "[TOOL_CALLS]"}

# Byte-level BPE maps the bytes that are not printable to characters from U+0100 up.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_TO_UNICODE = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}


def from_tekken(text: str) -> str:
    """Convert a tekken.json. Its control tokens are never matched in text, so are not "added"."""
    tekken = json.loads(text)
    config = tekken["config"]
    reserved = config["default_num_special_tokens"]
    named = {each["rank"]: each["token_str"] for each in tekken.get("special_tokens") or ()}
    controls = [(named or _OLD_TEKKEN_SPECIALS).get(n, f"<SPECIAL_{n}>") for n in range(reserved)]
    entries = tekken["vocab"][: config["default_vocab_size"] - reserved]
    tokens = [_to_byte_level(entry["token_bytes"]) for entry in entries]
    return _definition(controls, tokens, config["pattern"], added={})


def from_tiktoken(text: str, added: Mapping[int, str]) -> str:
    tokens = [_to_byte_level(line.split()[0]) for line in text.splitlines() if line]
    return _definition([], tokens, _KIMI_PATTERN, added=added)


def _to_byte_level(encoded: str) -> str:
    return base64.b64decode(encoded).decode("latin-1").translate(_BYTE_TO_UNICODE)


def _definition(
    controls: Sequence[str], tokens: Sequence[str], pattern: str, *, added: Mapping[int, str]
) -> str:
    # BPE merges: every pair of tokens that joins into a token, in the order of that token's rank.
    known = set(tokens)
    merges = [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    vocabulary = {token: number for number, token in enumerate([*controls, *tokens])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **plain}
            for number, token in sorted(added.items())
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split | {"invert": False}, byte_level | {"use_regex": False}],
        },
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": vocabulary | {token: number for number, token in added.items()},
            "merges": merges,
        },
    }
    return json.dumps(definition, ensure_ascii=False, separators=(",", ":"))
