"""Whether shards fit a model. This reads its config, and does not import transformers."""

import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from mmprep.errors import SettingsError
from mmprep.format.layouts import MelWindows, ModelInfo, Patches, Tiles

Comparison = tuple[str, Any, Any]
"""What is compared, its value in the shards, and that in the model or None."""

_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}
_UNEMBEDDED = {"gemma3_text": 1}
"""Tokens that end a published tokenizer and have no rows: here `<image_soft_token>`, 262,144."""


def check_model(folder: str, info: ModelInfo, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise SettingsError(f"check takes a torch model, not {type(model).__name__}")
    if info.generation:
        raise SettingsError(f"{folder} holds generation data, which is for no one model to check")
    # Wrappers (PEFT, DDP, FSDP, compile) come before what they wrap, and have its config or none.
    configs = (getattr(module, "config", None) for module in model.modules())
    config = next((own for own in configs if hasattr(own, "model_type")), None)
    problems = list(_family(info, config)) or [
        *_vocabulary(info, model, config),
        *(
            f"{what} is {ours} in the shards and {theirs} in the model"
            for what, ours, theirs in _media(info, config)
            if theirs is not None and theirs != ours
        ),
    ]
    if problems:
        raise SettingsError(
            f"{folder} was encoded for {info.name}, and does not fit this model: "
            f"{'; '.join(problems)}. Load that checkpoint, or encode again with this one as --model"
        )


def _family(info: ModelInfo, config: Any) -> Iterator[str]:
    """A composed model, or a bare tokenizer, has no type to compare."""
    if not info.model_type or config is None:
        return
    # A subclass may have a type of its own. Text alone also serves a model that has towers.
    configs = [config] if info.media else [config, getattr(config, "text_config", None)]
    types = {getattr(kind, "model_type", "") for own in configs for kind in type(own).__mro__}
    types.add(config.model_type)
    if info.model_type.replace("_moe", "") not in {own.replace("_moe", "") for own in types}:
        yield f"it is of type {config.model_type!r}, not {info.model_type!r}"


def _vocabulary(info: ModelInfo, model: nn.Module, config: Any) -> Iterator[str]:
    # Not the weights' shapes, which ZeRO and FSDP change. The largest table is that of the tokens.
    rows = max((getattr(module, "num_embeddings", 0) for module in model.modules()), default=0)
    if not rows:
        return
    if lacking := [token for token, number in info.added_tokens.items() if number >= rows]:
        yield (
            f"its {rows:,} embeddings lack {len(lacking)} added token(s), such as {lacking[0]}; "
            f"call model.resize_token_embeddings({info.vocab_size})"
        )
        return
    least = info.vocab_size - _UNEMBEDDED.get(getattr(config, "model_type", ""), 0)
    # Many tables are padded, to a multiple that suits the hardware.
    if not least <= rows <= info.vocab_size * 1.1 + 1024:
        yield f"it has {rows:,} embeddings for a vocabulary of {info.vocab_size:,}"


def _media(info: ModelInfo, config: Any) -> Iterator[Comparison]:
    vision, image = getattr(config, "vision_config", None), info.media.get("image")
    for kind, layout in info.media.items():
        # Some models take frames as images, whatever id their config has for a video.
        if not (kind == "video" and image and image.token_id == layout.token_id):
            theirs = getattr(config, f"{kind}_token_id", None)
            yield f"the {kind} placeholder's id", layout.token_id, theirs
        if isinstance(layout, Patches):
            yield from _patches(kind, layout, vision)
            if rate := info.processor[kind].get("tokens_per_second"):
                yield "tokens_per_second", rate, getattr(vision, "tokens_per_second", None)
        elif isinstance(layout, MelWindows) and kind == "audio":
            audio = getattr(config, "audio_config", None)
            yield "the number of mel bands", layout.bands, getattr(audio, "num_mel_bins", None)
            if positions := getattr(audio, "max_source_positions", None):
                yield "a window's number of frames", layout.window_frames, 2 * positions
        # A composed model may run a tower at any size, and pool its features in any way.
        elif isinstance(layout, Tiles) and vision and info.model_type:
            yield f"the {kind} tile size", layout.size, _side(vision, "image_size")
            tokens = _tile_tokens(layout, config)
            yield f"the number of tokens for each {kind} tile", layout.tokens_per_tile, tokens


def _patches(kind: str, layout: Patches, vision: Any) -> Iterator[Comparison]:
    yield f"the {kind} patch size", layout.patch_size, _side(vision, "patch_size")
    yield f"the {kind} merge size", layout.merge_size, _side(vision, "spatial_merge_size")
    frames = _side(vision, "temporal_patch_size")
    yield f"the {kind} temporal patch size", layout.temporal_patch_size, frames


def _side(vision: Any, name: str) -> int | None:
    value = getattr(vision, name, None)
    return int(value[0]) if isinstance(value, list | tuple) else value


def _tile_tokens(layout: Tiles, config: Any) -> int | None:
    """As the model's own code makes them. None where that is unknown."""
    if not (patch := _side(config.vision_config, "patch_size")):
        return None
    side = layout.size // patch
    match config.model_type:
        case "idefics3" | "smolvlm":
            return int(side**2 // config.scale_factor**2)
        case "internvl":
            return int(side * config.downsample_ratio) ** 2
        case "llava_onevision":
            return math.ceil(side / 2) ** 2 if layout.form == "videos" else side**2
        case "llava" if config.vision_config.model_type in _CLASS_TOKENS:
            dropped: bool = config.vision_feature_select_strategy == "default"
            return side**2 + _CLASS_TOKENS[config.vision_config.model_type] - dropped
    return None
