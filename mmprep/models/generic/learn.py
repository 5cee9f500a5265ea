"""Learning the parts of a model that has a chat template."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from mmprep.chat.tokenizer import Affixes
from mmprep.format.layouts.processed import Argument, Processed, ProcessedSound
from mmprep.format.model import TokenArray
from mmprep.media.video.sampling import FrameRule
from mmprep.models.generic.blocks import Dialogue
from mmprep.models.generic.decoding import decode, frames_for
from mmprep.models.generic.layout import (
    Outputs,
    dummy_tensors,
    learn_argument,
    unpadded,
    values_key,
    with_levels,
)
from mmprep.models.generic.part import ProcessedPart
from mmprep.models.generic.processor import (
    Decoded,
    Processor,
    Unsupported,
    has_rope_index,
    is_unread,
)
from mmprep.models.generic.tensors import run_lengths
from mmprep.models.generic.text import learn_affixes, learn_placeholder, prove
from mmprep.models.generic.trials import trials
from mmprep.models.isolation import thinker_of
from mmprep.models.parts.base import Context
from mmprep.models.parts.frames import Frames
from mmprep.models.pretrained import added_tokens

_WORDS = "Some words. "
_TRIAL_FRAMES = Frames(FrameRule.of("uniform"))


@dataclass
class Learner:
    """What one kind of media has shown, the next must not contradict."""

    processor: Processor
    config: Any
    layout_type: type[Processed] = Processed
    derived: Collection[str] = ()
    """The outputs that this layout makes when it expands."""
    parts: dict[str, ProcessedPart] = field(default_factory=dict)
    arrays: dict[str, TokenArray] = field(default_factory=dict)
    unneeded: set[str] = field(default_factory=set)
    affixes: Affixes | None = None
    alone: set[str] = field(default_factory=set)
    """The kinds for which two items give an output that one does not, such as a mask."""

    def trials(self, kind: str) -> list[Decoded]:
        return [decode(m, Context(), self.processor, _TRIAL_FRAMES)[0] for m in trials(kind)]

    def learn(self, kind: str) -> None:
        """Adds a part, or raises `Unsupported`."""
        first, second, least = self.trials(kind)
        dialogue = Dialogue(self.processor, {kind: learn_placeholder(self.processor.wrapped, kind)})
        text = dialogue.marked([first])
        short, long = (self.processor([start + text], [[first]]) for start in ("", _WORDS))
        arrays = self.token_arrays(
            short, long, int(short["input_ids"][0].tolist().index(self.processor.mark))
        )
        dialogue = replace(
            dialogue,
            fillers={kind: self._filler(kind, short["input_ids"][0].tolist())},
            arrays=tuple(arrays),
            unneeded=frozenset([*self.derived, "labels"]),
        )
        for name, values in dialogue.media_of(short).items():
            if isinstance(values, Tensor) and not torch.equal(values, long[name]):
                raise Unsupported(f"gives {name} that depend on the text, or on chance")

        frames = frames_for(self.processor) if kind == "video" else None
        try:
            whole = dialogue.beside(first, second)
        except Unsupported:
            if not frames:
                raise
            # It stacks a batch's videos, so all need as many frames.
            frames, second = _fixed(frames, self.processor), _like(second, first)
            whole = dialogue.beside(first, second)
        larger = self.processor([dialogue.marked([second])], [[second]])
        self._require_expansion(larger["input_ids"][0].tolist(), dialogue.fillers[kind])
        alone = [dialogue.media_of(short), dialogue.media_of(larger)]
        arguments, unneeded = self.arguments(
            kind, alone, whole, lambda: dialogue.in_rows(first, second)
        )
        dialogue = replace(dialogue, unneeded=dialogue.unneeded | unneeded)
        if frames:
            _require_timed(dialogue, first, alone[0])
        if frames and frames.exact:
            least = _like(least, first, frames.rule.max_frames)
        layout = self._layout(kind, dialogue, arguments, [least, first])
        placeholder = replace(dialogue.placeholders[kind], holds=(self._token(layout.token_id),))
        added = set(added_tokens(self.processor.wrapped.tokenizer).values()) - {self.processor.mark}
        seen = sorted(added.intersection(larger["input_ids"].flatten().tolist()))
        markers = "".join(map(self._token, seen))
        part = ProcessedPart(
            placeholder,
            layout,
            kind=kind,
            dialogue=dialogue,
            frames=frames,
            markers=markers,
            unpadded=unpadded(alone, arguments),
        ).with_fixed_frames()
        affixes = learn_affixes(self.processor, short, text, first)
        self._require_consistent(layout, arrays, affixes)
        prove(part, first, affixes)
        self.parts[kind], self.arrays, self.affixes = part, arrays, affixes
        self.unneeded |= unneeded

    def token_arrays(self, short: Outputs, long: Outputs, text_at: int) -> dict[str, TokenArray]:
        """The outputs that grow with the text. Each is padded with its value at a token of that."""
        return {
            name: TokenArray(name, int(values[0, text_at]))
            for name, values in short.items()
            if name not in ("input_ids", "attention_mask", "labels")
            and all(
                isinstance(outputs[name], Tensor)
                and outputs[name].shape == outputs["input_ids"].shape
                for outputs in (short, long)
            )
        }

    def arguments(
        self, kind: str, alone: Sequence[Outputs], whole: Outputs, in_rows: Callable[[], Outputs]
    ) -> tuple[dict[str, Argument], set[str]]:
        """Those that the model takes, and the outputs that it does not."""
        arguments, unneeded, in_rows = {}, set(), cache(in_rows)
        for name in sorted({name for outputs in alone for name in outputs}):
            if is_unread(name, self.config):
                unneeded.add(name)
                continue
            argument = learn_argument(name, alone, whole, exact=kind != "audio")
            by_row = False
            with suppress(Unsupported):
                by_row = argument.axis > 0 and (len(whole[name]), len(in_rows()[name])) == (1, 2)
            argument = structs.replace(
                argument, by_row=by_row, as_list=name in self.processor.listed
            )
            arguments[name] = with_levels(name, argument, alone, self.processor, kind)
        if not all(is_unread(name, self.config) for name in whole.keys() - arguments.keys()):
            self.alone.add(kind)
        if not arguments:
            raise Unsupported(f"gives the model nothing of the {kind}")
        return arguments, unneeded

    def _layout(
        self,
        kind: str,
        dialogue: Dialogue,
        arguments: dict[str, Argument],
        small: Sequence[Decoded],
    ) -> Processed:
        """The dummy is made without --processor-arg, so that other budgets give an equal layout."""
        plain = self.processor.changed(arguments={})
        for processor, item in [(p, i) for p in (plain, self.processor) for i in small]:
            with suppress(Unsupported):
                outputs = processor([dialogue.marked([item])], [[item]])
                if (tensors := dialogue.media_of(outputs)).keys() <= arguments.keys():
                    break
        start, stop = np.flatnonzero(outputs["input_ids"][0].numpy() == self.processor.mark)
        block = {
            name: run_lengths(outputs[name][0, start + 1 : stop].long().numpy())
            for name in ("input_ids", *dialogue.arrays)
        }
        layout_type = ProcessedSound if kind == "audio" else self.layout_type
        dummy = dummy_tensors(tensors, arguments)
        return layout_type(dialogue.fillers[kind], values_key(dummy), arguments, dummy, block)

    def _token(self, number: int) -> str:
        return str(self.processor.wrapped.tokenizer.convert_ids_to_tokens(number))

    def _filler(self, kind: str, ids: list[int]) -> int:
        """The config's, or else the token that the processor repeats most."""
        config = thinker_of(self.config)
        named = [getattr(config, f"{name}_token_id", None) for name in (kind, "image")]
        counts = Counter(number for number in ids if number != self.processor.mark)
        commonest = counts.most_common(1)[0][0] if counts else None
        for number in (*named, commonest):
            if isinstance(number, int) and counts[number] >= max(1, counts[commonest or 0] // 8):
                return number
        raise Unsupported(f"writes no placeholder for the {kind}")

    def _require_expansion(self, ids: list[int], filler: int) -> None:
        if filler in ids[: ids.index(self.processor.mark)]:
            raise Unsupported("puts the placeholders before the text, whatever a template says")
        if ids.count(filler) < 2 and not self.derived:
            raise Unsupported("leaves it to the text how many placeholders an item has")

    def _require_consistent(
        self, layout: Processed, arrays: Mapping[str, TokenArray], affixes: Affixes
    ) -> None:
        for kind, other in self.parts.items():
            if (arrays, affixes) != (self.arrays, self.affixes):
                raise Unsupported(f"treats the text otherwise than beside the {kind}")
            shared = layout.arguments.keys() & other.layout.arguments.keys()
            same = layout.arguments.keys() == other.layout.arguments.keys()
            if shared and not (same and layout.values_key == other.layout.values_key):
                raise Unsupported(f"gives {min(shared)} for the {kind} too")

    def finished(self) -> tuple[dict[str, ProcessedPart], bool | None]:
        """The parts, which can now be asked together; and whether they give M-RoPE positions.

        That is None if the model has positions of its own that they cannot give.
        """
        dialogue = Dialogue(
            self.processor,
            {kind: part.placeholder for kind, part in self.parts.items()},
            {kind: part.layout.token_id for kind, part in self.parts.items()},
            tuple(self.arrays),
            frozenset([*self.unneeded, *self.derived, "labels"]),
        )
        mrope: bool | None = False
        if self.parts and has_rope_index(self.config):
            mrope = self._follows_mrope(replace(dialogue, mrope=True)) or None
        dialogue = replace(dialogue, mrope=bool(mrope))
        return {kind: replace(p, dialogue=dialogue) for kind, p in self.parts.items()}, mrope

    def _follows_mrope(self, dialogue: Dialogue) -> bool:
        """An item must have the same positions wherever it stands."""
        for kind in self.parts:
            item = self.trials(kind)[0]
            try:
                (first,), _ = dialogue.blocks([item])
                (*_, last), _ = dialogue.blocks([item, item], before=_WORDS)
            except Unsupported:
                return False
            assert first.positions and last.positions
            if not np.array_equal(np.hstack(first.positions), np.hstack(last.positions)):
                return False
        return True


def _require_timed(dialogue: Dialogue, video: Decoded, outputs: Outputs) -> None:
    """The Qwen Omnis' take the rate of the frames from an argument, and not from the video."""
    if not (timed := [name for name in outputs if "second" in name]):
        return
    metadata = dict(video.metadata or {})
    metadata |= {"fps": metadata["fps"] / 2, "duration": metadata["duration"] * 2}
    slower = dialogue.in_rows(video._replace(metadata=metadata))
    if torch.equal(slower[timed[0]], outputs[timed[0]]):
        raise Unsupported(f"gives the same {timed[0]} for any rate of frames")


def _fixed(frames: Frames, processor: Processor) -> Frames:
    count = processor.options("video").get("num_frames") or getattr(
        processor.component("video"), "num_frames", None
    )
    return Frames(replace(frames.rule, max_frames=count or 8), exact=True)


def _like(video: Decoded, other: Decoded, count: int | None = None) -> Decoded:
    """With as many frames as the other, or `count`."""
    chosen = np.arange(count or len(other.values)) % len(video.values)
    metadata = {**(video.metadata or {}), "frames_indices": sorted(chosen.tolist())}
    return Decoded("video", video.values[chosen], metadata)
