"""The Jinja environment that transformers gives chat templates, without importing transformers."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

_OF_DICTS = frozenset(dir(dict))
_OF_LOOPS = frozenset({"first", "last", "index", "index0"})


class _GenerationTag(Extension):
    """Accepts `{% generation %}` blocks. Targets come from spans, so they change nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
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
    template = _environment(now).from_string(source)
    template.globals = dict(template.globals)  # Each rendering copies them, and a chain is slow.
    return template.render


def _environment(now: datetime) -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=now.strftime)
    return environment
