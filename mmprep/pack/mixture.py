"""The encoded folders to pack, with their weights, names and settings of their own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any, Self

from msgspec import UNSET, UnsetType

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import EncodeManifest, ReferenceModel, read_manifest, require_whole
from mmprep.format.model import ModelInfo
from mmprep.format.roles import PAIR, PLAIN, PROMPT, describe_roles, go_together
from mmprep.sample import MAX_LOSS_WEIGHT
from mmprep.settings import suggest

MAX_WEIGHT = 10_000
NAME = r"\w[\w.-]*"

_MUST_AGREE = {
    "added_tokens": "added tokens",
    "tokenizer": "tokenizers",
    "pad_id": "pad tokens",
    "mrope": "kinds of positions",
    "media": "tensor layouts",
    "token_arrays": "per-token arrays",
    "generation": "text encoders or --generate",
}


@dataclass(frozen=True)
class Input:
    folder: str
    weight: float
    """How often each sample is used, or else this folder's share of `--token-budget`."""
    manifest: EncodeManifest
    name: str = ""
    """What evaluation calls it. Without one, it is named after its folder."""
    held_out: bool = False
    """Whether it goes into the validation shards, whole and once."""
    exclude_ids: Sequence[str] = ()
    """Files of ids to leave out, beside those of `--exclude-ids`."""
    validation: float | None = None
    validation_by: str | None = None
    """These two replace the settings of the same names, for this input."""
    loss_weight: float = 1.0
    """Multiplies the loss of its targets."""

    def __post_init__(self) -> None:
        if not 0 < self.loss_weight <= MAX_LOSS_WEIGHT:
            raise SettingsError(
                f"{self.folder} has the loss weight {self.loss_weight}; give one above 0, up to "
                f"{MAX_LOSS_WEIGHT:,}"
            )
        if self.loss_weight != 1 and self.manifest.model.generation:
            raise SettingsError(f"{self.folder} is generation data; remove its loss weight")
        if isinstance(self.exclude_ids, str):
            object.__setattr__(self, "exclude_ids", (self.exclude_ids,))
        if self.name and not re.fullmatch(NAME, self.name):
            raise SettingsError(f"{self.name!r} is no name; use letters, digits, '.', '-' and '_'")
        if not 0 <= (self.validation or 0) < 1:
            raise SettingsError(
                f"{self.folder} has the validation share {self.validation}; give one from 0 to "
                "below 1, or make it a held-out set"
            )
        if self.held_out and self.weight not in (0, 1):
            raise SettingsError(f"{self.folder} is held out, whole and once; remove its weight")

    @classmethod
    def open(cls, folder: str, weight: float = 1.0, **fields: Any) -> Self:
        """`fields` are those after `manifest`."""
        if not 0 <= weight <= MAX_WEIGHT:
            raise SettingsError(
                f"{folder} has the weight {weight}; give one from 0 to {MAX_WEIGHT:,}"
            )
        manifest = read_manifest(folder, EncodeManifest)
        require_whole(folder, manifest)
        return cls(storage.absolute(folder), weight, manifest, **fields)

    @classmethod
    def parse(cls, text: str, **fields: Any) -> Self:
        """From [NAME=]DIR[:WEIGHT]."""
        name, rest = split_name(text)
        if name and not any(map(storage.is_folder, (text, text.rpartition(":")[0] or text))):
            text, fields = rest, {**fields, "name": name}
        folder, colon, weight = text.rpartition(":")
        if not colon or storage.is_folder(text):
            return cls.open(text, **fields)
        try:
            number = float(weight)
        except ValueError:
            raise SettingsError(f"{text} is no folder; write DIR, or DIR:WEIGHT") from None
        return cls.open(folder, number, **fields)


def split_name(text: str) -> tuple[str, str]:
    """
    >>> split_name("coco=runs/a=b"), split_name("runs/a=b")
    (('coco', 'runs/a=b'), ('', 'runs/a=b'))
    """
    match = re.fullmatch(f"({NAME})=(.+)", text)
    return (match[1], match[2]) if match else ("", text)


def named(inputs: Sequence[Input]) -> list[Input]:
    given = [source.name for source in inputs]
    if twice := next((name for name in given if name and given.count(name) > 1), None):
        raise SettingsError(f"two inputs are named {twice!r}; rename one")
    names = source_names([source.folder for source in inputs], given)
    return [replace(source, name=name) for source, name in zip(inputs, names, strict=True)]


def with_loss_weights(inputs: Sequence[Input], given: Sequence[str]) -> list[Input]:
    """`given` are NAME=WEIGHT, for inputs that have their names."""
    by_name = {source.name: source for source in inputs}
    for text in given:
        name, number = split_name(text)
        try:
            weight = float(number if name else "")
        except ValueError:
            raise SettingsError(f"--loss-weight {text} is not NAME=WEIGHT, as in web=0.5") from None
        if name not in by_name:
            raise SettingsError(f"--loss-weight {text} names no input; {suggest(name, by_name)}")
        if by_name[name].loss_weight != 1:
            raise SettingsError(f"{name} is given two loss weights; remove one")
        by_name[name] = replace(by_name[name], loss_weight=weight)
    return list(by_name.values())


def require_one_loss(inputs: Sequence[Input]) -> list[str]:
    """Prompts have no targets, so they and any other samples can be held out for each other.

    Datasets that each have pairs among their plain samples cannot be parted here, and get a remark.
    """
    used = [(source, source.manifest.document_roles()) for source in inputs if source.weight]
    trained = {role for source, roles in used if not source.held_out for role in roles}
    if go_together(trained) and go_together({r for _, roles in used for r in roles} - {PROMPT}):
        return []
    if all({*roles} == {PLAIN, *PAIR} for _, roles in used):
        return [
            "these shards mix preference pairs with plain samples, which the trainers refuse; "
            "unless your own loss tells them apart, ingest each kind by itself"
        ]
    held = "; ".join(f"{source.folder} holds {describe_roles(roles)}" for source, roles in used)
    raise SettingsError(
        f"no one loss serves these samples: {held}. Prepare and pack each kind by itself, or add "
        "--mix-roles if your own loss tells them apart"
    )


def reference_of(inputs: Sequence[Input]) -> ReferenceModel | UnsetType:
    """The model whose log-probabilities all preference documents have, if there is one."""
    judged = [source for source in inputs if source.weight and source.manifest.is_judged()]
    found = {r.digest: (s.folder, r.name) for s in judged if (r := s.manifest.reference)}
    if len(found) > 1:
        held = " and ".join(f"{folder} those of {name}" for folder, name in found.values())
        raise SettingsError(
            f"the stored log-probabilities are of different references: {held}; precompute both "
            "with one --model and --dtype"
        )
    references = [source.manifest.reference for source in judged]
    return references[0] if references and all(references) else UNSET


def source_names(folders: Sequence[str], given: Sequence[str]) -> list[str]:
    """Where none is given, after the folder.

    >>> source_names(["/d/coco/encoded", "/d/my docs", "/e/coco"], ["", "", ""])
    ['coco', 'my_docs', 'coco-2']
    """
    names = list(given)
    for number, folder in enumerate(folders):
        if not names[number]:
            last = folder.rstrip("/").removesuffix("/encoded").rpartition("/")[2]
            stem = re.sub(r"[^\w.-]+", "_", last).lstrip(".-") or "encoded"
            candidates = chain([stem], (f"{stem}-{n}" for n in count(2)))
            names[number] = next(name for name in candidates if name not in names)
    return names


def require_compatible(models: Sequence[tuple[str, ModelInfo]]) -> None:
    """Given each dataset's name and model. Budgets and templates may differ."""
    first_name, first = models[0]
    for name, other in models[1:]:
        if first.features != other.features:
            raise SettingsError(
                f"{first_name} and {name} do not hold the features of one model; run `mmprep "
                "precompute --features` on both, with one --model and --dtype, or on neither"
            )
        for field, what in _MUST_AGREE.items():
            if getattr(first, field) != getattr(other, field):
                raise SettingsError(
                    f"{first_name} (for {first.name}) and {name} (for {other.name}) have "
                    f"different {what}; encode both with one --model"
                    + " and the same --add-token"
                    * (field == "added_tokens")
                )
