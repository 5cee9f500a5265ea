"""An encoded item in the form that the media store keeps, and what of its sample it depends on."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import combinations
from typing import Any, Self

import numpy as np
from msgspec import Struct

from mmprep.format.compact import Steps
from mmprep.format.item_measures import ItemMeasures
from mmprep.format.meta import MediaItem
from mmprep.media.orientation import Orientation
from mmprep.models.parts.base import Context, EncodedMedia

_ASPECTS = {"images": "counts", "videos": "counts", "prompts": "prompts", "seed": "seed"}
"""The fields of a `Context` that differ between samples, in groups."""


@dataclass(frozen=True)
class StoredMedia(EncodedMedia):
    """Its tensors are in the store."""

    _: KW_ONLY
    item: MediaItem
    """With its members and any recipe, but no place in a document."""
    nbytes: int
    """Of its tensors when they were decoded."""

    @property
    def decoded_bytes(self) -> int:
        return self.nbytes


class ItemRecord(Struct, array_like=True):
    """All that a document needs of an item, so that it can be tokenised without decoding."""

    item: MediaItem
    nbytes: int
    prompt: str
    runs: list[int]
    facts: dict[str, Any]
    positions: list[tuple[str, tuple[int, ...], bytes]] | None
    plan: dict[str, list[Steps]] | None
    orientation: Orientation
    shapes: dict[str, tuple[int, ...]]
    token_values: dict[str, dict[int, int]]
    sound: "ItemRecord | None"
    measures: ItemMeasures | None = None
    """A video's own sound has none."""

    @classmethod
    def of(cls, encoded: EncodedMedia, item: MediaItem, sound: "ItemRecord | None") -> Self:
        runs = encoded.positions
        return cls(
            item,
            encoded.decoded_bytes,
            encoded.prompt,
            encoded.runs,
            encoded.facts,
            None if runs is None else [(run.dtype.str, run.shape, run.tobytes()) for run in runs],
            dict(encoded.plan) if isinstance(encoded.plan, Mapping) else None,
            encoded.orientation,
            dict(encoded.shapes),
            {name: dict(values) for name, values in encoded.token_values.items()},
            sound,
        )

    def restored(self) -> StoredMedia:
        runs = self.positions
        return StoredMedia(
            *(self.prompt, self.runs, {}, self.item.cost, self.facts),
            None if runs is None else [np.frombuffer(b, t).reshape(s) for t, s, b in runs],
            self.plan,
            orientation=self.orientation,
            shapes=self.shapes,
            token_values=self.token_values,
            sound=self.sound.restored() if self.sound else None,
            item=self.item,
            nbytes=self.nbytes,
        )


class _WatchedContext(Context):
    """Notes which aspects a part asks for. Most parts ask for none, and so share their work."""

    asked: set[str]

    def __getattribute__(self, name: str) -> Any:
        if name in _ASPECTS:
            self.asked.add(_ASPECTS[name])
        return super().__getattribute__(name)


class _WatchedDraws(random.Random):
    """A rule for frames is handed this whether or not it draws."""

    asked: set[str]

    def random(self) -> float:
        self.asked.add("seed")
        return super().random()

    def getrandbits(self, k: int) -> int:
        self.asked.add("seed")
        return super().getrandbits(k)


def watching(
    contexts: Sequence[Context], notes: set[str]
) -> tuple[list[Context], Callable[[], object]]:
    """Contexts for the parts to be given, and a function that tells what they have read of them."""
    asked, watched = set[str](), list[Context]()
    for context in contexts:
        values = {field.name: getattr(context, field.name) for field in fields(context)}
        values["notes"] = notes
        watched.append(watcher := _WatchedContext(**values))
        draws = _WatchedDraws(context.seed)
        draws.asked = asked
        vars(watcher).update(asked=asked, draw=draws)
    return watched, lambda: _variant(contexts, sorted(asked))


def variants(contexts: Sequence[Context]) -> Iterator[object]:
    """All that the function of `watching` could give."""
    aspects = sorted(set(_ASPECTS.values()))
    for count in range(len(aspects) + 1):
        for chosen in combinations(aspects, count):
            yield _variant(contexts, chosen)


def _variant(contexts: Sequence[Context], aspects: Sequence[str]) -> object:
    names = [name for name, aspect in _ASPECTS.items() if aspect in aspects]
    return [{name: getattr(context, name) for name in names} for context in contexts]
