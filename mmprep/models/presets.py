"""The table of presets: what each trainer builds around a language model's tokenizer."""

from dataclasses import dataclass, field, replace

from mmprep.format.layouts import Normalisation
from mmprep.media.resize import PILLOW_BICUBIC
from mmprep.models.budgets import Budgets
from mmprep.models.families.qwen_vl import MARKERS
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.squares import Square

_HALF = Normalisation(1 / 255, (0.5,) * 3, (0.5,) * 3)
_IMAGENET = Normalisation(1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_CLIP = Normalisation(
    1 / 255, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
)


@dataclass(frozen=True)
class Preset:
    """The defaults are those of a model that is composed without one."""

    template: str = "auto"
    position: str | None = None
    """Of placeholders, if not the template's own."""
    trim: bool = False
    placeholders: str | None = None
    """None means tokens if the vocabulary has them, and otherwise sentinels."""
    budgets: Budgets = field(default_factory=Budgets)

    towers: tuple[Square, ...] = ()
    """For when no --vision-tower is given."""
    resample: str | None = None
    """In place of the towers' own filters."""
    image_mode: str | None = None
    image: Markup = field(default_factory=lambda: Markup("<image>"))
    video: Markup = field(default_factory=lambda: Markup("<video>"))
    pool: int = 1
    """The projector merges this many features each way, rounding up."""
    tile_tokens: int | None = None
    end_tokens: int = 0
    """What the encoder adds to the features of each placeholder."""
    after_tile: str | None = None
    """The text after each tile, in the mode `tiles`."""
    pads_frames: bool = False
    """Where images are tiled, frames are padded to a square instead of stretched."""
    shares_tiles: bool = False
    flags_key: str | None = None
    sampling: str = "uniform"
    """Of frames as squares. Patches are sampled as Qwen's."""
    box_format: str | None = None
    tokens_per_second: float | None = None
    """Of Qwen2.5-VL, whose positions follow a video's clock."""

    sound_bands: int | None = None
    speech_bands: int | None = None
    """For when no --audio-tower or --speech-tower is given."""
    sound: Markup = field(default_factory=lambda: Markup("<sound>"))
    numbered_sound: Markup | None = None
    """For one that a record names as `<sound-2>`."""
    token_step: int = 1


_QWEN = Markup("<|image_pad|>", *MARKERS), Markup("<|video_pad|>", *MARKERS)
_INTERNVL = Markup("<IMG_CONTEXT>", "<img>", "</img>")
TEMPLATE_MARKUP = {
    "qwen2-vl": _QWEN,
    "internvl2_5": (_INTERNVL, replace(_INTERNVL, separator="\n", label="Frame-{}: ")),
    "internvit_qwen3": (_QWEN[0], replace(_QWEN[0], separator="\n", label="Frame-{}: ")),
}
"""The templates that bring their own way to write images and videos."""

PRESETS = {
    "vila": Preset(
        position="first",
        trim=True,
        placeholders="tokens",
        towers=(Square(448, 14, _HALF, PILLOW_BICUBIC),),
        resample=PILLOW_BICUBIC,
        image_mode="tiles",
        image=Markup("<image>", separator=""),
        video=Markup("<image>", separator=""),
        pool=3,
        end_tokens=1,  # The embedding of a newline.
        after_tile="\n",
        sampling="vila",
    ),
    "longvu": Preset(
        template="qwen",
        placeholders="sentinels",
        towers=(Square(384, 14, _HALF, PILLOW_BICUBIC), Square(378, 14, _IMAGENET, PILLOW_BICUBIC)),
        resample=PILLOW_BICUBIC,
        image_mode="pad",
        video=Markup("<image>"),
        tile_tokens=12 * 13,  # Its 144 queries, and a newline after each row of them.
        sampling="stride",
    ),
    "nemo-qwen2-vl": Preset(
        template="qwen2-vl",
        position="written",
        placeholders="sentinels",
        towers=(Square(448, 14, _CLIP, "bicubic"),),
        image_mode="smart",
        image=_QWEN[0],
        video=_QWEN[1],
        box_format="qwen2-vl",
    ),
    "mindspeed-internvl": Preset(
        template="internvl2_5",
        placeholders="tokens",
        towers=(Square(448, 14, _IMAGENET, PILLOW_BICUBIC),),
        resample=PILLOW_BICUBIC,
        image_mode="tiles",
        image=TEMPLATE_MARKUP["internvl2_5"][0],
        video=TEMPLATE_MARKUP["internvl2_5"][1],
        pool=2,
        pads_frames=True,
        shares_tiles=True,
        flags_key="image_flags",
        sampling="segments",
        box_format="internvl",
    ),
    "audio-flamingo-3": Preset(
        position="front",
        trim=True,
        placeholders="tokens",
        budgets=Budgets(audio_level="peak-int16", audio_channel="first-unless-mp3"),
        sound_bands=128,
        speech_bands=80,
        sound=Markup("<sound>", separator=""),
        numbered_sound=Markup("<sound>", separator="\n"),
        token_step=10,
    ),
}
