r"""Translate a JSON Schema `pattern` and string lengths into a regex that xgrammar enforces.

JSON Schema looks for the pattern anywhere in a string's value. xgrammar matches it against all of
the string's JSON text, so an unanchored pattern is padded, and a newline or a quote is written as
JSON spells it: `^.$` becomes a plain character, or `\\"`, or `\\\\`.
"""

import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from re import _parser  # type: ignore[attr-defined]  # Python has no public regex parser.
from typing import Any

Item = tuple[Any, Any]  # An operation and its argument, as the parser gives them.
Ranges = list[tuple[int, int]]  # Of code points, both ends included.

# A larger count is not enforced: each position costs the engine time to compile.
MAX_COUNT = 300
ANY_TEXT = r"^[\s\S]*$"

_MAX_PATTERN_LENGTH = 2**15  # Python's parser can take time with the square of this.
_MAX_RESULT_LENGTH = 2**18
# With printable ASCII alone, xgrammar uses a code path that allows no escape, and cannot compile a
# count above 128. This matches the empty string, and forces the other path.
_NOT_ASCII = "é{0}"
_MAX_ASCII_COUNT = 128
_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "\n": "n", "\r": "r", "\t": "t"}
_NEVER_PLAIN = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_LINE_ENDS = [(0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029)]
_CATEGORIES = {
    "DIGIT": [(0x30, 0x39)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "SPACE": [(0x09, 0x0D), (0x20, 0x20), (0xA0, 0xA0), (0x3000, 0x3000)],
}
_CHARACTERS = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")
_STARTS = ("AT_BEGINNING", "AT_BEGINNING_STRING")
_ENDS = ("AT_END", "AT_END_STRING")
_PADDING: Item = _parser.parse(r"[\s\S]*")[0]


class PatternError(ValueError):
    """A pattern that cannot be enforced. The message completes "The pattern ..."."""


def parse(pattern: str) -> Any:
    """Parse a regex, accepting JavaScript's named groups and Rust's end anchor too."""
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise PatternError(f"is longer than {_MAX_PATTERN_LENGTH:,} characters")
    in_python = {"(?<": "(?P<", r"\z": r"\Z"}
    pattern = re.sub(r"\\.|\(\?<(?=\w)", lambda found: in_python.get(found[0], found[0]), pattern)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parser.parse(pattern)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise PatternError(f"cannot be read ({error!s:.100})") from None


def for_json_text(pattern: str, shortest: int = 0, longest: int | None = None) -> str:
    """The regex for JSON text. It enforces the lengths if one repeated character sets them."""
    parsed, writer = parse(pattern), _Writer()
    items = _with_lengths(_padded(parsed, start=True, end=True), shortest, longest)
    text = writer.sequence(items, parsed.state.flags)
    return f"^{text}{_NOT_ASCII if writer.escapes or writer.has_large_count else ''}$"


def _padded(sequence: Iterable[Item], *, start: bool, end: bool) -> list[Item]:
    """The items, with any text allowed at each chosen end that has no anchor."""
    items = [item for item in sequence if not _is_assertion(item)]
    start = start and not (items and _is_anchor(items[0], _STARTS))
    end = end and not (items and _is_anchor(items[-1], _ENDS))
    items = [item for item in items if item[0].name != "AT"]
    if start and items and _contains_anchor(items[0]):
        items[0], start = _pad_inside(items[0], start=True, end=False), False
    if end and items and _contains_anchor(items[-1]):
        items[-1], end = _pad_inside(items[-1], start=False, end=True), False
    return [_PADDING] * start + items + [_PADDING] * end


def _pad_inside(item: Item, *, start: bool, end: bool) -> Item:
    def pad(branch: Sequence[Item]) -> list[Item]:
        # The other end may be padded next, and needs its anchor for that.
        kept_start = [item for item in branch[:1] if not start and _is_anchor(item, _STARTS)]
        kept_end = [item for item in branch[-1:] if not end and _is_anchor(item, _ENDS)]
        return kept_start + _padded(branch, start=start, end=end) + kept_end

    operation, argument = item
    branches = list(map(pad, _branches(item)))
    return operation, (*argument[:-1], branches if operation.name == "BRANCH" else branches[0])


def _branches(item: Item) -> list[list[Item]]:
    match item[0].name:
        case "BRANCH":
            return list(map(list, item[1][-1]))
        case "SUBPATTERN":
            return [list(item[1][-1])]
    return []


def _contains_anchor(item: Item) -> bool:
    inside = (each for branch in _branches(item) for each in branch)
    return any(_is_anchor(each, _STARTS + _ENDS) or _contains_anchor(each) for each in inside)


def _is_anchor(item: Item, names: Sequence[str]) -> bool:
    return item[0].name == "AT" and item[1].name in names


def _is_assertion(item: Item) -> bool:
    """Whether it is a lookaround or a word boundary, which a grammar cannot enforce."""
    return item[0].name.startswith("ASSERT") or (item[0].name == "AT" and "BOUND" in item[1].name)


def _with_lengths(items: list[Item], shortest: int, longest: int | None) -> list[Item]:
    widths = list(map(_width, items))
    if widths.count(None) != 1:
        return items
    place = widths.index(None)
    operation, argument = items[place]
    if operation.name not in _REPEATS or list(map(_width, argument[2])) != [1]:
        return items
    least, most, repeated = argument
    fixed = sum(filter(None, widths))
    least = max(least, min(shortest - fixed, MAX_COUNT))
    if longest is not None and longest <= MAX_COUNT:
        most = min(most, longest - fixed)
    if least > most:
        raise PatternError("matches no string within `minLength` and `maxLength`")
    return [*items[:place], (operation, (least, most, repeated)), *items[place + 1 :]]


def _width(item: Item) -> int | None:
    """How many characters the item matches, or None if that varies."""
    if item[0].name in _CHARACTERS:
        return 1
    if item[0].name in _REPEATS and item[1][0] == item[1][1]:
        return item[1][0] if list(map(_width, item[1][2])) == [1] else None
    return None


class _Writer:
    def __init__(self) -> None:
        self.escapes = 0  # How many of the characters written so far allow a JSON escape.
        self.has_large_count = False

    def sequence(self, items: Iterable[Item], flags: int) -> str:
        text = ""
        for item in items:
            text += self._item(item, flags)
            _check_size(len(text))
        return text

    def _item(self, item: Item, flags: int) -> str:
        name, argument = item[0].name, item[1]
        if name in _CHARACTERS:
            return self._character(_ranges(item, flags))
        if name in _REPEATS:
            return self._repeat(argument, flags)
        if name == "SUBPATTERN":
            flags = (flags | argument[1]) & ~argument[2]
        if branches := _branches(item):
            return f"({'|'.join(self.sequence(branch, flags) for branch in branches)})"
        if name == "AT" or _is_assertion(item):
            return ""
        raise PatternError("has a backreference or another feature that no grammar can enforce")

    def _repeat(self, repeat: tuple[int, int, Sequence[Item]], flags: int) -> str:
        least, most, items = repeat
        escapes_before = self.escapes
        atom = self.sequence(items, flags)
        if len(items) != 1 or items[0][0].name in _REPEATS:
            atom = f"({atom})"
        if not atom.strip("()"):
            return ""
        if self.escapes == escapes_before:
            count = most if most < _parser.MAXREPEAT else least
            self.has_large_count |= count > _MAX_ASCII_COUNT
            return atom + (f"{{{least},{most}}}" if most < _parser.MAXREPEAT else _at_least(least))
        # xgrammar is some fifty times slower for each token if it must count such a group itself.
        least = min(least, MAX_COUNT)
        _check_size(len(atom) * (most if most <= MAX_COUNT else least))
        if most > MAX_COUNT:
            return f"{atom * least}{atom}*"
        return atom * least + f"({atom}" * (most - least) + ")?" * (most - least)

    def _character(self, ranges: Ranges) -> str:
        excluded = _merged([*_complement(ranges), *_NEVER_PLAIN])
        options = [_class(excluded)] if _complement(excluded) else []
        if escapes := "".join(v for c, v in _SHORT_ESCAPES.items() if _has(ranges, ord(c))):
            options.append(rf"\\[{escapes}]")
        elif not options and ranges:
            options.append(rf"\\u{ranges[0][0]:04x}")
        elif options:
            return options[0]
        else:
            raise PatternError("has a class without any character")
        self.escapes += 1
        return f"({'|'.join(options)})"


def _at_least(least: int) -> str:
    return {0: "*", 1: "+"}.get(least, f"{{{least},}}")


def _check_size(characters: int) -> None:
    if characters > _MAX_RESULT_LENGTH:
        raise PatternError("repeats too much: lower its counts")


def _class(excluded: Ranges) -> str:
    """A class of all characters but `excluded`, which starts with the control characters."""
    if excluded[-1][1] == sys.maxunicode:
        allowed = _complement(excluded)
        is_single = allowed[0][0] == allowed[-1][1] and chr(allowed[0][0]).isalnum()
        return _escape(allowed) if is_single else f"[{_escape(allowed)}]"
    # The controls come last, where no digit can follow their short form.
    (_, last_control), *others = excluded
    controls = r"\x00-\x1f" if last_control == 0x1F else _escape(excluded[:1])
    return f"[^{_escape(others)}{controls}]"


def _escape(ranges: Ranges) -> str:
    def one(code: int) -> str:
        if code < 0x7F and (chr(code).isalnum() or chr(code) == '"'):
            return chr(code)
        if chr(code) == "\\":
            return r"\\"
        return rf"\u{code:04x}" if code <= 0xFFFF else rf"\u{{{code:x}}}"

    return "".join(one(low) if low == high else f"{one(low)}-{one(high)}" for low, high in ranges)


def _ranges(item: Item, flags: int) -> Ranges:
    operation, argument = item
    match operation.name:
        case "ANY":
            return _complement([] if flags & re.DOTALL else _LINE_ENDS)
        case "LITERAL":
            return _fold_case([(argument, argument)], flags)
        case "NOT_LITERAL":
            return _complement(_fold_case([(argument, argument)], flags))
        case "RANGE":
            return _fold_case([argument], flags)
        case "CATEGORY":
            ranges = _CATEGORIES[argument.name.rpartition("_")[2]]
            return _complement(ranges) if "_NOT_" in argument.name else ranges
    members = [member for member in argument if member[0].name != "NEGATE"]
    ranges = _merged(each for member in members for each in _ranges(member, flags))
    return ranges if len(members) == len(argument) else _complement(ranges)


def _fold_case(ranges: Ranges, flags: int) -> Ranges:
    if not flags & re.IGNORECASE:
        return ranges
    swapped = [ord(chr(code).swapcase()) for code in range(0x80) if _has(ranges, code)]
    return _merged([*ranges, *((code, code) for code in swapped)])


def _has(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


def _merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: Ranges = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


def _complement(ranges: Ranges) -> Ranges:
    """The code points outside `ranges`, which must be sorted and merged."""
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), sys.maxunicode]
    return [(low, high) for low, high in zip(lows, highs, strict=True) if low <= high]
