"""Prints the manual's page of commands, from the same source as `--help`."""

import re
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import typer

from mmprep.cli.app import app
from mmprep.cli.flags import RUNNING, sections_of

HEAD = """# Commands

<!-- `make schema` writes this page from the commands' own help. -->

Each flag of a stage is also a key of a [recipe](recipes.md) and a keyword of
[`mmprep.api`](python.md#the-commands-as-functions), with `_` for `-`. Every command takes `--help`.
`mmprep --version` prints the version, and `--install-completion` or `--show-completion`
[sets up your shell](runs.md#completion).
"""
DETAILS = {
    "ingest": "[input files](inputs.md) and [records](records.md)",
    "encode": "[models](models.md), [templates](templates.md) and [media](media.md)",
    "precompute": "[precomputed shards](python.md#precomputed-shards)",
    "pack": "[packing](packing.md)",
    "run": "[recipes](recipes.md)",
    **{name: f"[{name}](runs.md#{name})" for name in ("inspect", "verify", "export")},
}


def prose(text: str) -> str:
    """With flags, tags and braces as code, which Markdown would otherwise take for its own."""
    code = r"--[a-z][\w-]*\w|'[{][^']*'|<img [^>]*>|<[^<> ]+>|(?<!\S)\*(?!\S)"
    return re.sub(code, r"`\g<0>`", " ".join(text.split())).replace("|", r"\|")


def row(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"| `{parameter.name.upper()}` | {prose(parameter.help)} | |"
    names = ", ".join(f"`{name}`" for name in parameter.opts + parameter.secondary_opts)
    meaning = prose(parameter.help)
    if get_origin(kind := parameter.type_descriptor.annotation) is Literal:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(kind))}."
    default = "Required" if parameter.required else parameter.default
    if default is True:
        default = "On"
    elif default is None or default is False or default == "" or callable(default):
        default = ""
    elif not parameter.required:
        default = f"`{default:g}`" if isinstance(default, float) else f"`{default}`"
    return f"| {names} | {meaning} | {default} |"


def table(rows: list[str]) -> str:
    return "\n".join(["| Flag | Meaning | Default |", "|---|---|---|", *rows])


def blocks() -> Iterator[str]:
    shared: dict[str, list[str]] = {}
    for name, command in typer.main.get_command(app).commands.items():
        details = f" See {DETAILS[name]}." if name in DETAILS else ""
        yield f"## {name}\n\n{prose(command.help)}{details}"
        sections = sections_of(command.params)
        for parameter in sections.pop(RUNNING, ()):
            shared.setdefault(row(parameter), []).append(name)
        if first := sections.pop("Arguments") + sections.pop("Options"):
            yield table(list(map(row, first)))
        for title, parameters in sections.items():
            yield f"### {title}\n\n{table(list(map(row, parameters)))}"
    yield f"## {RUNNING}\n\nThese do not change the output. See [runs](runs.md)."
    rows = (f"{line} {', '.join(f'`{n}`' for n in names)} |" for line, names in shared.items())
    yield "\n".join(["| Flag | Meaning | Default | For |", "|---|---|---|---|", *rows])


def page() -> str:
    return "\n\n".join([HEAD.rstrip(), *blocks()]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
