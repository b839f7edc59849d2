"""Rewrite a customer's JSON Schema so that vLLM and xgrammar enforce what it means.

They refuse some keywords without naming them, and misread others. A keyword that they cannot
enforce is left out here; docs/api.md lists which.
"""

import math
import re
import zlib
from functools import partial
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec

from scheduling.prompts import patterns

Schema = dict[str, Any]

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
_Subschema = dict[str, Any] | bool
_Subschemas = Annotated[list[_Subschema], msgspec.Meta(min_length=1)]

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_KEYWORDS_OF = {
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("propertyNames", "minProperties", "maxProperties"),
    },
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {*_BOUNDS},
    "integer": {*_BOUNDS},
    "boolean": set(),
    "null": set(),
}
_ANNOTATIONS = {"$schema", "default", "description", "discriminator", "examples", "title"}
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_CONSTRAINTS = {"type", "enum", "const", *_COMBINATORS}.union(*_KEYWORDS_OF.values())
_TYPE_OF = {
    **{dict: "object", list: "array", str: "string", float: "number"},
    **{int: "integer", bool: "boolean", type(None): "null"},
}

# xgrammar's two JSON pointer formats are left out, since they allow text that is not JSON.
_FORMATS = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "uri-template", "uuid"),
}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
_MAX_BOUND = 2**62  # xgrammar holds a bound in 64 bits.
_MAX_VISITS_PER_BYTE = 100  # On average. A subschema is visited again for each parent.
_LONG_PATTERN = 200  # Characters. A longer pattern that recurs becomes a definition.


class SchemaError(ValueError):
    def __init__(self, keyword: str, cause: str) -> None:
        super().__init__(f"its `{keyword}` {cause}")


class _UnsatisfiableError(SchemaError):
    def __init__(self, keyword: str) -> None:
        super().__init__(keyword, "allows no value")


class _TooLargeError(SchemaError):
    def __init__(self) -> None:
        super().__init__("allOf", "or `anyOf` makes too many combinations")


def for_engine(schema: Schema, *, max_added_bytes: int) -> Schema:
    """The rewritten schema. Raises SchemaError if it is invalid, or too costly to rewrite."""
    rewriter = _Rewriter(schema, max_added_bytes)
    try:
        rewritten = rewriter.rewrite(schema)
        definitions = rewriter.definitions()
    except RecursionError:
        raise SchemaError("$ref", "leads back to itself, or is nested too deeply") from None
    rewritten = rewritten | {"$defs": definitions} if definitions else rewritten
    if _size(rewritten) > 2 * (_size(schema) + max_added_bytes):  # Escapes may double a text.
        raise _TooLargeError
    return rewritten


class _Rewriter:
    def __init__(self, root: Schema, max_added_bytes: int) -> None:
        self._root, size = root, _size(root)
        self._steps_left = 1000 + size
        self._bytes_left = max_added_bytes + _MAX_VISITS_PER_BYTE * size
        self._characters_left = max_added_bytes + size  # Of patterns, given and written.
        self._targets: dict[str, Schema] = {}  # Flattened, by reference.
        self._long_strings: Schema = {}  # By the name that each gets if it recurs.
        self._shared_strings: Schema = {}
        self._names: dict[str, str] = {}  # Of the definitions in use, by reference.
        self._unwritten: list[str] = []

    def definitions(self) -> Schema:
        written = {}
        while self._unwritten:
            reference = self._unwritten.pop()
            written[self._names[reference]] = self.rewrite(self._target(reference))
        return written | self._shared_strings

    def _count_visit(self, *parts: Any) -> None:
        """Limit the bytes visited: `$ref` and `anyOf` can expand a small schema to a huge one."""
        self._bytes_left -= _size(parts)
        if self._bytes_left < 0:
            raise _TooLargeError

    def rewrite(self, schema: _Subschema) -> Schema:
        self._count_visit(schema)
        rewritten = self._rewrite(_constraints(schema))
        items = schema.items() if isinstance(schema, dict) else ()
        return {key: value for key, value in items if key in _ANNOTATIONS} | rewritten

    def _rewrite(self, given: Schema) -> Schema:
        node = self._flattened(given)
        # A bare reference stays a reference, since its target may be recursive.
        for part in (given, *map(_constraints, _get(given, "allOf", _Subschemas) or ())):
            reference = _get(part, "$ref", str)
            if reference and node == self._flattened({"$ref": reference}):
                return {"$ref": self._reference(reference)}
        self._count_visit(node)
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                return {keyword: self._alternatives(node, keyword)}
        types = _types(node)
        rewritten: Schema = {"type": types[0] if len(types) == 1 else types} if types else {}
        if "enum" in node or "const" in node:
            return rewritten | _enumerated(node, types) if "type" in node else _enumerated(node, [])
        if "string" in types and {*types} <= {"string", "null"}:
            return self._shared_string(node, rewritten)
        for keywords in (self._keywords(node, name) for name in types):
            rewritten |= keywords
        return rewritten

    def _shared_string(self, node: Schema, typed: Schema) -> Schema:
        """Rewrite a string schema. A length makes a long pattern, so one that recurs is shared."""
        name = f"_string_{zlib.crc32(msgspec.json.encode(node, order='sorted')):x}"
        if name in self._long_strings:
            self._shared_strings[name] = self._long_strings[name]
            return {"$ref": f"#/$defs/{name}"}
        rewritten = typed | self._string(node)
        if len(rewritten.get("pattern", "")) > _LONG_PATTERN:
            self._long_strings[name] = rewritten
        return rewritten

    def _flattened(self, node: Schema) -> Schema:
        """The node with `$ref` and `allOf` merged in. xgrammar would ignore their siblings."""
        self._steps_left -= 1
        if self._steps_left < 0:
            raise _TooLargeError
        parts = [self._flattened(_constraints(p)) for p in _get(node, "allOf", _Subschemas) or ()]
        if (reference := _get(node, "$ref", str)) is not None:
            if reference not in self._targets:
                self._count_visit(target := self._target(reference))
                self._targets[reference] = self._flattened(_constraints(target))
            parts.append(self._targets[reference])
        merged = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
        for part in parts:
            common = merged.keys() & part.keys()
            self._count_visit(*(each[key] for key in common for each in (merged, part)))
            merged = _intersect(merged, part)
        return merged

    def _alternatives(self, node: Schema, keyword: str) -> list[Schema]:
        others = {key: value for key, value in node.items() if key != keyword}
        alternatives = []
        for branch in _get(node, keyword, _Subschemas):
            try:
                alternatives.append(self.rewrite({"allOf": [others, branch]} if others else branch))
            except _UnsatisfiableError:
                continue
        if not alternatives:
            raise _UnsatisfiableError(keyword)
        return alternatives

    def _reference(self, reference: str) -> str:
        """A reference to the target as a definition, since xgrammar follows only plain paths."""
        if reference not in self._names:
            plain = re.fullmatch(r"#/\$defs/([A-Za-z0-9_-]+)", reference)
            self._names[reference] = plain[1] if plain else f"_{zlib.crc32(reference.encode()):x}"
            self._unwritten.append(reference)
        return f"#/$defs/{self._names[reference]}"

    def _target(self, reference: str) -> _Subschema:
        start, *steps = unquote(reference).split("/")
        target: Any = self._root
        try:
            for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            target = None
        if start != "#" or not isinstance(target, dict | bool):
            raise SchemaError("$ref", f"{reference!r:.80} is not a path to a part of the schema")
        return target

    def _keywords(self, node: Schema, type_name: str) -> Schema:
        match type_name:
            case "object":
                return self._object(node)
            case "array":
                return self._array(node)
            case "string":
                return self._string(node)
            case "number" | "integer":
                return _bounds(node, whole="integer" in _types(node))
        return {}

    def _object(self, node: Schema) -> Schema:
        kept = _counts(node, "minProperties", "maxProperties")
        others = _get(node, "additionalProperties", _Subschema)
        given = _get(node, "properties", dict[str, _Subschema])
        required = _get(node, "required", list[str]) or []
        # xgrammar ignores a required property that is not described.
        unlisted = [name for name in required if name not in (given or {}) and others is not False]
        properties = (given or {}) | dict.fromkeys(unlisted, others or True)
        properties = {name: each for name, each in properties.items() if each is not False}
        if len(properties.keys() & set(required)) > kept.get("maxProperties", math.inf):
            raise _UnsatisfiableError("maxProperties")
        is_short = len(properties) < kept.get("minProperties", 0)
        if others is None and (is_short or (unlisted and given is None)):
            others = True
        if properties or given is not None:
            kept["properties"] = {name: self.rewrite(each) for name, each in properties.items()}
        if "required" in node:
            kept["required"] = required
        if others is not None:
            is_flag = isinstance(others, bool)
            kept["additionalProperties"] = others if is_flag else self.rewrite(others)
        if node.get("patternProperties") or "propertyNames" in node:
            return self._with_name_rule(node, kept)
        return kept

    def _with_name_rule(self, node: Schema, kept: Schema) -> Schema:
        """Keep one rule for property names, as vLLM requires: a list, a pattern or a schema."""
        if kept.get("properties"):
            return kept | {"additionalProperties": False}
        kept.pop("properties", None)
        by_pattern = _get(node, "patternProperties", dict[str, _Subschema])
        if not by_pattern:
            names = {"allOf": [{"type": "string"}, _get(node, "propertyNames", _Subschema)]}
            return {"additionalProperties": True, **kept, "propertyNames": self.rewrite(names)}
        if len(by_pattern) > 1:
            raise SchemaError("patternProperties", "has more than one pattern")
        ((pattern, values),) = by_pattern.items()
        name_rule = _get(node, "propertyNames", _Subschema)
        written = self._pattern("patternProperties", pattern, name_rule)
        kept["patternProperties"] = {written: self.rewrite(values)}
        return kept | {"additionalProperties": False}

    def _array(self, node: Schema) -> Schema:
        kept = _counts(node, "minItems", "maxItems")
        keywords = ("prefixItems", "items")
        if isinstance(node.get("items"), list):  # A tuple, as drafts before 2020 wrote it.
            keywords = ("items", "additionalItems")
        first = (_get(node, keywords[0], list[_Subschema]) or [])[: kept.get("maxItems")]
        rest = _get(node, keywords[1], _Subschema)
        if first:
            kept["prefixItems"] = list(map(self.rewrite, first))
        if len(first) < kept.get("minItems", 0) and rest is False:
            raise _UnsatisfiableError("minItems")
        if rest is not None or not first or len(first) < kept.get("minItems", 0):
            kept["items"] = rest is not False and self.rewrite(rest or True)
        return kept

    def _string(self, node: Schema) -> Schema:
        form, pattern = _get(node, "format", str), _get(node, "pattern", str)
        if form in _FORMATS and not pattern:
            return {"format": form}
        pattern = pattern or _FORMAT_PATTERNS.get(form)
        lengths = _counts(node, "minLength", "maxLength")
        is_bounded = lengths.get("maxLength", math.inf) <= patterns.MAX_COUNT
        if not (pattern or is_bounded or lengths.get("minLength")):
            return {}
        return {"pattern": self._pattern("pattern", pattern or patterns.ANY_TEXT, node)}

    def _pattern(self, keyword: str, pattern: str, beside: _Subschema | None) -> str:
        lengths = _counts(_constraints(beside or True), "minLength", "maxLength")
        try:
            shortest, longest = lengths.get("minLength", 0), lengths.get("maxLength")
            written = patterns.for_json_text(pattern, shortest, longest)
        except patterns.PatternError as error:
            raise SchemaError(keyword, f"{pattern!r:.80} {error}") from None
        self._characters_left -= len(pattern) + len(written)
        if self._characters_left < 0:
            raise SchemaError("maxLength", "and `pattern` keywords are too many: remove some")
        return written


def _size(value: Any) -> int:
    return len(msgspec.json.encode(value))


def _constraints(schema: _Subschema) -> Schema:
    """The schema without its annotations and the keywords that are not enforced."""
    if schema is False:
        raise _UnsatisfiableError("false")
    if schema is True:
        return {}
    for keyword in ("$dynamicRef", "$recursiveRef"):
        if keyword in schema:
            raise SchemaError(keyword, "is not supported: use `$ref`")
    return {
        key: value
        for key, value in schema.items()
        if key in _CONSTRAINTS and (value is not None or key == "const")
    }


def _get(node: Schema, keyword: str, value_type: Any) -> Any:
    if keyword not in node:
        return None
    try:
        return msgspec.convert(node[keyword], value_type, strict=False)
    except msgspec.ValidationError as error:
        raise SchemaError(keyword, f"is not valid ({error!s:.100})") from None


def _types(node: Schema) -> list[str]:
    """The node's types. If it states none, one is inferred, or xgrammar ignores its keywords."""
    if "type" not in node:
        return [name for name, keywords in _KEYWORDS_OF.items() if keywords & node.keys()][:1]
    given = _get(node, "type", str | list[str])
    types = [given] if isinstance(given, str) else given
    if not types or not _KEYWORDS_OF.keys() >= set(types):
        raise SchemaError("type", f"is {given!r:.60}, not one of {', '.join(_KEYWORDS_OF)}")
    return [name for name in dict.fromkeys(types) if name != "integer" or "number" not in types]


def _enumerated(node: Schema, types: list[str]) -> Schema:
    def fits(value: Any) -> bool:
        name = _TYPE_OF[type(value)]
        is_whole = name == "integer" or (name == "number" and value.is_integer())
        return not types or name in types or (is_whole and bool({"integer", "number"} & {*types}))

    values = [node["const"]] if "const" in node else _get(node, "enum", list)
    if not (fitting := list(filter(fits, values))):
        raise _UnsatisfiableError("const" if "const" in node else "enum")
    return {"const": fitting[0]} if "const" in node else {"enum": fitting}


def _counts(node: Schema, least: str, most: str) -> Schema:
    counts = {keyword: _get(node, keyword, _Count) for keyword in (least, most) if keyword in node}
    if counts.get(least, 0) > counts.get(most, math.inf):
        raise _UnsatisfiableError(least)
    return counts


def _bounds(node: Schema, *, whole: bool) -> Schema:
    bounds = {key: _get(node, key, bool | int | float) for key in _BOUNDS if key in node}
    for inclusive, exclusive in (_BOUNDS[:2], _BOUNDS[2:]):
        # In draft 4, an exclusive bound was a flag beside the other.
        is_flag = isinstance(bounds.get(exclusive), bool)
        if is_flag and bounds.pop(exclusive) and inclusive in bounds:
            bounds[exclusive] = bounds.pop(inclusive)
    bounds = {key: value for key, value in bounds.items() if abs(value) < _MAX_BOUND}
    low, above = (bounds.get(key, -_MAX_BOUND) for key in _BOUNDS[:2])
    high, below = (bounds.get(key, _MAX_BOUND) for key in _BOUNDS[2:])
    if whole:
        low = max(math.ceil(low), math.floor(above) + 1)
        high = min(math.floor(high), math.ceil(below) - 1)
        given = {"minimum": low, "maximum": high}
        bounds = {key: value for key, value in given.items() if abs(value) < _MAX_BOUND - 1}
    if low > high or low >= below or above >= min(high, below):
        raise _UnsatisfiableError("minimum")
    return bounds


def _intersect(first: Schema, second: Schema) -> Schema:
    """The intersection of two schemas."""
    merged = first | second
    for keyword in first.keys() & second.keys():
        if first[keyword] != second[keyword]:
            merged[keyword] = _intersect_keyword(keyword, first, second)
    return merged


def _intersect_keyword(keyword: str, first: Schema, second: Schema) -> Any:
    def values(value_type: Any) -> list[Any]:
        return [_get(first, keyword, value_type), _get(second, keyword, value_type)]

    match keyword:
        case "type":
            ones, others = (_with_integer(_types(each)) for each in (first, second))
            if common := [name for name in ones if name in others]:
                return common
            raise _UnsatisfiableError("type")
        case "const":
            raise _UnsatisfiableError("const")
        case "enum":
            ones, others = values(list)
            encode = partial(msgspec.json.encode, order="sorted")
            allowed = set(map(encode, others))
            return [value for value in ones if encode(value) in allowed]
        case "required":
            ones, others = values(list[str])
            return list(dict.fromkeys(ones + others))
        case "properties":
            ours, theirs = values(dict[str, _Subschema])
            shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
            return ours | theirs | shared
        case "items" | "additionalProperties" | "propertyNames":
            return False not in values(_Subschema) and {"allOf": values(_Subschema)}
        case _ if keyword.startswith("min") or keyword == "exclusiveMinimum":
            return max(values(int | float))
        case _ if keyword.startswith("max") or keyword == "exclusiveMaximum":
            return min(values(int | float))
    raise SchemaError("allOf", f"joins two schemas with different `{keyword}`: write them as one")


def _with_integer(types: list[str]) -> list[str]:
    return [*types, "integer"] if "number" in types else types
