"""Compile and inspect chat templates as transformers and vLLM do. This does not need Django."""

import functools
import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment


@functools.lru_cache(maxsize=32)
def compile_template(source: str) -> jinja2.Template:
    template = _environment().from_string(_without_generation_tags(source))
    template.globals = dict(template.globals)  # Each rendering copies them, slowly from a ChainMap.
    return template


@functools.lru_cache(maxsize=32)
def takes_parts(source: str) -> bool:
    """Whether vLLM gives this template each message's content as a list of parts, not as text.

    It does when the template loops over a message's content. Some such templates would render
    a plain string as nothing.
    """
    tree = _environment().parse(_without_generation_tags(source))
    loops = list(tree.find_all(nodes.For))
    lists = _aliases(tree, "messages")
    messages = {_name(loop.target) for loop in loops if _name(loop.iter) in lists} - {None}

    def is_content(node: nodes.Node) -> bool:
        return _owner_of_content(node) in messages

    in_macros = set()
    for macro in tree.find_all(nodes.Macro):
        contents = {name for name, value in _arguments(tree, macro) if is_content(value)}
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if _is_variable(loop.iter, contents):
                return True
    return any(
        is_content(loop.iter)
        or (id(loop) not in in_macros and _is_variable(loop.iter, {"content"}))
        for loop in loops
    )


def _aliases(tree: nodes.Template, name: str) -> set[str]:
    """The variable's name, and those of variables assigned from it or from a slice of it."""
    pairs = [(_name(each.target), _name(each.node)) for each in tree.find_all(nodes.Assign)]
    names = {name}
    while more := {target for target, source in pairs if target and source in names} - names:
        names |= more
    # vLLM gives up on a template that keeps the list in a namespace.
    return set() if any(not target and source in names for target, source in pairs) else names


def _arguments(tree: nodes.Template, macro: nodes.Macro) -> Iterator[tuple[str, nodes.Node]]:
    """Each parameter of the macro, with each value that a call passes for it."""
    for call in tree.find_all(nodes.Call):
        if _is_variable(call.node, {macro.name}):
            yield from zip((parameter.name for parameter in macro.args), call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs)


def _unfiltered(node: Any) -> Any:
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _name(node: nodes.Node) -> str | None:
    inner = _unfiltered(node)
    return inner.name if isinstance(inner, nodes.Name) else None


def _is_variable(node: nodes.Node, names: set[str]) -> bool:
    return isinstance(node, nodes.Name) and node.name in names


def _owner_of_content(node: nodes.Node) -> str | None:
    """The variable's name in `message.content` or `message["content"]`, else None."""
    match _unfiltered(node):
        case (
            nodes.Getattr(node=nodes.Name(name=owner), attr="content")
            | nodes.Getitem(node=nodes.Name(name=owner), arg=nodes.Const(value="content"))
        ):
            return owner
    return None


@functools.cache
def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML.

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().astimezone().strftime(form)
    return environment


def _without_generation_tags(source: str) -> str:
    """Make `generation` blocks render as their content. They only mark tokens for training."""
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    return re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
