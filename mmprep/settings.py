"""The base of every set of settings. Flags and recipe keys are both derived from its fields."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self, get_args

import msgspec

from mmprep.errors import SettingsError

Inapplicable = dict[str, str]
"""Settings that would have no effect, each with what it does not apply to."""

PATH = msgspec.Meta(extra={"path": True})
"""Marks text that may name a file or folder, which Python may then give as a `Path`."""


def also(form: object) -> msgspec.Meta:
    """Marks a further type that a setting's class converts for itself."""
    return msgspec.Meta(extra={"also": form})


def marks(field: msgspec.structs.FieldInfo) -> dict[str, Any]:
    """What `PATH` and `also` say of a setting."""
    extras = (meta.extra or {} for meta in get_args(field.type)[1:])
    return {name: value for extra in extras for name, value in extra.items()}


def flag(name: str) -> str:
    """A setting as the command line spells it.

    >>> flag("seq_len")
    '--seq-len'
    """
    return "--" + name.replace("_", "-")


def suggest(name: str, valid: Collection[str]) -> str:
    """The end of an error message about an unknown name.

    >>> suggest("seqlen", ["seq_len", "align"])
    "did you mean 'seq_len'?"
    """
    near = difflib.get_close_matches(name, valid, n=1, cutoff=0.5)
    return f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(sorted(valid))}"


def refuse_unknown(keys: Iterable[str], valid: Collection[str]) -> None:
    for key in keys:
        if key not in valid:
            raise SettingsError(f"unknown key {key!r}; {suggest(key, valid)}")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Frozen, typed values, checked whether they come from flags, a recipe or Python.

    Annotate each field with `msgspec.Meta`: its description is the flag's help text.
    """

    def __post_init__(self) -> None:
        for field in msgspec.structs.fields(self):
            value = getattr(self, field.name)
            if field.default == () and isinstance(value, str):
                value = [value]  # A repeatable setting, given once.
            try:
                checked = msgspec.convert(value, field.type)
            except msgspec.ValidationError as error:
                raise SettingsError(f"{flag(field.name)} cannot be {value!r}: {error}") from None
            msgspec.structs.force_setattr(self, field.name, checked)

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """From those of `values` that are this class's fields."""
        for field in msgspec.structs.fields(cls):
            if field.required and field.name not in values:
                raise SettingsError(f"{field.name!r} is missing; add it")
        return cls(**{name: values[name] for name in cls.__struct_fields__ if name in values})

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**msgspec.structs.asdict(self), **changes})

    def without(self, names: Iterable[str]) -> Self:
        """With these settings at their defaults."""
        defaults = self.defaults()
        return self.replace(**{name: defaults[name] for name in names})

    def refusals(self, inapplicable: Inapplicable) -> dict[str, str]:
        """A message for each of these settings that is given."""
        defaults, messages = self.defaults(), {}
        for name, what in inapplicable.items():
            if getattr(self, name) != defaults[name]:
                spelled = flag(f"no_{name}" if defaults[name] is True else name)
                messages[name] = f"{spelled} does not apply to {what}"
        return messages

    def refuse(self, inapplicable: Inapplicable) -> None:
        for message in self.refusals(inapplicable).values():
            raise SettingsError(message)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        fields = msgspec.structs.fields(cls)
        return {field.name: field.default for field in fields if not field.required}

    @classmethod
    def saved_defaults(cls) -> dict[str, Any]:
        return as_saved(cls.defaults())

    def saved(self) -> dict[str, Any]:
        return as_saved(self)


def as_saved(values: object) -> dict[str, Any]:
    """The values as they read back from a manifest."""
    return msgspec.json.decode(msgspec.json.encode(values), type=dict[str, Any])
