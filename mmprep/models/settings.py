"""The settings that say how a model sees a sample. None means the checkpoint's or preset's own."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from mmprep.errors import SettingsError
from mmprep.models.budgets import Budgets
from mmprep.settings import PATH, also

_Name = Annotated[str, Meta(min_length=1)]
_Token = Annotated[str, Meta(pattern=r"\S")]
_SmallCount = Annotated[int, Meta(ge=1, le=1_000_000)]


class ModelSettings(Budgets, frozen=True, kw_only=True):
    template: Annotated[
        _Name | None,
        PATH,
        Meta(description="A named template, a Jinja file, auto (the checkpoint's) or none."),
    ] = None
    system: Annotated[
        str | None, Meta(description="The system prompt of conversations that have none.")
    ] = None
    system_mode: Annotated[
        Literal["keep", "replace", "remove"],
        Meta(
            description="Keep the records' own system prompts, replace them by --system, or "
            "remove them and the template's default too."
        ),
    ] = "keep"
    tools: Annotated[
        _Name | None,
        PATH,
        also(list[dict[str, Any]]),
        Meta(description="Tools for conversations that have none: a JSON list, or a file of it."),
    ] = None
    template_arg: Annotated[
        tuple[_Name, ...],
        also(dict[str, Any]),
        Meta(description="NAME=VALUE for a Jinja template: enable_thinking=false. Repeatable."),
    ] = ()
    add_token: Annotated[
        tuple[_Token, ...],
        Meta(description="Add this token to the vocabulary, for the data to use. Repeatable."),
    ] = ()
    allow_token: Annotated[
        tuple[_Token, ...],
        Meta(
            description="Let the data use this control token, such as <|box_start|>. A * in it "
            "stands for any text. Repeatable."
        ),
    ] = ()
    processor_arg: Annotated[
        tuple[_Name, ...],
        also(dict[str, Any]),
        Meta(
            description="NAME=VALUE for the checkpoint's own processor, which then encodes the "
            "media: max_patches=6. Repeatable."
        ),
    ] = ()
    language: Annotated[
        _Name | None, Meta(description="For Whisper: the language of records that state none.")
    ] = None
    task: Annotated[
        Literal["transcribe", "translate"] | None,
        Meta(description="For Whisper: the task of records that state none."),
    ] = None
    video_sound: Annotated[
        bool, Meta(description="For the Qwen Omnis: interleave each video with its own sound.")
    ] = False
    targets: Annotated[
        Literal["answers", "last", "all", "original", "after-media", "with-newline", "none"],
        Meta(
            description="Which tokens are trained on. `with-newline` does as TRL and ms-swift, and "
            "`none` makes prompts for reinforcement learning."
        ),
    ] = "answers"
    split_answers: Annotated[
        bool,
        Meta(
            description="Make a document for each answer, which ends in it. For templates that "
            "drop the reasoning of earlier answers."
        ),
    ] = False
    page_images: Annotated[
        Annotated[int, Meta(ge=0, le=1_000_000)] | None,
        Meta(description="Keep only the first N images of a page. 0 keeps only its text."),
    ] = None
    caption_as_answer: Annotated[
        bool, Meta(description="Render a caption through the template, as the answer to its media.")
    ] = False
    media_position: Annotated[
        Literal["inline", "apart", "line", "front", "first", "written", "written-apart"] | None,
        Meta(description="Where a placeholder stands in its turn, and with which newlines."),
    ] = None
    image_start_end: Annotated[
        bool, Meta(description="Put <im_start> and <im_end> around each image and video.")
    ] = False
    placeholders: Annotated[
        Literal["tokens", "sentinels"] | None,
        Meta(description="Vocabulary ids, or -200 (image), -300 (video), -400 and -500 (sound)."),
    ] = None
    preset: Annotated[
        Literal["vila", "longvu", "nemo-qwen2-vl", "mindspeed-internvl", "audio-flamingo-3"] | None,
        Meta(description="Compose this trainer's template and media around --model's tokenizer."),
    ] = None
    vision_tower: Annotated[
        tuple[_Name, ...],
        PATH,
        Meta(description="Compose with this vision encoder: NAME or NAME@SIZE. Repeatable."),
    ] = ()
    audio_tower: Annotated[
        _Name | None, PATH, Meta(description="Compose with this Whisper-like sound encoder.")
    ] = None
    speech_tower: Annotated[
        _Name | None,
        PATH,
        Meta(description="Compose with this encoder for the sounds that records list as speech."),
    ] = None
    image_mode: Annotated[
        Literal["own", "stretch", "pad", "tiles", "s2", "smart"] | None,
        Meta(description="How an image is fitted to the vision towers."),
    ] = None
    thumbnail: Annotated[
        bool, Meta(description="In the mode tiles, add the whole image after several tiles.")
    ] = True
    s2_scale: Annotated[
        tuple[_SmallCount, ...],
        Meta(description="In the mode s2, each scale in pixels; by default 1, 2 and 3 tiles."),
    ] = ()
    tile_tokens: Annotated[
        _SmallCount | None,
        Meta(description="Tokens that a composed model makes of a tile or frame."),
    ] = None
    sam_frames: Annotated[
        bool, Meta(description="Also store images, and 100 frames a video, unresized in BGR.")
    ] = False
    points: Annotated[
        _SmallCount | None,
        Meta(description="Also store point prompts: a record's box or points, or a grid of N."),
    ] = None
    box_format: Annotated[
        Literal["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "internvl", "llava"] | None,
        Meta(description="Write boxes and points as this family does, in place of the model's."),
    ] = None
    box_grid: Annotated[
        Literal["upright", "stored"] | None,
        Meta(
            description="Boxes and points refer to the upright picture (the default), or to the "
            "file's pixels before its EXIF orientation."
        ),
    ] = None
    image_as_video: Annotated[
        _SmallCount | None, Meta(description="Encode each image as a video of this many frames.")
    ] = None
    snap_frames: Annotated[
        Annotated[float, Meta(gt=0, le=3600)] | None,
        Meta(
            description="Move each kept frame to a key frame at most so many seconds away, which "
            "is quicker to decode."
        ),
    ] = None
    video_decoder: Annotated[
        Literal["av", "decord"],
        Meta(description="decord rejects the files on which it could give wrong frames."),
    ] = "av"

    def __post_init__(self) -> None:
        # A recipe or Python can give these as what they stand for.
        tools: object = self.tools
        if isinstance(tools, list):
            structs.force_setattr(self, "tools", json.dumps(tools, ensure_ascii=False, default=str))
        for name in ("template_arg", "processor_arg"):
            if isinstance(given := getattr(self, name), dict):
                pairs = [f"{key}={json.dumps(value, default=str)}" for key, value in given.items()]
                structs.force_setattr(self, name, pairs)
        super().__post_init__()
        if self.split_answers and self.targets in ("last", "all", "none"):
            raise SettingsError(
                f"--split-answers trains on each answer once, unlike --targets {self.targets}; "
                "remove one of them"
            )

    def changed(self) -> dict[str, Any]:
        """Those of this class's settings that are not at their defaults, as they are saved."""
        saved, defaults = self.saved(), ModelSettings().saved()
        return {name: saved[name] for name, value in defaults.items() if saved[name] != value}

    @property
    def composed(self) -> bool:
        return bool(self.preset or self.vision_tower or self.audio_tower or self.speech_tower)


FOR_TOWERS = "image_mode", "thumbnail", "s2_scale", "tile_tokens", "sam_frames", "points"
"""The settings that only a composed model with a vision tower takes."""
FOR_SOME = "processor_arg", "language", "task", "video_sound"
"""Those that only a family takes which lists them."""
