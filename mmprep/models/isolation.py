"""Whether a model keeps packed documents apart: as its type did when tried, and by its config.

This does not import transformers, so that a trainer can ask it too.
"""

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from mmprep.format.batching import PACKED, Batching, Obstacle
from mmprep.format.model import ModelInfo
from mmprep.models.tried import tried

_RECURRENT = ("linear", "mamba", "conv", "recurrent", "hybrid", "ssm")
"""Parts of the names of layer types that carry a state from one token to the next."""
_LEAKS_UNDER_FLASH = ("gpt_neo",)
"""Their flash attention is told neither offsets nor positions."""
_LONGEST = ("max_length_q", "max_length_k")
WITHHELD = {"llava": _LONGEST, "kimi_k25": (*_LONGEST, "cu_seq_lens_q", "cu_seq_lens_k")}
"""By type, the keys that a model would hand to its encoder's flash attention too. Without any one
of the four, flash attention finds the documents in the positions. `make attention` finds these.
"""


def _as_tried(model_type: str) -> Batching:
    found = tried().get(model_type)
    return found.batching if found and found.batching else Batching("untried")


def thinker_of(config: Any) -> Any:
    """Of a model that also speaks, the part that writes text."""
    thinker = getattr(config, "thinker_config", None)
    return thinker if hasattr(thinker, "model_type") else config


def decoder_of(config: Any) -> Any:
    config = thinker_of(config)
    return getattr(config, "text_config", None) or config


def is_recurrent(config: Any) -> bool:
    decoder, names = decoder_of(config), ("layer_types", "layers_block_type", "block_types")
    layers = {str(layer) for name in names for layer in getattr(decoder, name, None) or ()}
    sized = any(getattr(decoder, name, None) for name in ("state_size", "mamba_d_state"))
    return any(word in layer for layer in layers for word in _RECURRENT) or (sized and not layers)


def batching_for(config: Any) -> Batching:
    """Many types wrap any decoder, so that one must have passed too."""
    batching, inner = _as_tried(config.model_type), decoder_of(config).model_type
    if is_recurrent(config):
        return replace(batching, obstacle="recurrent")
    if batching.obstacle:
        return batching
    known = inner in (config.model_type, tried()[config.model_type].decoder)
    if not known and _as_tried(inner).obstacle:
        return replace(batching, obstacle=_as_tried(inner).obstacle)
    return replace(batching, **_limits(decoder_of(config)))


def _limits(decoder: Any) -> dict[str, int | None]:
    # Llama 4 sharpens attention with a token's place, which it does not take from `position_ids`.
    tuned = getattr(decoder, "attn_temperature_tuning", False)
    rope = getattr(decoder, "rope_parameters", None) or {}
    rules = [rule for rule in (rope, *rope.values()) if isinstance(rule, dict)]
    # These take other frequencies once the highest position of a batch passes a length.
    lengths = [
        rule["original_max_position_embeddings"]
        if rule["rope_type"] == "longrope"
        else decoder.max_position_embeddings
        for rule in rules
        if rule.get("rope_type") in ("longrope", "dynamic")
    ]
    longest_row = decoder.floor_scale - 1 if tuned else None
    return {"longest_row": longest_row, "longest_pack": min(lengths, default=None)}


def batching_of(info: ModelInfo) -> Batching:
    """Folders that do not say were all packed once, whatever the type of their text model."""
    if info.batching is not UNSET:
        return info.batching
    return _as_tried(info.model_type) if info.family == "text" and info.model_type else PACKED


def known_obstacle(config: Any) -> Obstacle | None:
    """For a model that the shards do not name, such as the decoder of a composed one."""
    decoder, obstacle = decoder_of(config), batching_for(config).obstacle
    kernel = str(getattr(decoder, "_attn_implementation", None))
    if decoder.model_type in _LEAKS_UNDER_FLASH and "flash" in kernel:
        return "leaks"
    return obstacle if obstacle in ("recurrent", "leaks") else None


def config_of(model: Any) -> Any:
    """Wrappers (PEFT, DDP, FSDP, compile) come before what they wrap, with its config or none."""
    configs = (getattr(module, "config", None) for module in model.modules())
    return next((found for found in configs if hasattr(found, "model_type")), None)


def batching_with(info: ModelInfo, model: Any) -> Batching:
    """That of the shards, unless they would be packed and this model is known to mix them."""
    batching, config = batching_of(info), config_of(model)
    obstacle = config is not None and not batching.obstacle and known_obstacle(config)
    return Batching(obstacle) if obstacle and not batching.masks else batching
