"""The Jinja environment that transformers gives chat templates, without importing transformers."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment

_OF_DICTS = frozenset(dir(dict))
_OF_LOOPS = frozenset({"first", "last", "index", "index0"})

MAX_STEPS = 1_000_000
"""Of one rendering, and ten more for each pair of messages, since templates have nested loops.

A step is a pass of a loop, a call of a macro, or `_STEP_CHARACTERS` of a text that is built.
Unlike a time limit, this gives the same result on every machine.
"""
_STEP_CHARACTERS = 256
_LEFT = "steps left"
"""A variable that no template can name."""


def _spend(context: Context, steps: int) -> None:
    left = context.parent[_LEFT]
    left[0] -= steps
    if left[0] < 0:
        raise jinja2.TemplateError(
            "it loops without end, or builds an endless text; mend the template's loops"
        )


@jinja2.pass_context
def _looped(context: Context, items: Any) -> Any:
    """Filters such as `select` give iterators, whose length is not known beforehand."""
    if hasattr(items, "__len__"):
        _spend(context, len(items))
        return items
    return (_spend(context, 1) or item for item in items)  # type: ignore[func-returns-value]


@jinja2.pass_context
def _stored(context: Context, value: Any) -> Any:
    if isinstance(value, _SEQUENCES) and len(value) >= _STEP_CHARACTERS:
        _spend(context, len(value) // (_STEP_CHARACTERS if isinstance(value, str) else 32))
    return value


_SEQUENCES = (str, list, tuple)
_GROWING: Any = (nodes.Add, nodes.Concat, nodes.Mod, nodes.Call, nodes.Filter)


def _counting(tree: nodes.Template) -> nodes.Template:
    """With each loop and assignment passing its value through a filter that counts steps."""
    for node in list(tree.find_all((nodes.For, nodes.Assign, nodes.AssignBlock))):
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_looped", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Assign) and node.find(_GROWING):
            node.node = nodes.Filter(node.node, "_stored", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.AssignBlock):
            node.filter = nodes.Filter(node.filter, "_stored", [], [], None, None)
    return tree


class _GenerationTag(Extension):
    """Accepts `{% generation %}` blocks. Targets come from spans, so they change nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """The size of a product or a power is paid for before it is computed."""
        for value, times in ((left, right), (right, left))[: 1 if operator == "**" else 2]:
            if isinstance(times, int) and times > 0:
                if isinstance(value, _SEQUENCES):
                    _spend(context, len(value) * times // 32)
                elif isinstance(value, int):
                    _spend(context, value.bit_length() * (times if operator == "**" else 1))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if type(function) is Macro:
            _spend(context, 1)
            for argument in (*arguments, *keywords.values()):
                _stored(context, argument)
        result = super().call(context, function, *arguments, **keywords)
        if type(result) is range:
            _spend(context, len(result))
        return _stored(context, result) if type(function) is Macro else result

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The same, but quick for `message.role` and `loop.first`."""
        kind = type(obj)
        if kind is dict and attribute in obj and attribute not in _OF_DICTS:
            return obj[attribute]
        if kind is LoopContext and attribute in _OF_LOOPS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def variables_of(source: str) -> set[str]:
    """The names that a template reads from its caller."""
    environment = _environment(datetime.min)
    return jinja2.meta.find_undeclared_variables(environment.parse(source))


@cache
def compile_template(source: str, now: datetime) -> Callable[..., str]:
    """`now` is fixed by the caller, so that every worker prints the same date."""
    environment = _environment(now)
    template = environment.from_string(_counting(environment.parse(source)))
    template.globals = dict(template.globals)  # Each rendering copies them, and a chain is slow.

    def render(*variables: Mapping[str, Any], **keywords: Any) -> str:
        keywords[_LEFT] = [MAX_STEPS + 10 * len(keywords.get("messages", ())) ** 2]
        return template.render(*variables, **keywords)

    return render


def _environment(now: datetime) -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters.update(tojson=_to_json, _looped=_looped, _stored=_stored)
    environment.globals.update(raise_exception=_refuse, strftime_now=now.strftime)
    return environment
