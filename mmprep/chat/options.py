"""Reading the tools and template arguments that are given for a whole dataset."""

from collections.abc import Iterable
from typing import Any

import msgspec

from mmprep import storage
from mmprep.errors import SettingsError


def template_arguments(given: Iterable[str], flag: str = "--template-arg") -> dict[str, Any]:
    """A value is JSON, or else text. Python's spelling of the three constants is taken too.

    >>> template_arguments(["enable_thinking=False", "effort=low", 'year="2024"'])
    {'enable_thinking': False, 'effort': 'low', 'year': '2024'}
    """
    arguments, constants = {}, {"True": "true", "False": "false", "None": "null"}
    for pair in given:
        name, equals, value = pair.partition("=")
        if not (equals and name.isidentifier()):
            raise SettingsError(f"{flag} {pair} is not NAME=VALUE; write it so")
        try:
            arguments[name] = msgspec.json.decode(constants.get(value, value))
        except msgspec.DecodeError:
            arguments[name] = value
    return arguments


def is_inline(tools: str) -> bool:
    return tools.lstrip().startswith(("[", "{"))


def read_tools(given: str) -> list[dict[str, Any]]:
    """From JSON, or from a file of it."""
    if not is_inline(given) and storage.file_size(given) is None:
        raise SettingsError(f"--tools {given} is not a file; give a JSON list of tools, or a file")
    try:
        text = given if is_inline(given) else storage.read(given).decode("utf-8-sig")
        tools = msgspec.json.decode(text, type=list[dict[str, Any]])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SettingsError(
            f"--tools {given[:200]} is no JSON list of tool definitions ({error}); mend it"
        ) from None
    return tools
