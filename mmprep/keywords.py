"""The keywords of `mmprep.api`, for type checkers. `make schema` writes this file."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Required, TypedDict

Path = str | os.PathLike[str]


class RunKeywords(TypedDict, total=False):
    workers: int
    engine: Literal["local", "ray", "in-process"]
    max_rejects: float
    strict: bool
    overwrite: bool
    reuse: bool
    time_limit: float
    memory_limit: float | None
    retry_rejects: bool
    check_disk: bool


class IngestKeywords(RunKeywords, total=False):
    subset: str | Sequence[str]
    split: str | Sequence[str]
    revision: str | None
    media_root: Path | Sequence[Path]
    redirect: str | Sequence[str]
    by_name: bool
    check_media: bool
    allow_remote: bool
    format: str | None
    column: str | Sequence[str]
    keep: str | Sequence[str]
    ignore: str | Sequence[str]
    placeholders: bool
    user: str | Sequence[str]
    assistant: str | None
    seed: int
    box_units: Literal["pixels", "0-1", "0-1000"] | None
    box_layout: Literal["xyxy", "xywh", "cxcywh"] | None
    delimiter: str | None
    encoding: str | None
    allow_pickle: bool
    fraction: str | None
    limit: int | None
    transform: str | None
    where: str | Sequence[str]
    dedup: bool
    recaption: Path | None


class EncodeKeywords(RunKeywords, total=False):
    min_pixels: int | None
    max_pixels: int | None
    video_min_pixels: int | None
    video_max_pixels: int | None
    total_pixels: int | None
    min_tiles: int | None
    max_tiles: int | None
    total_tiles: int | None
    frame_sampling: (
        Literal["uniform", "stride", "segments", "middles", "periods", "qwen", "target-rate"] | None
    )
    fps: float | None
    min_frames: int | None
    max_frames: int | None
    total_frames: int | None
    max_windows: int | None
    window_overlap: float | None
    audio_level: Literal["keep", "peak", "peak-int16"] | None
    audio_channel: Literal["mean", "first", "first-unless-mp3"] | None
    template: Path | None
    system: str | None
    system_mode: Literal["keep", "replace", "remove"]
    tools: list[dict[str, Any]] | Path | None
    template_arg: dict[str, Any] | str | Sequence[str]
    add_token: str | Sequence[str]
    allow_token: str | Sequence[str]
    processor_arg: dict[str, Any] | str | Sequence[str]
    language: str | None
    task: Literal["transcribe", "translate"] | None
    video_sound: bool
    targets: Literal["answers", "last", "all", "original", "after-media", "with-newline", "none"]
    split_answers: bool
    page_images: int | None
    caption_as_answer: bool
    media_position: (
        Literal["inline", "apart", "line", "front", "first", "written", "written-apart"] | None
    )
    image_start_end: bool
    placeholders: Literal["tokens", "sentinels"] | None
    preset: (
        Literal["vila", "longvu", "nemo-qwen2-vl", "mindspeed-internvl", "audio-flamingo-3"] | None
    )
    vision_tower: Path | Sequence[Path]
    audio_tower: Path | None
    speech_tower: Path | None
    image_mode: Literal["own", "stretch", "pad", "tiles", "s2", "smart"] | None
    thumbnail: bool
    s2_scale: Sequence[int]
    tile_tokens: int | None
    sam_frames: bool
    points: int | None
    box_format: Literal["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "internvl", "llava"] | None
    box_grid: Literal["upright", "stored"] | None
    image_as_video: int | None
    snap_frames: float | None
    video_decoder: Literal["av", "decord"]
    generate: Literal["video", "vace"] | None
    tokenizer: Path | Sequence[Path]
    clean: str | Sequence[str]
    keep_chinese: bool
    frame_size: str | None
    keep_last: bool
    fps_in_caption: bool
    model: Required[Path]
    store: Literal["decoded", "compact"]
    seed: int
    limit: int | None


class PrecomputeKeywords(RunKeywords, total=False):
    model: Path
    features: bool
    reference_logprobs: bool
    device: str
    dtype: Literal["auto", "float32", "bfloat16", "float16"]


class PackKeywords(RunKeywords, total=False):
    seq_len: Required[int]
    align: int
    layout: Literal["packed", "rows"]
    fair: bool
    documents_per_pack: int | None
    media_per_pack: int | None
    patches_per_pack: int | None
    overlong: Literal["reject", "exchanges", "proportional", "split"]
    token_budget: int | None
    validation: float
    validation_by: str | None
    overlap: Literal["drop", "keep"]
    exclude_ids: Path | Sequence[Path]
    where: str | Sequence[str]
    dedup: Literal["exact", "near"] | None
    decontaminate: Path | Sequence[Path]
    max_distance: float
    min_containment: float
    loss_weight: str | Sequence[str]
    mix_roles: bool
    media: Literal["copy", "link"]
    shard_mb: float
    seed: int
