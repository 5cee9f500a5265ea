"""An encoded document, and what is left of it after a cut."""

from dataclasses import replace
from itertools import pairwise
from typing import Self

import numpy as np
from msgspec import structs

from mmprep.format.dense import length_of
from mmprep.format.meta import IGNORE, MediaItem, Span, TurnSpans, vision_patches
from mmprep.format.model import ModelInfo
from mmprep.format.records import Record
from mmprep.pack.budgets import Measure

Ranges = list[tuple[int, int]]
"""Start and stop of each stretch of tokens that stays, ascending."""


class StoredDocument(Record):
    """An encoded document, of which only the head has been read."""

    @property
    def length(self) -> int:
        return length_of(self.tokens)

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.tokens["labels"] != IGNORE))

    @property
    def turns(self) -> list[TurnSpans]:
        return self.meta.documents[0].turns

    @property
    def media(self) -> list[MediaItem]:
        return self.meta.media

    def measures(self, ranges: Ranges) -> dict[Measure, int]:
        """What these tokens would take of each budget."""
        media = self._media_in(ranges)
        return {
            "length": sum(stop - start for start, stop in ranges),
            "documents": 1,
            "media_items": len(media),
            "vision_patches": vision_patches(media),
            "media_cost": sum(item.cost for item in media),
        }

    def cut(self, ranges: Ranges, model: ModelInfo) -> Self:
        """Only these tokens, as if the others had never been encoded."""
        kept = np.concatenate([np.arange(*extent) for extent in ranges])
        tokens = {name: values[..., kept] for name, values in self.tokens.items()}
        tokens["labels"][0] = IGNORE
        for array in model.document_arrays:
            if array.padding is not None:
                continue
            # Each piece goes on where the one before it did.
            whole = self.tokens[array.name]
            firsts = np.flatnonzero(np.diff(kept, prepend=-2) > 1)
            cursor = whole.min()
            for first, stop in pairwise([*firsts, len(kept)]):
                shift = cursor - whole[..., kept[first]].min()
                tokens[array.name][..., first:stop] += shift
                cursor = whole[..., min(kept[stop - 1] + 1, self.length - 1)].min() + shift

        def moved(start: int, length: int) -> Span:
            first, stop = np.searchsorted(kept, [start, start + length]).tolist()
            return first, stop - first

        turns = [
            structs.replace(
                turn,
                span=span,
                content=moved(*turn.content),
                end_marker=moved(*turn.end_marker),
            )
            for turn in self.turns
            if (span := moved(*turn.span))[1]
        ]
        media = [
            structs.replace(
                item,
                spans=[(0, *moved(start, length)) for _, start, length in item.spans],
                block=(0, *moved(*item.block[1:])),
            )
            for item in self._media_in(ranges)
        ]
        document = structs.replace(self.meta.documents[0], turns=turns, reference_logprob=None)
        meta = structs.replace(self.meta, documents=[document], media=media)
        return replace(self, meta=meta, tokens=tokens)

    def _media_in(self, ranges: Ranges) -> list[MediaItem]:
        """An item that has no tokens belongs to the document as a whole."""
        return [
            item
            for item in self.media
            if not item.block[2] or any(start <= item.block[1] < stop for start, stop in ranges)
        ]
