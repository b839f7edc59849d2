"""Generates random values that match a JSON Schema or a regex, for the simulated engine."""

import math
import random
import re
import string
import uuid
from collections.abc import Sequence
from fractions import Fraction
from re import _parser  # type: ignore[attr-defined]  # Python has no public regex parser.
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_TRIES = 50  # For rejection sampling, as when a string has both a pattern and a length.
_MAX_OPTIONAL_DEPTH = 4  # Deeper values have only what is required, so that recursion ends.
_MAX_STEPS = 200_000
_ALPHABET = string.ascii_letters + string.digits + string.punctuation + " \n\té"
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_FORMATS = {
    "date": r"20[12]\d-0[1-9]-1\d",
    "date-time": r"20[12]\d-0[1-9]-1\dT1\d:[0-5]\d:00Z",
    "time": r"1\d:[0-5]\d:00Z",
    "duration": r"P[1-9]\dD",
    "email": r"[a-z]{5}@example\.com",
    "hostname": r"[a-z]{5}\.example\.com",
    "uri": r"https://example\.com/[a-z]{5}",
    "json-pointer": r"/[a-z]{5}",
    "relative-json-pointer": r"0/[a-z]{5}",
    **dict.fromkeys(("ipv4", "ipvanyaddress"), r"192\.0\.2\.[1-9]\d"),
    "ipv6": r"2001:db8::[1-9]\d",
    **dict.fromkeys(("ipv4network", "ipvanynetwork"), r"10\.[1-9]\d\.0\.0/16"),
    **dict.fromkeys(("ipv4interface", "ipvanyinterface"), r"192\.0\.2\.[1-9]\d/24"),
    **dict.fromkeys(("base64", "base64url"), r"QUJD[a-z]{4}"),
}
_TYPE_HINTS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "minItems"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_CLASSES = {"string": str, "integer": int, "number": int | float, "boolean": bool}


class TooLargeError(Exception):
    """The smallest matching value is infinite, or larger than any output limit."""


class ExampleGenerator:
    def __init__(self, seed: bytes, words: Sequence[str]) -> None:
        self._random, self._words = random.Random(seed), words
        self._root: Schema = {}
        self._steps = 0

    def choice(self, options: Sequence[Any]) -> Any:
        return self._random.choice(options)

    def value(self, schema: Schema) -> Any:
        self._root = schema
        try:
            return self._value(schema, 0)
        except RecursionError:
            raise TooLargeError from None

    def text(self, regex: str, *, extra_repeats: int = 3) -> str:
        """A string that matches. A quantifier repeats up to `extra_repeats` beyond its minimum."""
        return self._regex_sequence(_parser.parse(_to_python_regex(regex)), extra_repeats)

    def _count_steps(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise TooLargeError

    def _value(self, schema: Any, depth: int) -> Any:
        node = self._resolve(schema, depth)
        if "const" in node:
            return node["const"]
        types = node.get("type") or [t for t, keys in _TYPE_HINTS.items() if node.keys() & keys]
        types = [types] if isinstance(types, str) else types
        if "enum" in node:
            fitting = [v for v in node["enum"] if any(_is_of_type(v, name) for name in types)]
            return self.choice(fitting or node["enum"])
        match self._pick(types or ["string"], depth):
            case "object":
                return self._object(node, depth + 1)
            case "array":
                return self._array(node, depth + 1)
            case "string":
                return self._string(node)
            case "boolean":
                return self.choice([True, False])
            case "integer" | "number" as name:
                return self._number(node, whole=name == "integer")
        return None

    def _pick(self, options: Sequence[Any], depth: int) -> Any:
        """Picks a type or a schema. Null is avoided, but preferred when deep, to end recursion."""
        nulls = [each for each in options if each in ("null", {"type": "null"})]
        others = [each for each in options if each not in nulls and each is not False]
        # Beside another alternative, a bare string may be a form of it, as in Pydantic's Decimal.
        others = [each for each in others if each != {"type": "string"}] or others
        return self.choice((others or nulls) if depth < _MAX_OPTIONAL_DEPTH else (nulls or others))

    def _resolve(self, schema: Any, depth: int) -> Schema:
        """The schema with `$ref`, `allOf` and one branch of `anyOf` or `oneOf` merged in."""
        self._count_steps()
        given = schema.items() if isinstance(schema, dict) else ()
        node = {key: value for key, value in given if value is not None or key == "const"}
        parts = list(node.pop("allOf", ()))
        if "$ref" in node:
            parts.append(self._dereference(node.pop("$ref")))
        parts += [self._pick(node.pop(key), depth) for key in ("anyOf", "oneOf") if key in node]
        for part in parts:
            node = _merge(self._resolve(part, depth), node)
        return node

    def _dereference(self, reference: str) -> Any:
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            target = target[int(step) if isinstance(target, list) else step]
        return target

    def _object(self, node: Schema, depth: int) -> Schema:
        properties = {k: v for k, v in (node.get("properties") or {}).items() if v is not False}
        others, required = node.get("additionalProperties"), node.get("required") or []
        names = [*required, *(name for name in properties if name not in required)]
        wanted = max(len(required), node.get("minProperties", 0))
        if depth <= _MAX_OPTIONAL_DEPTH:
            wanted = max(wanted, len(names), bool(isinstance(others, dict) and not properties))
        wanted = min(wanted, node.get("maxProperties", wanted))
        chosen = names[:wanted]
        schemas = {name: each for name, each in properties.items() if name in chosen}
        schemas |= {name: others for name in chosen if name not in properties}
        naming = {"allOf": [{"type": "string"}, node.get("propertyNames")]}
        for pattern, values in (node.get("patternProperties") or {}).items():
            naming, others = naming | {"pattern": pattern}, values
        for _ in range(_TRIES * wanted):
            if len(schemas) < wanted:
                schemas.setdefault(self._value(naming, depth), others)
        return {name: self._value(each, depth) for name, each in schemas.items()}

    def _array(self, node: Schema, depth: int) -> list[Any]:
        first, rest = node.get("prefixItems") or [], node.get("items")
        if isinstance(rest, list):
            first, rest = rest, node.get("additionalItems")
        if "contains" in node and not first:
            first = [{"allOf": [rest, node["contains"]]}] * node.get("minContains", 1)
        wants_item = depth <= _MAX_OPTIONAL_DEPTH and rest is not False
        wanted = max(node.get("minItems", 0), len(first), wants_item)
        wanted = min(wanted, node.get("maxItems", wanted))
        values: list[Any] = []
        for index in range(wanted):
            for _ in range(_TRIES):
                value = self._value(first[index] if index < len(first) else rest, depth)
                if not node.get("uniqueItems") or value not in values:
                    break
            values.append(value)
        return values

    def _string(self, node: Schema) -> str:
        shortest, longest = node.get("minLength", 0), node.get("maxLength", math.inf)
        form, pattern = str(node.get("format", "")), node.get("pattern")
        self._count_steps(shortest)
        if pattern:
            return self._string_matching(pattern, shortest, longest)
        if found := re.fullmatch(r"uuid([1-8]?)", form):
            text = str(uuid.UUID(int=self._random.getrandbits(128), version=4))
            return f"{text[:14]}{found[1] or 4}{text[15:]}"
        if regex := _FORMATS.get(form):
            return self.text(regex)
        text = " ".join(self._random.choices(self._words, k=2 + shortest // 2))
        return text[: max(shortest, min(longest, 20))]

    def _string_matching(self, pattern: str, shortest: int, longest: float) -> str:
        text = ""
        for attempt in range(_TRIES):
            text = self.text(pattern, extra_repeats=(3, 0, shortest, 2 * shortest)[attempt % 4])
            for each in (text, text.ljust(shortest, "a"), text.rjust(shortest, "a")):
                if shortest <= len(each) <= longest and _still_matches(pattern, text, each):
                    return each
        return text

    def _number(self, node: Schema, *, whole: bool) -> int | float:
        """A number in range: an integer if one fits, since a float may not divide exactly."""
        factor = Fraction(str(node.get("multipleOf") or 0))
        finer = [factor] if factor else [Fraction(1, 10**digits) for digits in range(1, 20)]
        for step in [Fraction(factor.numerator or 1), *([] if whole else finer)]:
            low = _bound(node, "minimum", "exclusiveMinimum", step)
            minus_high = _bound(node, "maximum", "exclusiveMaximum", -step)
            if low is None:
                low = 0 if minus_high is None or minus_high <= 0 else -minus_high - 99
            high = low + 99 if minus_high is None else min(-minus_high, low + 99)
            if low <= high:
                value = self._random.randint(low, high) * step
                return int(value) if value.denominator == 1 else float(value)
        return 0

    def _regex_sequence(self, items: Sequence[tuple[Any, Any]], extra_repeats: int) -> str:
        return "".join(self._regex_node(op.name, value, extra_repeats) for op, value in items)

    def _regex_node(self, name: str, value: Any, extra_repeats: int) -> str:
        self._count_steps()
        match name:
            case "LITERAL":
                return chr(value)
            case "NOT_LITERAL":
                return "b" if chr(value) in "aA" else "a"
            case "ANY":
                return self._random.choice(string.ascii_lowercase)
            case "IN":
                return self._class_member([(operation.name, each) for operation, each in value])
            case "BRANCH":
                return self._regex_sequence(self.choice(value[1]), extra_repeats)
            case "SUBPATTERN":
                return self._regex_sequence(value[-1], extra_repeats)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                least, most, items = value
                count = self._random.randint(least, min(most, least + extra_repeats))
                self._count_steps(count)
                return "".join(self._regex_sequence(items, extra_repeats) for _ in range(count))
        return ""

    def _class_member(self, members: list[tuple[str, Any]]) -> str:
        def is_listed(character: str) -> bool:
            return any(_is_in(character, name, value) for name, value in members)

        is_negated = members[0][0] == "NEGATE"
        own = [
            chr(v if name == "LITERAL" else v[0])
            for name, v in members
            if name in ("LITERAL", "RANGE")
        ]
        allowed = [each for each in (*_ALPHABET, *own) if is_listed(each) != is_negated]
        return str(self._random.choice(allowed or ["中"]))


def _bound(node: Schema, inclusive: str, exclusive: str, step: Fraction) -> int | None:
    """The bound, in whole steps from 0. For an upper bound, `step` is negative."""
    counts = []
    for keyword in (inclusive, exclusive):
        if type(value := node.get(keyword)) in (int, float):
            steps = Fraction(str(value)) / step
            is_open = keyword == exclusive or node.get(exclusive) is True
            counts.append(math.floor(steps) + 1 if is_open else math.ceil(steps))
    return max(counts, default=None)


def _is_in(character: str, name: str, value: Any) -> bool:
    match name:
        case "LITERAL":
            return bool(ord(character) == value)
        case "RANGE":
            return bool(value[0] <= ord(character) <= value[1])
        case "CATEGORY":
            found = re.match(_CATEGORIES[value.name.rpartition("_")[2]], character)
            return character.isascii() and bool(found) != ("_NOT_" in value.name)
    return False


def _to_python_regex(regex: str) -> str:
    replacements = {"(?<": "(?P<", r"\z": r"\Z"}
    return re.sub(r"\\.|\(\?<(?=\w)", lambda found: replacements.get(found[0], found[0]), regex)


def _still_matches(pattern: str, drawn: str, padded: str) -> bool:
    """Whether a drawn match survives padding and lookarounds. A full search might never end."""
    if padded != drawn:
        return not (pattern.endswith("$") if padded.startswith(drawn) else pattern.startswith("^"))
    has_lookaround = re.search(r"\(\?<?[=!]", pattern) and len(drawn) <= 20
    return not has_lookaround or bool(re.search(_to_python_regex(pattern), drawn))


def _is_of_type(value: Any, name: str) -> bool:
    return isinstance(value, _CLASSES.get(name, object)) and name != "null"


def _merge(first: Schema, second: Schema) -> Schema:
    merged = first | second
    for key in first.keys() & second.keys():
        ours, theirs = first[key], second[key]
        if key == "properties":
            shared = {
                name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs
            }
            merged[key] = ours | theirs | shared
        elif key == "required":
            merged[key] = list(dict.fromkeys(ours + theirs))
        elif key.lower().removeprefix("exclusive").startswith(("min", "max")):
            merged[key] = (max if "min" in key.lower() else min)(ours, theirs)
    return merged
