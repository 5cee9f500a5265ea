"""A sample becomes the named tensors that a video generator trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmprep.encode.compact import Stored, smallest
from mmprep.encode.media import reference
from mmprep.encode.record import checked, count_budgets, own_budgets, with_source_rate, wrong_budget
from mmprep.encode.sample import EncodedDocument, document_of
from mmprep.errors import BadSample, SettingsError
from mmprep.format import generation as kinds
from mmprep.format.layouts import ModelInfo
from mmprep.format.meta import IGNORE, MediaItem, Meta
from mmprep.format.records import ArrayMember, token_members
from mmprep.generation.captions import clean_caption
from mmprep.generation.features import read_features
from mmprep.generation.pixels import Canvas, references
from mmprep.generation.tokenizer import CaptionTokenizer
from mmprep.media.source import name_of
from mmprep.media.video.sampling import with_rate
from mmprep.sample import Image, Media, Part, Sample, Tensor, Text, Turn, Video
from mmprep.settings import Inapplicable

MAX_CHARACTERS = 100_000
"""Of all of a record's captions."""


@dataclass(frozen=True)
class _Entry:
    kind: str
    stored: Stored
    ref: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class GenerationEncoder:
    info: ModelInfo
    tokenizers: Sequence[CaptionTokenizer]
    cleaning: Sequence[str]
    keep_chinese: bool
    fps_in_caption: bool
    canvas: Canvas
    inapplicable: Inapplicable = field(default_factory=dict)
    """Empty: its settings say for themselves which do not apply."""

    def encode(self, sample: Sample, notes: set[str], compact: bool) -> list[EncodedDocument]:
        sample = with_source_rate(sample)
        own = replace(self, canvas=self._canvas(sample, notes))
        return [
            own._encode(sample, role, _parts(turns), notes, compact)
            for role, turns in sample.documents().items()
        ]

    def _canvas(self, sample: Sample, notes: set[str]) -> Canvas:
        """Within the record's own budgets."""
        shown = {media.kind for media in sample.media()} & {"image", "video"}
        if not (shown and (given := own_budgets(sample))):
            return self.canvas
        honoured = [
            name for name in self.canvas.budgets if "video" in shown or name == "max_pixels"
        ]
        count_budgets(given, honoured, notes)
        try:
            return self.canvas.within(checked(given, honoured))
        except SettingsError as error:
            raise wrong_budget(error) from None

    def _encode(
        self, sample: Sample, role: str | None, parts: list[Part], notes: set[str], compact: bool
    ) -> EncodedDocument:
        texts = [part for part in parts if isinstance(part, Text)]
        media = [part for part in parts if not isinstance(part, Text)]
        if len(texts) > 1 or not parts:
            raise BadSample("bad_record", "a generator takes one caption; join or add the texts")
        captions = self._cleaned(texts[0], notes) if texts else []
        entries, rate = self._media(media, bool(captions), notes, compact)
        if not captions and not any(entry.kind == kinds.FEATURES for entry in entries):
            captions = [""]
            notes.add("no caption, so the prompt is empty")
        if self.fps_in_caption and rate:
            captions = [with_rate(caption, rate) for caption in captions]
        # A document needs tokens. These are the first candidate's, and none is a target.
        ids = np.array([self.info.pad_id])
        if captions:
            arrays = {}
            for number, tokenizer in enumerate(self.tokenizers):
                arrays[f"ids-{number}"], arrays[f"lengths-{number}"] = tokenizer.encode(
                    captions, notes
                )
            entries.insert(0, _Entry(kinds.CAPTIONS, Stored(arrays)))
            ids = arrays["ids-0"][0, : max(1, arrays["lengths-0"][0])]
        tokens = token_members({"input_ids": ids, "labels": np.full(len(ids), IGNORE)})
        items, tensors = _items(entries)
        members = {name: fresh.member for name, fresh in tokens.items()}
        meta = Meta([document_of(sample, role, [])], items, members)
        return EncodedDocument(meta, list(tokens.values()), tensors, len(ids), 0)

    def _cleaned(self, text: Text, notes: set[str]) -> list[str]:
        candidates = [text.text, *text.alternatives]
        if (characters := sum(map(len, candidates))) > MAX_CHARACTERS:
            raise BadSample(
                "too_large",
                f"{characters:,} characters exceed {MAX_CHARACTERS:,}; shorten the caption",
            )
        cleaned = [clean_caption(own, self.cleaning, self.keep_chinese) for own in candidates]
        if not all(cleaned):
            notes.add("caption left empty by cleaning; see --clean and --keep-chinese")
        return cleaned

    def _media(
        self, media: Sequence[Part], captioned: bool, notes: set[str], compact: bool
    ) -> tuple[list[_Entry], float | None]:
        """Also gives the rate of the frames."""
        if len(media) == 1 and isinstance(only := media[0], Tensor):
            features = read_features(only, captioned, notes)
            return [_Entry(kinds.FEATURES, Stored(features), reference(only))], None
        aligned_media, pictures = self._sorted(media)
        if not aligned_media:
            return [], None
        aligned = self.canvas.align(aligned_media, notes)
        entries = []
        for kind, item in aligned_media.items():
            stored = Stored({"pixels": aligned.pixels[kind]})
            if compact and (steps := aligned.steps.get(kind)):
                frames = aligned.facts[kind]["frame_indices"]
                stored = smallest(
                    item, stored.tensors, {"pixels": [steps]}, frames, self.canvas.decoder
                )
            entries.append(_Entry(kind, stored, reference(item), aligned.facts[kind]))
        for image, pixels in zip(pictures, references(pictures, aligned.size), strict=True):
            entries.append(_Entry(kinds.REFERENCE, Stored({"pixels": pixels}), reference(image)))
        return entries, aligned.rate

    def _sorted(self, media: Sequence[Part]) -> tuple[dict[str, Image | Video], list[Image]]:
        """The target, source and mask by kind, and the references."""
        found, pictures = dict[str, Image | Video](), []
        for part in media:
            name = name_of(part) if isinstance(part, Media) else "a box or point"
            if not isinstance(part, Image | Video):
                raise _unsupported(f"{name} is no image, video or lone file of features; remove it")
            if part.purpose and not self.canvas.vace:
                raise _unsupported(f"{name} is a {part.purpose}; encode with --generate vace")
            if part.purpose == kinds.REFERENCE and isinstance(part, Image):
                pictures.append(part)
            elif (kind := part.purpose or kinds.TARGET) in _ALIGNED and kind not in found:
                found[kind] = part
            else:
                raise _unsupported(
                    f"{name} is one too many: a record has one target, source and mask, and "
                    "images as references; remove it"
                )
        if media and kinds.TARGET not in found:
            raise _unsupported("the record has conditions but no target; add its video")
        return {kind: found[kind] for kind in _ALIGNED if kind in found}, pictures


_ALIGNED = (kinds.TARGET, kinds.SOURCE, kinds.MASK)


def _parts(turns: Sequence[Turn]) -> list[Part]:
    if [turn.role for turn in turns] != ["document"]:
        raise BadSample(
            "bad_record",
            "this is a conversation, and a generator takes captions; ingest it with --column "
            "caption=KEY, or encode without --generate",
        )
    return turns[0].content


def _unsupported(message: str) -> BadSample:
    return BadSample("unsupported_media", message)


def _items(entries: Sequence[_Entry]) -> tuple[list[MediaItem], list[ArrayMember]]:
    items, tensors = [], list[ArrayMember]()
    for number, entry in enumerate(entries):
        own, encoding = entry.stored.members(number), entry.stored.encoding
        tensors += own.values()
        members = {name: fresh.member for name, fresh in own.items()}
        facts = {"recipe": entry.stored.recipe, **entry.facts}
        items.append(MediaItem(entry.kind, encoding, entry.ref, [], (0, 0, 0), 0, members, **facts))
    return items, tensors
