"""Prints mmprep/keywords.py. Type checkers cannot derive keywords from the settings classes."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec.structs import fields

from mmprep.encode.settings import EncodeSettings
from mmprep.ingest.settings import IngestSettings
from mmprep.jobs.options import RunOptions
from mmprep.pack.settings import PackSettings
from mmprep.precompute.settings import PrecomputeSettings
from mmprep.settings import marks

HEAD = '''"""The keywords of `mmprep.api`, for type checkers. `make schema` writes this file."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Required, TypedDict

Path = str | os.PathLike[str]
'''


def spelled(hint: Any, text: str = "str") -> str:
    """A type as source code, with `text` in place of `str`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return spelled(arguments[0], text)
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin in (Union, UnionType):
        return " | ".join(spelled(argument, text) for argument in arguments)
    if origin is tuple:
        item = spelled(arguments[0], text)
        return f"{item} | " * (item == text) + f"Sequence[{item}]"
    if origin:
        return f"{origin.__name__}[{', '.join(map(spelled, arguments))}]"
    return {NoneType: "None", str: text}.get(hint) or hint.__name__


def source() -> str:
    lines = [HEAD]
    for name, kind, base in (
        ("Run", RunOptions, "TypedDict"),
        ("Ingest", IngestSettings, "RunKeywords"),
        ("Encode", EncodeSettings, "RunKeywords"),
        ("Precompute", PrecomputeSettings, "RunKeywords"),
        ("Pack", PackSettings, "RunKeywords"),
    ):
        lines.append(f"\nclass {name}Keywords({base}, total=False):")
        for field in fields(kind):
            marked = marks(field)
            hint = spelled(field.type, "Path" if marked.get("path") else "str")
            if "also" in marked:
                hint = f"{spelled(marked['also'])} | {hint}"
            lines.append(f"    {field.name}: {f'Required[{hint}]' if field.required else hint}")
    return "\n".join(lines)


if __name__ == "__main__":
    print(source())
