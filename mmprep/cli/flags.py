"""Settings classes as command-line flags, so that each name, type and default is written once."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial, wraps
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
import typer
from typer.core import TyperCommand

from mmprep.settings import Settings, flag

Command = Callable[..., None]

_SECTIONS = {
    "subset": "Hub and saved datasets",
    "media_root": "Finding media",
    "format": "Reading records",
    "fraction": "Selecting and replacing",
    "min_pixels": "Media budgets",
    "template": "Templates and targets",
    "preset": "Composed models",
    "box_format": "Boxes and points",
    "image_as_video": "Video",
    "generate": "Generation data",
    "model": "Options",
    "workers": "Running",
    "plan": "Running",
}
"""Each heading of the help, by the first of the fields that it gathers."""


class Sectioned(TyperCommand):
    """Typer groups flags only with rich, which takes longer to import than all the rest."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                panel = getattr(parameter, "rich_help_panel", None)
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections.setdefault(panel or usual, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def with_flags(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Replace each parameter whose type is a `Settings` class by one flag for each field."""
    return partial(_with_flags, without=without)


def _with_flags(command: Command, without: Collection[str]) -> Command:
    plain, groups, flags = [], {}, list[inspect.Parameter]()
    for name, parameter in inspect.signature(command).parameters.items():
        kind = parameter.annotation
        if isinstance(kind, type) and issubclass(kind, Settings):
            groups[name] = kind
            shown = (parameter for parameter in _flags(kind) if parameter.name not in without)
            flags += sorted(shown, key=lambda f: f.default is not inspect.Parameter.empty)
        else:
            plain.append(parameter)

    @wraps(command)
    def run(**values: Any) -> None:
        given = {name: value for name, value in values.items() if value is not None}
        settings = {name: kind.pick(given) for name, kind in groups.items()}
        command(**{parameter.name: values[parameter.name] for parameter in plain}, **settings)

    run.__signature__ = inspect.Signature(plain + flags)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in plain + flags}
    return run


def _flags(kind: type[Settings]) -> Iterator[inspect.Parameter]:
    section = None
    for field in msgspec.structs.fields(kind):
        section = _SECTIONS.get(field.name, section)
        name, value_type = flag(field.name), _bare(field.type)
        default = inspect.Parameter.empty if field.required else field.default
        if default is True:
            name = f"{name}/--no-{name[2:]}"
        elif default == ():
            default = None
        description = get_args(field.type)[-1].description
        option = typer.Option(name, help=description, rich_help_panel=section)
        yield inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[value_type, option],
        )


def _bare(hint: Any) -> Any:
    """The type as Typer knows it, without constraints or None. The settings check those."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is None or origin is Literal:
        return hint
    inner = _bare(next(argument for argument in arguments if argument is not NoneType))
    return list[inner] if origin is tuple else inner  # type: ignore[valid-type]
