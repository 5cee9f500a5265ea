"""A recipe's keys, the settings that each one sets, and which datasets inherit them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from mmprep.encode.settings import EncodeSettings
from mmprep.errors import SettingsError
from mmprep.ingest.settings import IngestSettings
from mmprep.jobs.options import RunOptions
from mmprep.pack.mixture import MAX_WEIGHT
from mmprep.pack.settings import PackSettings
from mmprep.precompute.settings import PrecomputeSettings
from mmprep.recipe.yaml_file import expand
from mmprep.sample import MAX_LOSS_WEIGHT
from mmprep.settings import Inapplicable, Settings, refuse_unknown


class RecipeSettings(Settings, frozen=True, kw_only=True):
    output: Annotated[
        str, Meta(min_length=1, description="The folder for datasets/NAME/... and shards/.")
    ]
    datasets: Annotated[
        dict[str, dict[str, Any]],
        Meta(min_length=1, description="Each dataset's name, and under it its own settings."),
    ]


class DatasetSettings(Settings, frozen=True, kw_only=True):
    files: Annotated[
        tuple[str, ...],
        Meta(
            min_length=1,
            description="What `mmprep ingest` would be given, or InternVL's or LLaMA-Factory's "
            "list of datasets.",
        ),
    ]
    weight: Annotated[
        float,
        Meta(
            ge=0,
            le=MAX_WEIGHT,
            description="How often each sample is used; with token_budget, this dataset's share.",
        ),
    ] = 1.0
    held_out: Annotated[
        bool, Meta(description="Put this dataset into the validation shards, whole and once.")
    ] = False
    validation: Annotated[
        Annotated[float, Meta(ge=0, lt=1)] | None,
        Meta(description="The share of this dataset to hold out, in place of the recipe's."),
    ] = None
    validation_by: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="The field that groups its samples for that, in place of the recipe's."),
    ] = None
    exclude_ids: Annotated[
        tuple[str, ...], Meta(description="Files of ids to leave out of this dataset.")
    ] = ()
    loss_weight: Annotated[
        float,
        Meta(
            gt=0, le=MAX_LOSS_WEIGHT, description="Multiplies the loss of this dataset's targets."
        ),
    ] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.held_out and self.weight not in (0, 1):
            raise SettingsError("it is held out, whole and once; remove its weight")


class KeyTarget(NamedTuple):
    kind: type[Settings]
    field: msgspec.structs.FieldInfo

    def takes(self, value: object) -> bool:
        try:
            msgspec.convert(value, self.field.type)
        except msgspec.ValidationError:
            return False
        return True


Keys = dict[str, list[KeyTarget]]
Values = dict[type[Settings], dict[str, Any]]
"""By class and field. None stands for the field's default."""

_STAGES: dict[type[Settings], str] = {
    IngestSettings: "ingest",
    EncodeSettings: "encode",
    PrecomputeSettings: "precompute",
    PackSettings: "pack",
}


_INGEST_ONLY = ("where",)
"""Keys that were `ingest`'s before `pack` had such a setting, and whose values would fit both."""


def _keys(*kinds: type[Settings]) -> Keys:
    """A name that stages share is a key for them all, and as STAGE_NAME a key for one."""
    uses = Counter(name for kind in _STAGES for name in kind.__struct_fields__)
    keys: Keys = {}
    for kind in kinds:
        for field in msgspec.structs.fields(kind):
            if kind is IngestSettings or field.name not in _INGEST_ONLY:
                keys.setdefault(field.name, []).append(KeyTarget(kind, field))
            if kind in _STAGES and uses[field.name] > 1:
                keys[f"{_STAGES[kind]}_{field.name}"] = [KeyTarget(kind, field)]
    return keys


TOP_LEVEL = _keys(
    RecipeSettings, IngestSettings, EncodeSettings, PrecomputeSettings, PackSettings, RunOptions
)
PER_DATASET = _keys(DatasetSettings, IngestSettings, EncodeSettings)


def assign(mapping: object, keys: Keys) -> Values:
    """Each value goes to those of its key's settings that can take it."""
    if not isinstance(mapping, dict):
        raise SettingsError("expected `key: value` lines")
    values: Values = {target.kind: {} for targets in keys.values() for target in targets}
    given = _spelled(mapping, keys)
    for key in sorted(given, key=lambda key: key != keys[key][0].field.name):  # STAGE_NAME wins.
        targets = keys[key]
        value = expand(key, given[key], [target.field.type for target in targets])
        fitting = [target for target in targets if value is None or target.takes(value)]
        for target in fitting or targets:  # If none fits, the settings say what is wrong.
            once = [value]
            listed = value is not None and not target.takes(value) and target.takes(once)
            values[target.kind][target.field.name] = once if listed else value
    return values


def _spelled(mapping: Mapping[object, object], keys: Keys) -> dict[str, object]:
    """With dashes in keys read as underscores."""
    given: dict[str, object] = {}
    for written, value in mapping.items():
        if (key := str(written).replace("-", "_")) in given:
            raise SettingsError(f"{key!r} is given twice, once with dashes; remove one")
        if key not in keys and key in TOP_LEVEL | PER_DATASET:
            place = "to the top level" if key in TOP_LEVEL else "under a dataset"
            raise SettingsError(f"{key!r} does not belong here; move it {place}")
        if value is None and key.partition(":")[0] in keys.keys() - {key}:
            raise SettingsError(f"{written!r} needs a space after its colon")
        given[key] = value
    refuse_unknown(given, keys)
    return given


S = TypeVar("S", bound=Settings)


class Inheritance:
    """For one stage, the top-level settings for which each dataset has no use."""

    def __init__(self, datasets: Iterable[str]) -> None:
        self._refusals = {name: dict[str, str]() for name in datasets}

    def applicable(
        self, dataset: str, settings: S, inherited: Collection[str], inapplicable: Inapplicable
    ) -> S:
        """Without the inherited settings that do not apply. The stage refuses a dataset's own."""
        unused = settings.refusals({n: inapplicable[n] for n in inapplicable if n in inherited})
        self._refusals[dataset] |= unused
        return settings.without(unused)

    def require_used(self) -> None:
        """A key that serves no dataset is a mistake."""
        first, *others = self._refusals.values()
        for name, message in first.items():
            if all(name in refusals for refusals in others):
                raise SettingsError(message)
