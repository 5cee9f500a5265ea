"""What a processor writes in place of each placeholder: its text, token types and positions."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmprep.chat.segments import Placeholder
from mmprep.format.manifest import digest
from mmprep.models.generic.processor import MARK, Decoded, Processor, Unsupported

Ids = NDArray[np.int64]


class Replacement(NamedTuple):
    """The first four are as in `EncodedMedia`."""

    prompt: str
    runs: list[int]
    positions: list[Ids] | None
    token_values: dict[str, dict[int, int]]


@dataclass(frozen=True)
class Dialogue:
    """How to ask one processor about items, and how to read its answer."""

    processor: Processor
    placeholders: Mapping[str, Placeholder] = field(default_factory=dict)
    """By kind. There are none for a model that holds no chat."""
    fillers: Mapping[str, int] = field(default_factory=dict)
    arrays: tuple[str, ...] = ()
    """Its outputs that have an entry for each token."""
    unneeded: frozenset[str] = frozenset()
    mrope: bool = False
    question: str = ""
    """What stands in for a record's, for a model that holds no chat. Empty if it takes none."""

    def digest(self, settings: str) -> str:
        return digest([settings, self.processor.arguments])

    def marked(self, items: Sequence[Decoded]) -> str:
        texts = [self.placeholders[item.kind].text for item in items]
        return MARK + "".join(text + MARK for text in texts)

    def media_of(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        of_text = {"input_ids", "attention_mask", *self.arrays} if "input_ids" in outputs else set()
        return {k: v for k, v in outputs.items() if k not in of_text and k not in self.unneeded}

    def written(self, item: Decoded) -> str:
        return self.marked([item]) if self.placeholders else self.question

    def in_rows(self, *items: Decoded) -> dict[str, Any]:
        """With a text for each."""
        texts = [self.written(item) for item in items] if self.placeholders or self.question else []
        rows = [[item] for item in items]
        try:
            return self.media_of(self.processor(texts, rows))
        except Unsupported:  # Some pad waveforms only if they are told to.
            if items[0].kind != "audio" or texts:
                raise
            return self.media_of(self.processor(texts, rows, padding=True))

    def beside(self, *items: Decoded) -> dict[str, Any]:
        """In one text, unless it takes only one item there."""
        if self.placeholders:
            with suppress(Unsupported):
                return self.media_of(self.processor([self.marked(items)], [items]))
        return self.in_rows(*items)

    def blocks(
        self, items: Sequence[Decoded], before: str = ""
    ) -> tuple[list[Replacement], dict[str, Any]]:
        """For the items of one document. Also gives their tensors."""
        outputs = self.processor([before + self.marked(items)], [items])
        ids = outputs["input_ids"][0].numpy()
        marks = np.flatnonzero(ids == self.processor.mark)
        if len(marks) != len(items) + 1:
            raise Unsupported("does not keep the text around a placeholder")
        positions = self._offsets(outputs, ids) if self.mrope else None
        blocks = []
        for item, start, stop in zip(items, marks + 1, marks[1:], strict=False):
            own = ids[start:stop]
            short, runs = collapsed(own, [self.fillers[item.kind]])
            if not runs or np.isin(short, list(self.fillers.values())).sum() != len(runs):
                raise Unsupported(f"writes no placeholders of one kind for the {item.kind}")
            offsets = None if positions is None else [positions[:, start:stop][:, r] for r in runs]
            values = {name: _by_id(name, own, outputs[name][0, start:stop]) for name in self.arrays}
            blocks.append(
                Replacement(self._text(short), [len(run) for run in runs], offsets, values)
            )
        return blocks, self.media_of(outputs)

    def _text(self, ids: Ids) -> str:
        """As text, since its ends may merge with the text around it."""
        backend, mark = self.processor.wrapped.tokenizer.backend_tokenizer, self.processor.mark
        marked = [mark, *ids.tolist(), mark]
        text = backend.decode(marked, skip_special_tokens=False)
        if backend.encode(text, add_special_tokens=False).ids != marked:
            raise Unsupported("writes tokens that no text gives")
        return str(text.split(MARK)[1])

    def _offsets(self, outputs: Mapping[str, Any], ids: Ids) -> Ids:
        """[3, tokens]: each placeholder's position, counted from the start of its run.

        All else must count on from the largest position so far, or cuts would misplace it.
        """
        positions = self.processor.positions(outputs).numpy()
        if positions.shape != (3, len(ids)) or (positions % 1).any():
            raise Unsupported("gives what the model finds no three whole positions for")
        next_free = np.append(0, np.maximum.accumulate(positions.max(axis=0))[:-1] + 1)
        offsets: Ids = (positions - next_free).astype(np.int64)
        is_text = np.ones(len(ids), bool)
        for run in collapsed(ids, list(self.fillers.values()))[1]:
            offsets[:, run], is_text[run] = positions[:, run] - next_free[run[0]], False
        if offsets[:, is_text].any() or (offsets < 0).any():
            raise Unsupported("gives what the model does not count on from")
        return offsets


def collapsed(ids: Ids, fillers: Sequence[int]) -> tuple[Ids, list[Ids]]:
    """With one id for each run of a filler. Also gives the places of each run.

    >>> short, runs = collapsed(np.array([1, 7, 7, 2, 2, 7]), [7])
    >>> short.tolist(), [run.tolist() for run in runs]
    ([1, 7, 2, 2, 7], [[1, 2], [5]])
    """
    filling = np.isin(ids, fillers)
    repeats = filling & np.append(False, ids[1:] == ids[:-1])
    places = np.flatnonzero(filling)
    return ids[~repeats], np.split(places, np.flatnonzero(~repeats[places]))[1:]


def _by_id(name: str, ids: Ids, values: Any) -> dict[int, int]:
    pairs = set(zip(ids.tolist(), values.long().tolist(), strict=True))
    if len(table := dict(pairs)) < len(pairs):
        raise Unsupported(f"gives one token several {name}")
    return table
