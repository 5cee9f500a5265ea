"""Measuring media while it is decoded for a model, so that nothing is decoded twice.

The decoders ask `meter_for` whether their source is being measured. So every family's parts are
covered, also those of other packages.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO

import numpy as np
import xxhash
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.format.item_measures import FRAMES, ItemMeasures
from mmprep.media.geometry import Size
from mmprep.media.signatures import picture_signature, shrunk_signature, sound_signature
from mmprep.media.source import open_source
from mmprep.sample import Audio, Image, Media, Video

_MOST_HASHED, _WINDOWS, _WINDOW = 16 << 20, 8, 1 << 15
"""Of a larger file, or one that is shown in clips, only windows are hashed."""
_RATE, _LONGEST = 16_000, 60

_meters: ContextVar[Sequence["Meter"]] = ContextVar("meters", default=())


class Meter:
    """Collects the measures of one item."""

    def __init__(self, media: Media) -> None:
        self.media, self.done = media, False
        self._measures = ItemMeasures(media.kind, 0, mask=media.purpose == "mask")
        self._content: bytes | None = None

    def file(self, file: IO[bytes]) -> None:
        size = file.seek(0, 2)
        most = _WINDOWS * _WINDOW if getattr(self.media, "clip", None) else _MOST_HASHED
        starts = [(size - _WINDOW) * n // (_WINDOWS - 1) for n in range(_WINDOWS)]
        content = xxhash.xxh3_128(seed=size)
        for start, length in [(0, size)] if size <= most else [(s, _WINDOW) for s in starts]:
            file.seek(start)
            content.update(file.read(length))
        self._content = content.digest()

    def listed(self, files: Sequence[Media]) -> None:
        """Frames that no one shows are not read: their sizes and the signature stand for them."""
        paths = [file.path for file in files if file.size is None]
        sizes = list(storage.each(storage.file_size, paths, paths[0])) if paths else []
        own = iter(sizes)
        every = [next(own) if file.size is None else file.size for file in files]
        self._content = repr(every).encode() + (self._measures.signature or b"")

    def picture(self, pixels: NDArray[np.uint8], data: bytes) -> None:
        self._pictured(*picture_signature(pixels), (pixels.shape[0], pixels.shape[1]), data)

    def shrunk(self, pixels: NDArray[np.uint8], size: Size, factor: int, data: bytes) -> bool:
        """For a picture at a small scale. False if it looks blank, which that cannot settle."""
        signature, blank = shrunk_signature(pixels, (size[0] / factor, size[1] / factor))
        if not blank:
            self._pictured(signature, blank, size, data)
        return not blank

    def _pictured(self, signature: bytes, blank: bool, size: Size, data: bytes) -> None:
        measures, self.done = self._measures, True
        measures.signature, measures.blank = signature, blank
        measures.height, measures.width = size
        self._content = xxhash.xxh3_128_digest(data)

    @staticmethod
    def frames_wanted(count: int) -> list[int]:
        """Of a video with so many. Not the first or last, which are often black."""
        return [count * (n + 1) // (FRAMES + 1) for n in range(FRAMES)]

    def frames(
        self,
        signatures: Sequence[tuple[bytes, bool]],
        size: tuple[int, int],
        timing: tuple[float, float] | None,
    ) -> None:
        """`timing` is the duration and the frame rate, unless no one knows them."""
        measures, self.done = self._measures, True
        measures.height, measures.width = size
        if timing:
            measures.duration, measures.fps = (round(value, 3) for value in timing)
        if signatures:
            measures.signature = b"".join(signature for signature, _ in signatures)
            measures.blank = all(blank for _, blank in signatures)

    def sound(self, wave: NDArray[np.float32], rate: int, duration: float | None) -> None:
        measures, self.done = self._measures, True
        measures.signature, measures.blank = sound_signature(wave, rate)
        measures.duration = duration and round(duration, 3)

    def result(self) -> ItemMeasures:
        """Decodes the item itself if the model's part has not, or only in part."""
        media, measures = self.media, self._measures
        if not self.done:
            with _watching([self]), suppress(BadSample):  # What the model takes of it was whole.
                self._decode()
        if self._content is None:
            contents = []
            for file in getattr(media, "channels", None) or [media]:
                with open_source(file) as opened:
                    self.file(opened)
                contents.append(self._content or b"")
            self._content = b"".join(contents)
        shown = [getattr(media, name, None) for name in ("kind", "page", "channel", "fps")]
        shown += [time and float(time) for time in getattr(media, "clip", None) or ()]
        measures.digest = xxhash.xxh3_64_intdigest(self._content + repr(shown).encode())
        return measures

    def _decode(self) -> None:
        media = self.media
        if isinstance(media, Image):
            from mmprep.media.image import read_image

            read_image(media)
        elif isinstance(media, Video):
            from mmprep.media.video import read_frames

            read_frames(media, lambda frames: self.frames_wanted(len(frames)), lambda *_: None)
        elif isinstance(media, Audio):
            from mmprep.media.audio import read_audio

            wave, cut = read_audio(media, _RATE, _RATE * _LONGEST)
            if not self.done:  # It has a file for each channel.
                self.sound(wave, _RATE, None if cut else len(wave) / _RATE)


def meter_for(source: object) -> Meter | None:
    for meter in _meters.get():
        if not meter.done and meter.media is source:
            return meter
    return None


@contextmanager
def _watching(meters: Sequence[Meter]) -> Iterator[None]:
    token = _meters.set(meters)
    try:
        yield
    finally:
        _meters.reset(token)


@contextmanager
def measuring(media: Sequence[Media]) -> Iterator[list[ItemMeasures]]:
    """The list is filled when the block ends, in which this media is decoded."""
    meters, measures = list(map(Meter, media)), list[ItemMeasures]()
    with _watching(meters):
        yield measures
    measures += [meter.result() for meter in meters]
