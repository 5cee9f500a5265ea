"""An encoded document, and what is left of it after a cut."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from mmprep.format.meta import IGNORE, MediaItem, Span, TurnSpans
from mmprep.format.records import Record, read_record
from mmprep.pack.budgets import Measure

Ranges = list[tuple[int, int]]
"""Start and stop of each stretch of tokens that stays, ascending."""


@dataclass(frozen=True)
class StoredDocument:
    """An encoded document, of which only the head has been read."""

    path: str
    offset: int
    record: Record
    tokens: dict[str, NDArray[np.int32]]

    @classmethod
    def read(cls, path: str, offset: int, head_size: int) -> Self:
        return cls(path, offset, *read_record(path, offset, head_size))

    @property
    def length(self) -> int:
        return len(self.tokens["input_ids"])

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.tokens["labels"] != IGNORE))

    @property
    def turns(self) -> list[TurnSpans]:
        return self.record.meta.documents[0].turns

    @property
    def media(self) -> list[MediaItem]:
        return self.record.meta.media

    def measures(self, ranges: Ranges) -> dict[Measure, int]:
        """What these tokens would take of each budget."""
        media = self._media_in(ranges)
        return {
            "length": sum(stop - start for start, stop in ranges),
            "documents": 1,
            "media_items": len(media),
            "vision_patches": sum(item.cost for item in media if item.kind in ("image", "video")),
        }

    def cut(self, ranges: Ranges) -> Self:
        """Only these tokens, as if the others had never been encoded."""
        kept = np.concatenate([np.arange(*extent) for extent in ranges])
        tokens = {name: values[..., kept] for name, values in self.tokens.items()}
        tokens["labels"][0] = IGNORE
        if (positions := tokens.get("mrope_position_ids")) is not None:
            cursor = 0
            for piece in np.split(positions, np.flatnonzero(np.diff(kept) > 1) + 1, axis=1):
                piece += cursor - piece.min()
                cursor = piece.max() + 1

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
        document = structs.replace(self.record.meta.documents[0], turns=turns)
        meta = structs.replace(self.record.meta, documents=[document], media=media)
        return replace(self, record=replace(self.record, meta=meta), tokens=tokens)

    def _media_in(self, ranges: Ranges) -> list[MediaItem]:
        """An item that has no tokens belongs to the document as a whole."""
        return [
            item
            for item in self.media
            if not item.block[2] or any(start <= item.block[1] < stop for start, stop in ranges)
        ]
