"""A recipe's text: YAML first, then variables in its values, so that they cannot add keys."""

import os
import re
from typing import Any

import msgspec
import yaml

from mmprep.errors import SettingsError
from mmprep.ingest.readers.bounded_yaml import BoundedLoader

PROMPTS = frozenset(("system", "user", "assistant"))
"""In these, `${price}` is a dollar sign and a column, unless it is the whole value."""
VARIABLE = re.compile(r"\$\$\{|\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^{}]*))?\}")
_EXPONENT = re.compile(r"\d+(\.\d*)?[eE][-+]?\d+")
"""PyYAML leaves most such numbers as text."""


class _Loader(BoundedLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """PyYAML would read `1:3` and `0:0.1` as numbers in base 60."""
        if node.tag.endswith((":int", ":float")) and ":" in node.value:
            return node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep only the last of two datasets with one name."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(
                        f"{key.value!r} appears again on line {key.start_mark.line + 1}"
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse(data: bytes) -> object:
    try:
        return yaml.load(data, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        hint = "; within [ ], a variable needs quotes" if re.search(rb"[\[,] *\$\{", data) else ""
        raise SettingsError(f"not valid YAML: {' '.join(str(error).split())}{hint}") from None


def expand(key: str, value: object, hints: list[Any]) -> object:
    """A value that held a variable becomes a number or a switch if one of `hints` is such a type,
    and None if nothing is left of it.

    >>> expand("seq_len", "${NOT_SET_:-4096}", [int]), expand("files", ["$${A} $5"], [])
    (4096, ['${A} $5'])
    """
    if isinstance(value, list):
        items = (expand(key, item, hints) if isinstance(item, str) else item for item in value)
        return [
            new for old, new in zip(value, items, strict=True) if new is not None or old is None
        ]
    if isinstance(value, dict) and key != "datasets":
        return {name: expand(key, item, []) for name, item in value.items()}
    if not isinstance(value, str) or not (VARIABLE.search(value) or _EXPONENT.fullmatch(value)):
        return value
    if key in PROMPTS and not VARIABLE.fullmatch(value.replace("$${", "${", 1)):
        return value
    text = VARIABLE.sub(lambda match: _value_of(key, match), value)
    for hint in hints if text else ():
        try:
            return msgspec.convert(text, hint, strict=False)
        except msgspec.ValidationError:
            continue
    return text or None


def _value_of(key: str, match: re.Match[str]) -> str:
    name, default = match.groups()
    if name is None:
        return "${"
    if (value := os.environ.get(name) or default) is None:
        raise SettingsError(
            f"{key!r} needs the environment variable {name}, which is not set or is empty. Set it, "
            f"give a default as in ${{{name}:-default}}, or write $${{{name}}} for the text itself"
        )
    return value
