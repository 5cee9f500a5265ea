"""A sample's media: numbered once, then encoded with what each needs to know of the others."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from msgspec.structs import replace
from numpy.typing import NDArray

from mmprep.chat.segments import MediaSlot, kind_of
from mmprep.encode.items import ItemRecord, StoredMedia, variants, watching
from mmprep.errors import BadSample, SettingsError
from mmprep.format.compact import DecodeRecipe
from mmprep.format.identity import seed_of
from mmprep.format.item_measures import ItemMeasures
from mmprep.format.meta import Mark, MediaItem, Span
from mmprep.media.cache import MediaCache
from mmprep.media.meter import measuring
from mmprep.media.source import name_of, reference_of
from mmprep.models.budgets import checked_budgets, count_budgets, record_budgets, wrong_budget
from mmprep.models.model import Model
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.sample import Box, Image, Media, Part, Points, Sample, Text, Turn, Video

MAX_SAMPLE_BYTES = 4 << 30
"""Of all the stored media of one sample."""

_Kept = tuple[dict[str, NDArray[Any]], DecodeRecipe | None]
"""The tensors to store, and the recipe if they hold the original bytes."""


class SampleMedia:
    """What both documents of a pair show is decoded once."""

    def __init__(
        self,
        sample: Sample,
        model: Model,
        seed: int,
        notes: set[str],
        compact: bool,
        cache: MediaCache | None = None,
    ) -> None:
        """With a `cache`, tensors go to the media store, and what is there is not decoded."""
        self.media: list[Media] = list(sample.media())
        for media in self.media:
            _require_supported(media, model, notes)
        self._model, self._notes, self._parts = model, notes, _parts_for(sample, model, notes)
        self._compact, self._cache, self._sample = compact, cache, sample
        self._seed = f"{seed} {seed_of(sample)}" if self.media else ""
        self._done: dict[str, list[EncodedMedia]] = {}
        self._held: dict[int, Media] = {}
        self._measures: dict[int, ItemMeasures | None] = {}
        self._bytes = 0

    def numbered(self, sample: Sample) -> Sample:
        """With a `MediaSlot` in place of each of its media."""
        numbers = count()

        def slot(part: Part) -> Any:
            if not isinstance(part, Media):
                return part
            return MediaSlot(
                purpose=part.purpose,
                written=part.written,
                number=next(numbers),
                media_kind=part.kind,
            )

        return sample.with_parts(slot) if self.media else sample

    def measures(self) -> list[ItemMeasures]:
        """Of the items that have gone to the store, in the sample's order."""
        return list(filter(None, map(self._measures.get, range(len(self.media)))))

    @contextmanager
    def decoding(self, number: int) -> Iterator[Media]:
        """For a model that decodes the item itself, together with the text."""
        media = self.media[number]
        with measuring([_as_given(media)] if self._cache else []) as measures:
            yield media
        self._measures[number] = next(iter(measures), None)

    def kind(self, number: int) -> str:
        return kind_of(self.media[number], self._parts)

    def part(self, number: int) -> MediaPart:
        return self._parts[self.kind(number)]

    def contexts(self, turns: Sequence[Turn]) -> dict[int, Context]:
        """For the media of one numbered document, by their numbers."""
        parts = [part for turn in turns for part in turn.content if not isinstance(part, Text)]
        if not parts:
            return {}
        seen = pictures_in(turns)
        prompts = [part for part in parts if isinstance(part, Box | Points)]
        for prompt in prompts:
            if not 0 <= prompt.of < len(seen):
                raise BadSample(
                    "bad_record",
                    f"a box or point refers to picture {prompt.of}, but there are {len(seen)}; "
                    "count the images and videos from 0",
                )
            if not (self._model.boxes or self._model.settings.points):
                raise BadSample(
                    "unsupported_media",
                    f"the record has a box or points, and {self._model.info.family} has no way of "
                    "its own to write them; choose one with --box-format, or store them for "
                    "segmentation with --points",
                )
        images = sum(isinstance(self.media[number], Image) for number in seen)
        return {
            slot.number: Context(
                images,
                len(seen) - images,
                f"{self._seed} {place}",
                [prompt for prompt in prompts if seen[prompt.of] == slot.number],
                self._model.settings.video_decoder,
                self._notes,
                self._model.settings.box_grid == "stored",
                self._compact and not self._model.together,
                self._model.settings.snap_frames or 0,
            )
            for place, slot in enumerate(slots_in(parts))
        }

    def encode(self, number: int, context: Context) -> EncodedMedia:
        return self._encode_group([number], [context])[0]

    def encode_all(self, numbers: Sequence[int], contexts: Sequence[Context]) -> list[EncodedMedia]:
        """The items of one document, in the order of its rendering."""
        if self._model.together and numbers[1:]:
            return self._encode_group(numbers, contexts)
        return list(map(self.encode, numbers, contexts))

    def _encode_group(
        self, numbers: Sequence[int], contexts: Sequence[Context]
    ) -> list[EncodedMedia]:
        key = repr([numbers, [(c.images, c.videos, c.prompts) for c in contexts]])
        if key not in self._done:
            if cache := self._cache:
                records = cache.cached(
                    [self.media[number] for number in numbers],
                    self._sample.extra and record_budgets(self._sample),
                    partial(self._decode_to_store, cache, numbers, contexts),
                    list[ItemRecord],
                    self._notes,
                    variants(contexts),
                )
                self._done[key] = [record.restored() for record in records]
                self._measures.update(zip(numbers, (r.measures for r in records), strict=True))
            else:
                self._done[key] = self._decode(numbers, contexts)
            self._bytes += sum(item.decoded_bytes for item in self._done[key])
            _require_room(self._bytes)
        return self._done[key]

    def _decode(self, numbers: Sequence[int], contexts: Sequence[Context]) -> list[EncodedMedia]:
        items, size = [], self._bytes
        for number, context in zip(numbers, contexts, strict=True):
            items.append(self.part(number).encode(self._source(number), context))
            _require_room(size := size + items[-1].decoded_bytes)
        together = self._model.together
        return together(self._model.media, items) if together and items[1:] else items

    def _decode_to_store(
        self,
        cache: MediaCache,
        numbers: Sequence[int],
        contexts: Sequence[Context],
        notes: set[str],
    ) -> tuple[list[ItemRecord], object]:
        def record(number: int, encoded: EncodedMedia, own: bool = True) -> ItemRecord:
            tensors, recipe = self._kept(number, encoded, notes) if own else (encoded.tensors, None)
            item = MediaItem.unwritten("", "", recipe, cost=encoded.cost)
            sound = record(number, encoded.sound, own=False) if encoded.sound else None
            return ItemRecord.of(
                encoded, cache.stored(item, tensors, self.media[numbers[0]]), sound
            )

        watched, variant = watching(contexts, notes)
        with measuring([_as_given(self._source(number)) for number in numbers]) as measures:
            items = self._decode(numbers, watched)
        records = list(map(record, numbers, items))
        for made, measured in zip(records, measures, strict=True):
            made.measures = measured
        return records, variant()

    def placed(
        self,
        number: int,
        encoded: EncodedMedia,
        runs: Sequence[Span],
        block: Span,
        ids: NDArray[Any],
        marks: list[Mark] | None,
    ) -> Iterator[tuple[MediaItem, dict[str, NDArray[Any]]]]:
        """The item as it is stored, and then any sound of its own as a second in its block."""
        token = self.part(number).layout.token_id
        heard = [run for run in runs if ids[run[0]] != token] if encoded.sound else []
        own = [(0, *run) for run in runs if not heard or ids[run[0]] == token]
        item, tensors = self.stored(number, encoded, spans=own, block=(0, *block), marks=marks)
        yield item, tensors
        if sound := encoded.sound:
            place = {"spans": [(0, *run) for run in heard], "block": item.block}
            yield self._listed(number, "audio", sound, (sound.tensors, None), place)

    def stored(
        self, number: int, encoded: EncodedMedia, **place: Any
    ) -> tuple[MediaItem, dict[str, NDArray[Any]]]:
        """Its entry of `meta.json`, with the fields of `place`, and the tensors to write."""
        is_stored = isinstance(encoded, StoredMedia)
        kept = ({}, None) if is_stored else self._kept(number, encoded, self._notes)
        return self._listed(number, self.kind(number), encoded, kept, place)

    def _listed(
        self, number: int, kind: str, encoded: EncodedMedia, kept: _Kept, place: Mapping[str, Any]
    ) -> tuple[MediaItem, dict[str, NDArray[Any]]]:
        fields = {"kind": kind, "ref": reference_of(self.media[number]), **place, **encoded.facts}
        if isinstance(encoded, StoredMedia):
            return replace(encoded.item, **fields), {}
        tensors, recipe = kept
        item = MediaItem.unwritten(recipe=recipe, cost=encoded.cost, **fields)
        if self._cache:
            return self._cache.stored(item, tensors, self.media[number]), {}
        return item, tensors

    def _kept(self, number: int, encoded: EncodedMedia, notes: set[str]) -> _Kept:
        frames, decoder = encoded.facts.get("frame_indices"), self._model.settings.video_decoder
        # A loader can decode a video again only if its part says which frames it kept.
        repeatable = encoded.repeatable and (frames or self.media[number].kind != "video")
        if self._compact and encoded.plan and repeatable:
            from mmprep.media.compact import compacted  # Text needs no decoder.

            source, tensors = self._source(number), encoded.tensors
            kept = compacted(source, tensors, encoded.plan, frames, decoder, encoded.shapes)
            if not (kept[1] or encoded.shapes.keys() <= tensors.keys()):
                raise BadSample(
                    "bad_media", f"{name_of(source)} changed while it was read; encode again"
                )
            return kept
        if self._compact and self._model.together:
            notes.add("stored decoded, since only the model's processor makes its tensors")
        return encoded.tensors, None

    def _source(self, number: int) -> Media:
        if self._compact and number not in self._held:
            from mmprep.media.compact import held

            self._held[number] = held(self.media[number])
        return self._held.get(number, self.media[number])


def _as_given(media: Media) -> Media:
    """An image that a setting has made a video is measured as the image."""
    if isinstance(media, Video) and media.frames:
        from mmprep.media.video import Still

        return media.frames[0] if isinstance(media, Still) else media
    return media


def _require_room(size: int) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise BadSample(
            "too_large",
            f"the record's media pass {MAX_SAMPLE_BYTES >> 30} GiB once decoded; "
            "set --total-pixels, --total-tiles or --total-frames",
        )


def slots_in(parts: Iterable[object]) -> list[MediaSlot]:
    return [part for part in parts if isinstance(part, MediaSlot)]


def pictures_in(turns: Sequence[Turn]) -> list[int]:
    """The numbers of a document's images and videos, which its boxes and points count."""
    slots = slots_in(part for turn in turns for part in turn.content)
    return [slot.number for slot in slots if slot.kind in ("image", "video")]


def _require_supported(media: Media, model: Model, notes: set[str]) -> None:
    kind = kind_of(media, model.media)
    if media.purpose not in (None, "speech") or kind == "tensor":
        raise BadSample(
            "unsupported_media",
            f"{name_of(media)} is a {media.purpose or kind} for generating media, which the "
            f"language model {model.info.name} cannot take; remove it, or add --generate",
        )
    if why := model.refused.get(kind):
        raise BadSample(
            "unsupported_media",
            f"{name_of(media)} is {kind}, which mmprep cannot encode exactly for "
            f"{model.info.name}: {why}; use another model or remove the record",
        )
    if kind not in model.media:
        raise BadSample(
            "unsupported_media",
            f"{name_of(media)} is {kind}, but for {model.info.name} mmprep encodes only "
            f"{', '.join(['text', *model.media])}; use another model or remove the record",
        )
    if media.purpose and kind != "speech":
        notes.add("speech, encoded as any other sound")


def _parts_for(sample: Sample, model: Model, notes: set[str]) -> Mapping[str, MediaPart]:
    """The model's parts for this sample's media, within any budgets among its extra fields."""
    if not (given := sample.extra and record_budgets(sample)):
        return model.media
    kinds = {kind_of(media, model.media) for media in sample.media()}
    parts = {kind: part for kind, part in model.media.items() if kind in kinds}
    honoured = {name for part in parts.values() for name in part.budgets}
    if "frame_sampling" in honoured & given.keys():
        honoured |= {"fps", "min_frames"}
    try:
        budgets = checked_budgets(given, honoured)
        parts = {kind: part.within(budgets) for kind, part in parts.items()}
    except SettingsError as error:
        raise wrong_budget(error) from None
    if any(part.layout != model.media[kind].layout for kind, part in parts.items()):
        raise BadSample(
            "bad_record",
            f"{model.info.name} needs as many frames of every video; remove the record's budget",
        )
    honoured = {name for part in parts.values() for name in part.budgets}
    count_budgets(given if parts else (), honoured, notes)
    return parts
