"""From the names of text encoders to a `GenerationEncoder`. Only the parent process does this."""

import json
import re

import transformers

from mmprep.errors import SettingsError
from mmprep.format.generation import GenerationInfo, TextEncoder
from mmprep.format.manifest import digest
from mmprep.format.model import ModelInfo
from mmprep.generation.captions import STEPS
from mmprep.generation.encoder import GenerationEncoder
from mmprep.generation.pixels import Canvas
from mmprep.generation.settings import GenerationSettings
from mmprep.generation.tokenizer import CaptionTokenizer
from mmprep.models.pretrained import pretrained, require_usable
from mmprep.settings import suggest

_LONGEST = 1 << 16
_LENGTH = 512
"""For a tokenizer that states no usable maximum."""


def load_generation_encoder(name: str, settings: GenerationSettings) -> GenerationEncoder:
    cleaning = settings.clean or ("full",)
    for step in set(cleaning) - STEPS.keys():
        raise SettingsError(f"unknown --clean {step!r}; {suggest(step, STEPS)}")
    canvas = _canvas(settings)
    tokenizers = [_caption_tokenizer(name, "--model")]
    tokenizers += [_caption_tokenizer(other, "--tokenizer") for other in settings.tokenizer]
    encoders = tuple(tokenizer.encoder for tokenizer in tokenizers)
    definitions = [json.loads(tokenizer.definition) for tokenizer in tokenizers]
    info = ModelInfo(
        name=name,
        family=f"generate-{settings.generate}",
        model_type="",
        tokenizer=digest(definitions),
        template="",
        vocab_size=tokenizers[0].vocab_size,
        pad_id=encoders[0].pad_id,
        mrope=False,
        media={},
        processor={"video": json.loads(json.dumps(vars(canvas)))},
        generation=GenerationInfo(encoders, canvas.vace),
    )
    return GenerationEncoder(
        info, tokenizers, cleaning, settings.keep_chinese, settings.fps_in_caption, canvas
    )


def _canvas(settings: GenerationSettings) -> Canvas:
    """The defaults are those of Wan 2.1, which VACE builds on."""
    width, _, height = (settings.frame_size or "").partition("x")
    return Canvas(
        vace=settings.generate == "vace",
        max_pixels=480 * 832,
        size=(int(height), int(width)) if width else None,
        max_frames=81,
        fps=16.0,
        keep_last=settings.keep_last,
        still_frames=settings.image_as_video or 1,
        decoder=settings.video_decoder,
    ).within(settings.budgets())


def _caption_tokenizer(spec: str, flag: str) -> CaptionTokenizer:
    sized = re.fullmatch(r"(.+)@(\d{1,9})", spec)
    name = sized[1] if sized else spec
    hf_tokenizer = pretrained(transformers.AutoTokenizer, name, flag)
    require_usable(hf_tokenizer, name)
    stated = hf_tokenizer.model_max_length if hf_tokenizer.model_max_length <= _LONGEST else _LENGTH
    length, empty = int(sized[2]) if sized else stated, tuple(hf_tokenizer.encode(""))
    if not len(empty) < length <= _LONGEST:
        raise SettingsError(f"{flag} {spec}: give a length from {len(empty) + 1} to {_LONGEST}")
    definition = json.loads(hf_tokenizer.backend_tokenizer.to_str())
    definition.update(truncation=None, padding=None)
    controls = {t["id"]: t["content"] for t in definition["added_tokens"] if t["special"]}
    pad_id = (
        hf_tokenizer.eos_token_id
        if hf_tokenizer.pad_token_id is None
        else hf_tokenizer.pad_token_id
    )
    encoder = TextEncoder(length, pad_id or 0, hf_tokenizer.padding_side == "left", empty)
    return CaptionTokenizer(json.dumps(definition), controls, encoder, hf_tokenizer.truncation_side)
