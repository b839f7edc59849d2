"""Split shared prefixes off texts, only where that leaves their token ids unchanged.

A prefix that many prompts share then has to be tokenized only once. A tokenizer first cuts out
its added tokens, normalizes what is between them, splits that into words, and encodes each word
alone. So a text may be split before a special token, or before a space between two words, if the
tokenizer is known to split it there as well. Where that cannot be shown, nothing is split.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

_SHORTEST_SHARED = 200  # Characters. Fewer would save less than finding them costs.
_MAX_LEVELS = 3  # Such as an instruction, a document within it, and a question about that.

# Two letters must follow: a lone one could carry a combining accent, which changes its tokens.
_BETWEEN_WORDS = r"(?<=[A-Za-z])(?= [A-Za-z]{2})"
# These leave a space and the ASCII letters around it as a space and letters, whatever else is near.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}
# The alternatives in the patterns of GPT, Llama 3, Qwen and Mistral. None matches a letter and then
# a space, or looks behind, or looks ahead from a letter.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_ALTERNATIVES = (
    _CONTRACTION,
    *(_LEAD + letters for letters in (r"\p{L}+", r"[\p{L}\p{M}]+")),
    *(
        _LEAD + word + ending
        for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        for ending in ("", f"{_CONTRACTION}?")
    ),
    *(r"\p{N}", r"\p{N}{1,3}"),
    *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"),
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    *(r"\s*[\r\n]+", r"\s+(?!\S)"),
)
# Ending in `\s+`, such a pattern always starts a match at the space.
_WORD_PATTERN = re.compile(rf"(?:(?:{'|'.join(map(re.escape, _ALTERNATIVES))})\|)+\\s\+")


class Splitter:
    def __init__(self, tokenizer: Any) -> None:
        """Find the safe split points of a tokenizer from `tokenizers` 0.23."""
        added = list(tokenizer.get_added_tokens_decoder().values())
        split_points = [_before_special_tokens(added, bracket) for bracket in "<["]
        if _splits_words(tokenizer) and not any(_may_consume_space(t, tokenizer) for t in added):
            split_points.append(_BETWEEN_WORDS)
        self._up_to_last_split = re.compile(f".*(?:{'|'.join(split_points)})", re.DOTALL)

    def split(self, texts: Sequence[str], levels: int = _MAX_LEVELS) -> list[list[str]]:
        """Each text's parts: the prefixes that it shares with other texts, then the rest."""
        parts = [[text] for text in texts]
        groups = defaultdict(list)
        for index, text in enumerate(texts):
            if levels and len(text) >= _SHORTEST_SHARED:
                groups[text[:_SHORTEST_SHARED]].append(index)
        for indexes in groups.values():
            if len(indexes) > 1 and (start := self._shared_prefix([texts[i] for i in indexes])):
                rests = self.split([texts[i][len(start) :] for i in indexes], levels - 1)
                for index, rest in zip(indexes, rests, strict=True):
                    parts[index] = [start, *rest]
        return parts

    def _shared_prefix(self, texts: list[str]) -> str:
        match = self._up_to_last_split.match(commonprefix(texts))  # noqa: RUF071  # Not paths.
        return match[0] if match else ""


def _before_special_tokens(added: Sequence[Any], bracket: str) -> str:
    """A regex for the position before a special token that is always matched on its own."""
    raw = [token for token in added if not token.normalized]
    matching = [token for token in raw if token.content.startswith(bracket)]
    may_overlap = any(bracket in token.content[1:] for token in raw)
    if not matching or may_overlap or any(token.lstrip or token.single_word for token in matching):
        return "(?!)"
    return f"(?={re.escape(bracket)}(?:{'|'.join(re.escape(t.content[1:]) for t in matching)}))"


def _may_consume_space(token: Any, tokenizer: Any) -> bool:
    """Whether the added token could match the space between two words, or strip it."""
    content = token.content
    if token.normalized and tokenizer.normalizer is not None:
        content = tokenizer.normalizer.normalize_str(content)
    strips = token.rstrip and re.search(r"[A-Za-z]\Z", content)
    return bool(strips or re.search(r"[A-Za-z] | [A-Za-z]|\A \Z", content))


def _splits_words(tokenizer: Any) -> bool:
    if any(step["type"] not in _LOCAL_NORMALIZERS for step in _steps(tokenizer.normalizer)):
        return False
    steps = [step for step in _steps(tokenizer.pre_tokenizer) if step["type"] != "Digits"]
    # Later steps see one word at a time. Of those, only Metaspace may depend on its position.
    is_positional = any(step.get("prepend_scheme") == "first" for step in steps[1:])
    return bool(steps) and _splits_at_spaces(steps[0]) and not is_positional


def _splits_at_spaces(step: dict[str, Any]) -> bool:
    match step:
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}:
            return bool(_WORD_PATTERN.fullmatch(regex))
        case {"type": "ByteLevel", "use_regex": True} | {"type": "Metaspace", "split": True}:
            return True
    return step["type"] in {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}


def _steps(component: Any) -> list[dict[str, Any]]:
    """A normalizer's or pre-tokenizer's steps, as in tokenizer.json but with all defaults."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        inner = step.get("normalizers") or step.get("pretokenizers") or []
        return [leaf for each in inner for leaf in flatten(each)]

    return [] if component is None else flatten(json.loads(component.__getstate__()))
