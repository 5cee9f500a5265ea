"""The settings of `encode --generate`."""

from typing import Annotated, Literal

from msgspec import Meta

from mmprep.models.budgets import Budgets
from mmprep.settings import PATH, Inapplicable, Settings


class GenerationSettings(Settings, frozen=True, kw_only=True):
    generate: Annotated[
        Literal["video", "vace"] | None,
        Meta(description="Encode for a video generator. --model is then its text encoder."),
    ] = None
    tokenizer: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...],
        PATH,
        Meta(description="A further text encoder: NAME or NAME@LENGTH, like --model. Repeatable."),
    ] = ()
    clean: Annotated[
        tuple[str, ...],
        Meta(
            description="A step of caption cleaning: full (the default), basic, whitespace, lower "
            "or none. Repeatable."
        ),
    ] = ()
    keep_chinese: Annotated[
        bool, Meta(description="Let full cleaning keep Chinese characters.")
    ] = False
    frame_size: Annotated[
        Annotated[str, Meta(pattern=r"^[1-9]\d{0,3}x[1-9]\d{0,3}$")] | None,
        Meta(description="WIDTHxHEIGHT: scale and crop every target to this, so that they batch."),
    ] = None
    keep_last: Annotated[
        bool, Meta(description="Spread the frames over the whole video, whatever --fps says.")
    ] = False
    fps_in_caption: Annotated[
        bool, Meta(description="End each caption with the rate, as in ' 20 FPS.'")
    ] = False

    # A language model has these too, and `encode` has one flag for both.
    max_pixels: int | None = None
    max_frames: int | None = None
    fps: float | None = None
    image_as_video: int | None = None
    video_decoder: str = "av"

    def budgets(self) -> Budgets:
        return Budgets(max_pixels=self.max_pixels, max_frames=self.max_frames, fps=self.fps)

    def inapplicable(self) -> Inapplicable:
        inapplicable = {}
        if self.frame_size:
            inapplicable["max_pixels"] = "--frame-size, which fixes the size"
        if self.keep_last:
            inapplicable["fps"] = "--keep-last, which spreads the frames over the whole video"
        return inapplicable
