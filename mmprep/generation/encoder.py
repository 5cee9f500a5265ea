"""A sample becomes the named tensors that a video generator trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mmprep.errors import BadSample, SettingsError
from mmprep.format import generation as kinds
from mmprep.format.encoded import EncodedDocument, with_members
from mmprep.format.item_measures import ItemMeasures
from mmprep.format.meta import IGNORE, MediaItem
from mmprep.format.model import ModelInfo
from mmprep.generation.captions import clean_caption
from mmprep.generation.features import read_features
from mmprep.generation.pixels import Canvas, references
from mmprep.generation.tokenizer import CaptionTokenizer
from mmprep.media.cache import MediaCache
from mmprep.media.compact import Tensors, compacted
from mmprep.media.meter import measuring
from mmprep.media.source import name_of, reference_of
from mmprep.media.video.sampling import with_rate
from mmprep.models.budgets import (
    checked_budgets,
    count_budgets,
    record_budgets,
    with_source_rate,
    wrong_budget,
)
from mmprep.sample import Image, Media, Part, Sample, Tensor, Text, Turn, Video
from mmprep.settings import Inapplicable

MAX_CHARACTERS = 100_000
"""Of all of a record's captions."""

_Items = tuple[list[tuple[MediaItem, Tensors]], float | None]
_Stored = tuple[list[MediaItem], float | None, list[ItemMeasures]]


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

    def encode(
        self, sample: Sample, notes: set[str], compact: bool, cache: MediaCache | None = None
    ) -> list[EncodedDocument]:
        if sample.is_weighted():
            raise BadSample(
                "bad_record",
                "generation data has no loss weights; ingest with --ignore and the weight's key",
            )
        sample = with_source_rate(sample)
        budgeted = replace(self, canvas=self._canvas(sample, notes))
        measures = list[ItemMeasures]()
        documents = [
            budgeted._encode(sample, role, _parts(turns), notes, compact, cache, measures)
            for role, turns in sample.documents().items()
        ]
        documents[0].measures.extend(measures)
        return documents

    def _canvas(self, sample: Sample, notes: set[str]) -> Canvas:
        """Within the record's own budgets."""
        shown = {media.kind for media in sample.media()} & {"image", "video"}
        if not (shown and (given := record_budgets(sample))):
            return self.canvas
        honoured = [
            name for name in self.canvas.budgets if "video" in shown or name == "max_pixels"
        ]
        count_budgets(given, honoured, notes)
        try:
            return self.canvas.within(checked_budgets(given, honoured))
        except SettingsError as error:
            raise wrong_budget(error) from None

    def _encode(
        self,
        sample: Sample,
        role: str | None,
        parts: list[Part],
        notes: set[str],
        compact: bool,
        cache: MediaCache | None,
        measures: list[ItemMeasures],
    ) -> EncodedDocument:
        texts = [part for part in parts if isinstance(part, Text)]
        media = [part for part in parts if not isinstance(part, Text)]
        if len(texts) > 1 or not parts:
            raise BadSample("bad_record", "a generator takes one caption; join or add the texts")
        captions = self._cleaned(texts[0], notes) if texts else []
        decode = partial(self._media, media, bool(captions), compact=compact)
        files = [part for part in media if isinstance(part, Media)]
        if cache and files and files == media:
            given = record_budgets(sample), bool(captions)
            items, rate = _through(cache, files, given, decode, notes, measures)
        else:
            items, rate = decode(notes)
        if not captions and not any(item.kind == kinds.FEATURES for item, _ in items):
            captions = [""]
            notes.add("no caption, so the prompt is empty")
        if self.fps_in_caption and rate:
            captions = [with_rate(caption, rate) for caption in captions]
        arrays: Tensors = {}
        for number, tokenizer in enumerate(self.tokenizers if captions else ()):
            arrays[f"ids-{number}"], arrays[f"lengths-{number}"] = tokenizer.encode(captions, notes)
        if arrays:
            item, first = MediaItem.unwritten(kinds.CAPTIONS, "", None), next(iter(files), None)
            items.insert(0, (cache.stored(item, arrays, first), {}) if cache else (item, arrays))
        return EncodedDocument.of(
            sample, role, [], self._token_arrays(arrays), *with_members(items)
        )

    def _token_arrays(self, captions: Tensors) -> Tensors:
        """Every record of the format has ids and labels. No loader reads these: they are the first
        caption's, so that `pack` and `inspect` can tell its length, and none is a target."""
        ids = np.array([self.info.pad_id])
        if captions:
            ids = captions["ids-0"][0, : max(1, captions["lengths-0"][0])]
        return {"input_ids": ids, "labels": np.full(len(ids), IGNORE)}

    def _cleaned(self, text: Text, notes: set[str]) -> list[str]:
        candidates = [text.text, *text.alternatives]
        if (characters := sum(map(len, candidates))) > MAX_CHARACTERS:
            raise BadSample(
                "too_large",
                f"{characters:,} characters exceed {MAX_CHARACTERS:,}; shorten the caption",
            )
        cleaned = [
            clean_caption(caption, self.cleaning, self.keep_chinese) for caption in candidates
        ]
        if not all(cleaned):
            notes.add("caption left empty by cleaning; see --clean and --keep-chinese")
        return cleaned

    def _media(
        self, media: Sequence[Part], captioned: bool, notes: set[str], compact: bool
    ) -> _Items:
        """Also gives the rate of the frames."""
        if len(media) == 1 and isinstance(only := media[0], Tensor):
            features = read_features(only, captioned, notes)
            return [(MediaItem.unwritten(kinds.FEATURES, reference_of(only), None), features)], None
        aligned_media, pictures = self._sorted(media)
        if not aligned_media:
            return [], None
        aligned = self.canvas.align(aligned_media, notes)
        items = []
        for kind, source in aligned_media.items():
            tensors, recipe, facts = {"pixels": aligned.pixels[kind]}, None, aligned.facts[kind]
            if compact and (steps := aligned.steps.get(kind)):
                plan, frames = {"pixels": [steps]}, facts["frame_indices"]
                tensors, recipe = compacted(source, tensors, plan, frames, self.canvas.decoder)
            items.append(
                (MediaItem.unwritten(kind, reference_of(source), recipe, **facts), tensors)
            )
        for image, pixels in zip(pictures, references(pictures, aligned.size, notes), strict=True):
            item = MediaItem.unwritten(kinds.REFERENCE, reference_of(image), None)
            items.append((item, {"pixels": pixels}))
        return items, aligned.rate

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


def _through(
    cache: MediaCache,
    media: Sequence[Media],
    given: object,
    decode: Callable[[set[str]], _Items],
    notes: set[str],
    measures: list[ItemMeasures],
) -> _Items:
    """A record's media is aligned as a whole, and so is kept as a whole. Adds to `measures`."""

    def make(heard: set[str]) -> tuple[_Stored, None]:
        with measuring(media) as measured:
            items, rate = decode(heard)
        stored = [cache.stored(item, tensors, media[0]) for item, tensors in items]
        return (stored, rate, measured), None

    given = [given, list(map(reference_of, media))]
    items, rate, measured = cache.cached(media, given, make, _Stored, notes)
    measures += measured
    return [(item, {}) for item in items], rate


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
