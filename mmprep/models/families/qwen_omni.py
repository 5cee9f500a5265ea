"""Qwen2.5-Omni and Qwen3-Omni: Qwen's patches, sound, and a video's own between its frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, zip_longest
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from mmprep.chat.segments import Placeholder
from mmprep.errors import SettingsError
from mmprep.format.batching import Batching
from mmprep.format.layouts import MelFrames, OmniPatches
from mmprep.format.meta import MediaItem
from mmprep.format.model import FRACTION, MROPE_FRACTIONS, MROPE_POSITIONS, TokenArray
from mmprep.media.audio import sound_track
from mmprep.media.faults import ClipOutside
from mmprep.media.video import VideoHeader
from mmprep.models.families.qwen_vl import (
    VIDEO_KEYS,
    export_sampling,
    frames_of,
    image_of,
    size_arguments,
)
from mmprep.models.family import BuildArray, Checkpoint, Family, Incomparable, NoFastPath
from mmprep.models.isolation import thinker_of
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.patches import PatchedVideo
from mmprep.models.parts.spectrograms import WhisperSpectrogram
from mmprep.models.processors import mel_filters, patches, resampling, windows
from mmprep.models.settings import ModelSettings
from mmprep.sample import Video

_LONGEST_SOUND = 3600
Interleave = Callable[[NDArray[np.float64], int], list[bool]]
"""From the time of each video token, in sound tokens, and the number of those: which are video."""


def _in_chunks(chunk: int, times: NDArray[np.float64], sounds: int) -> list[bool]:
    """Qwen2.5-Omni: the frames of two seconds, then their sound. No chunk is empty.

    >>> "".join("av"[v] for v in _in_chunks(2, np.array([0, 0, 2, 2]), 5))
    'vvaavvaaa'
    """

    def lengths(values: NDArray[Any]) -> list[int]:
        starts = [0]
        while (at := max(starts[-1] + 1, int(values.searchsorted(len(starts) * chunk)))) < len(
            values
        ):
            starts.append(at)
        return list(np.diff(starts, append=len(values)))

    pairs = zip_longest(lengths(times), lengths(np.arange(sounds)), fillvalue=0)
    return [video for seen, heard in pairs for video in [True] * seen + [False] * heard]


def _by_time(times: NDArray[np.float64], sounds: int) -> list[bool]:
    """Qwen3-Omni: token by token, and a frame before the sound of its moment.

    >>> "".join("av"[v] for v in _by_time(np.array([0, 0, 1.5, 1.5]), 3))
    'vvaavva'
    """
    order = np.argsort(np.concatenate([times, np.arange(sounds)]), kind="stable")
    return [place < len(times) for place in order.tolist()]


@dataclass(frozen=True, kw_only=True)
class OmniVideo(PatchedVideo):
    interleave: Interleave
    sounds_per_second: float
    sound: MediaPart | None = field(default=None, repr=False)
    video_sound: bool | None = None

    def plan(self, video: Video, header: VideoHeader, context: Context) -> EncodedMedia:
        planned = super().plan(video, header, context)
        track = self.sound and sound_track(video, header.timeline)
        if not (self.sound and track):
            if self.sound:
                context.notes.add("video without a sound track, shown alone")
            elif header.timeline.has_sound:
                context.notes.add("video whose sound is left out; see --video-sound")
            return planned
        try:
            sound = self.sound.encode(track, context)
        except ClipOutside:
            context.notes.add("video whose sound ends before its clip, shown alone")
            return planned
        groups = planned.facts["grid"][0]
        times = np.arange(groups) * planned.facts["seconds_per_grid"] * self.sounds_per_second
        order = self.interleave(times.repeat(planned.runs[0] // groups), sum(sound.runs))
        runs = [(bool(seen), len(list(run))) for seen, run in groupby(order)]
        heard = self.sound.placeholder
        fillers = "".join(self.placeholder.token if seen else heard.token for seen, _ in runs)
        return replace(
            planned,
            prompt=heard.before + fillers + heard.after,
            runs=[length for _, length in runs],
            facts=planned.facts | {"with_sound": True},
            sound=sound,
        )


def _positions(
    merge: int, rate: float, whole: bool, ids: NDArray[Any], media: Sequence[MediaItem], _: object
) -> NDArray[np.float32]:
    """[3, tokens]. A video and its sound count time from one position, and text goes on after both.

    Qwen2.5-Omni's are `whole` numbers, and it gives two markers that meet the same position.
    """
    positions = np.empty((3, len(ids)), np.float32)
    token, cursor = 0, np.float32(0)
    for number, item in enumerate(media):
        if item.kind == "audio":
            continue
        assert item.grid
        seen, *heard = (
            np.concatenate([np.arange(start, start + length) for _, start, length in each.spans])
            for each in media[number : number + 1 + item.with_sound]
        )
        start, stop = seen[0], max(places[-1] for places in (seen, *heard)) + 1
        positions[:, token:start] = cursor + np.arange(start - token, dtype=np.float32)
        shared = whole and item.with_sound
        if shared:
            positions[:, start - 1] -= 1
        cursor += np.float32(start - token - shared)
        grid = item.grid[0], item.grid[1] // merge, item.grid[2] // merge
        offsets = np.indices(grid, np.float32).reshape(3, -1)
        offsets[0] = offsets[0] * np.float32(item.seconds_per_grid or 1) * np.float32(rate)
        positions[:, seen] = cursor + (np.floor(offsets) if whole else offsets)
        for places in heard:
            positions[:, places] = cursor + np.arange(len(places), dtype=np.float32)
        cursor = positions[:, stop - 1].max() + 1
        positions[:, stop : stop + shared], token = cursor, stop + shared
    positions[:, token:] = cursor + np.arange(len(ids) - token, dtype=np.float32)
    return positions


def _whole(positions: BuildArray, *document: Any) -> NDArray[Any]:
    return np.floor(positions(*document))


def _fractions(positions: BuildArray, *document: Any) -> NDArray[Any]:
    return np.rint(positions(*document).astype(np.float64) % 1 / FRACTION)


def _arrays(checkpoint: Checkpoint, whole: bool) -> dict[TokenArray, BuildArray]:
    merge = checkpoint.processor.image_processor.merge_size
    positions = partial(
        _positions, merge, thinker_of(checkpoint.config).position_id_per_seconds, whole
    )
    arrays: dict[TokenArray, BuildArray] = {MROPE_POSITIONS: partial(_whole, positions)}
    return arrays if whole else arrays | {MROPE_FRACTIONS: partial(_fractions, positions)}


def _media(checkpoint: Checkpoint, older: bool) -> dict[str, MediaPart]:
    processor, videos = checkpoint.processor, checkpoint.processor.video_processor
    markers = processor.vision_bos_token, processor.vision_eos_token
    size, rate = (
        processor._merge_kwargs()["videos_kwargs"]["size"],
        processor.position_id_per_seconds,
    )
    layout = patches(videos, *VIDEO_KEYS, seconds_key="video_second_per_grid")
    chunks = partial(_in_chunks, int(rate * processor.seconds_per_chunk))
    return {
        "image": image_of(processor, markers),
        "video": OmniVideo(
            Placeholder(processor.video_token, *markers),
            OmniPatches(*msgspec.structs.astuple(layout)),
            min_pixels=size["shortest_edge"],
            max_pixels=size["longest_edge"],
            resample=resampling(videos),
            frames=frames_of(videos, "qwen"),
            interleave=chunks if older else _by_time,
            sounds_per_second=rate,
        ),
        "audio": _windowed(processor) if older else _unpadded(processor),
    }


def _heard(processor: Any) -> Placeholder:
    return Placeholder(processor.audio_token, processor.audio_bos_token, processor.audio_eos_token)


def _windowed(processor: Any) -> MediaPart:
    keys, markup = ("input_features", "feature_attention_mask", None), Markup(processor.audio_token)
    more = {"placeholder": _heard(processor), "max_windows": 1, "one_window": True}
    return windows(processor.feature_extractor, markup, keys, **more)


def _unpadded(processor: Any) -> MediaPart:
    extractor, mask = processor.feature_extractor, ("feature_attention_mask", "int32")
    if extractor.dither or processor.n_window != 50:
        raise NoFastPath
    return WhisperSpectrogram(
        _heard(processor),
        MelFrames(0, "input_features", extractor.feature_size, *mask, stride=8, chunk=100),
        prompt=processor.audio_token,
        rate=extractor.sampling_rate,
        hop=extractor.hop_length,
        filters=mel_filters(extractor),
        longest=_LONGEST_SOUND * extractor.sampling_rate,
    )


def _configured(family: Family, checkpoint: Checkpoint, settings: ModelSettings) -> Family:
    older = family.name == QWEN2_5_OMNI.name

    def media(checkpoint: Checkpoint) -> dict[str, MediaPart]:
        parts = family.media(checkpoint)
        if settings.video_sound:
            rates = checkpoint.processor, thinker_of(checkpoint.config)
            if len({owner.position_id_per_seconds for owner in rates}) > 1:
                raise SettingsError(
                    "--video-sound needs one position_id_per_seconds in the checkpoint's config "
                    "and its processor, or the model would take frames for sound; mend the config"
                )
            heard = {"sound": parts["audio"].within(settings), "video_sound": True}
            parts["video"] = replace(parts["video"], **heard)  # type: ignore[arg-type]
        return parts

    return replace(family, media=media, token_arrays=_arrays(checkpoint, older))


def _reference(media: dict[str, Any], older: bool) -> dict[str, Any]:
    """Their processors take one rate for all videos, and Qwen3's pads a sound to the longest."""
    rates = {
        len(video.frames_indices) / video.total_num_frames * video.fps
        for video in media.get("video_metadata", ())
    }
    if len(rates) > 1:
        raise Incomparable("the processor takes one rate of frames for all of a sample's videos")
    if not older and len({len(sound) for sound in media.get("audio", ())}) > 1:
        raise Incomparable("the processor changes the end of a sound that is beside a longer one")
    return media | {"fps": rates.pop()} if rates else media


def _family(name: str, model_type: str, older: bool) -> Family:
    return Family(
        name,
        (model_type, f"{model_type}_thinker"),
        partial(_media, older=older),
        mrope=True,
        size_arguments=size_arguments,
        export=export_sampling,
        reference=partial(_reference, older=older),
        batching=lambda _: Batching(token_types=False),
        settings=("video_sound",),
        configured=_configured,
    )


QWEN2_5_OMNI = _family("qwen2.5-omni", "qwen2_5_omni", older=True)
QWEN3_OMNI = _family("qwen3-omni", "qwen3_omni_moe", older=False)
