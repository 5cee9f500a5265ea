"""Settings classes as command-line flags, so that each name, type and default is written once."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial, wraps
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
import typer
from typer.core import TyperCommand

from mmprep.settings import Settings, flag

Command = Callable[..., None]

RUNNING = "Running"
_USUAL = {
    "IngestSettings": ("media_root", "column", "user", "limit"),
    "EncodeSettings": ("model", "max_pixels", "max_tiles", "fps", "max_frames", "store", "limit"),
    "PackSettings": ("seq_len", "overlong", "validation", "media"),
}
"""What most users need, which the help shows first."""
_SECTIONS = {
    "IngestSettings": {
        "subset": "Hub and saved datasets",
        "media_root": "Finding media",
        "format": "Reading records",
        "user": "Prompts and boxes",
        "delimiter": "Reading files",
        "fraction": "Selecting and replacing",
    },
    "EncodeSettings": {
        "min_pixels": "Pixels and tiles",
        "frame_sampling": "Video",
        "max_windows": "Sound",
        "template": "Templates and targets",
        "processor_arg": "For some models",
        "targets": "Templates and targets",
        "preset": "Composed models",
        "box_format": "Boxes and points",
        "image_as_video": "Video",
        "generate": "Generation data",
        "model": "Options",
    },
    "PackSettings": {
        "align": "Rows",
        "token_budget": "Mixture",
        "validation": "Validation",
        "exclude_ids": "Leaving samples out",
        "loss_weight": "Mixture",
        "media": "Shards",
    },
    "RunOptions": {"workers": RUNNING},
    "ArrayStep": {"plan": RUNNING},
}
"""The other headings of the help, each by the first of the fields that it gathers."""


def sections_of(parameters: Iterable[Any]) -> dict[str, list[Any]]:
    """A command's arguments and flags, under their headings."""
    sections: dict[str, list[Any]] = {"Arguments": [], "Options": []}
    for parameter in parameters:
        usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
        title = getattr(parameter, "rich_help_panel", None) or usual
        sections.setdefault(title, []).append(parameter)
    return sections


class Sectioned(TyperCommand):
    """Typer groups flags only with rich, which takes longer to import than all the rest."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, parameters in sections_of(self.get_params(ctx)).items():
            with formatter.section(title):
                formatter.write_dl([parameter.get_help_record(ctx) for parameter in parameters])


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
    section, usual = None, _USUAL.get(kind.__name__, ())
    for field in msgspec.structs.fields(kind):
        section = _SECTIONS.get(kind.__name__, {}).get(field.name, section)
        name, value_type = flag(field.name), _bare(field.type)
        default = inspect.Parameter.empty if field.required else field.default
        if default is True:
            name = f"{name}/--no-{name[2:]}"
        elif default == ():
            default = None
        description = get_args(field.type)[-1].description
        panel = None if field.name in usual else section
        option = typer.Option(name, help=description, rich_help_panel=panel)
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
