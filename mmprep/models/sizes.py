"""How large a checkpoint's decoder and encoders are, from its config."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from mmprep.format.layouts import Layout
from mmprep.format.work import USUAL_SIZES, ModelSizes, Stack
from mmprep.models.isolation import decoder_of, thinker_of


def sizes_of(config: Any, media: Mapping[str, Layout], in_tokens: bool) -> ModelSizes:
    """`in_tokens` says that an item's `cost` counts its placeholders, not its encoder's inputs."""
    whole, encoders = thinker_of(config), {}
    for kind, layout in media.items():
        hears = layout.holds == "sound"
        tower = getattr(whole, "audio_config" if hears else "vision_config", None)
        usual = USUAL_SIZES.encoders["audio" if hears else "image"]
        positions = _positions_a_token(whole, tower) if in_tokens else usual.positions_a_cost
        encoders[kind] = replace(_stack(tower) or usual, positions_a_cost=positions)
    decoder = decoder_of(config)
    return ModelSizes(
        _stack(decoder, _size(decoder, "vocab_size")) or USUAL_SIZES.decoder, encoders
    )


def _size(config: Any, *names: str) -> int:
    """The first of these that it has. Where it differs by layer, the mean."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    for name in names:
        value = (
            [getattr(layer, name, None) for layer in layers]
            if len(layers) > 1
            else getattr(layers[0], name, None)
        )
        values: Any = value if isinstance(value, list | tuple) else [value]
        if values and all(isinstance(number, int | float) and number > 0 for number in values):
            return round(sum(values) / len(values))
    return 0


def _stack(config: Any, outputs: int = 0) -> Stack | None:
    width = _size(config, "embed_dim", "d_model", "hidden_size")
    layers = _size(config, "num_hidden_layers", "depth", "encoder_layers")
    if not (width and layers):
        return None
    heads = _size(config, "num_attention_heads", "num_heads", "encoder_attention_heads") or 1
    head = _size(config, "head_dim") or width // heads
    projections = 2 * width * head * (heads + (_size(config, "num_key_value_heads") or heads))
    inner = _size(config, "intermediate_size", "encoder_ffn_dim") or 4 * width
    if experts := _size(config, "num_experts_per_tok"):
        inner = experts * (_size(config, "moe_intermediate_size") or inner)
    activation = str(getattr(config, "hidden_act", ""))
    gated = activation == "silu" or hasattr(config, "hidden_activation")
    position = layers * (projections + (2 + gated) * width * inner) + width * outputs
    unlimited, windowed, window = _attending(config, layers)
    pair = 2 * heads * head
    return Stack(position, pair * unlimited, pair * windowed, window)


def _attending(config: Any, layers: int) -> tuple[int, int, int]:
    """The layers that attend without a limit, those that do within a window, and its size."""
    if (full := getattr(config, "fullatt_block_indexes", None)) is not None:
        side = _size(config, "window_size") // (_size(config, "patch_size") or 1)
        return min(len(full), layers), max(layers - len(full), 0), side**2
    window = _size(config, "sliding_window", "attention_chunk_size")
    usual = "sliding_attention" if window else "full_attention"
    types = list(getattr(config, "layer_types", None) or [usual] * layers)
    windowed = types.count("sliding_attention") + types.count("chunked_attention")
    return types.count("full_attention"), windowed, window


def _positions_a_token(config: Any, tower: Any) -> float:
    merging = "spatial_merge_size", "scale_factor", "pooling_kernel_size", "merge_size"
    return float((_size(tower, *merging) or _size(config, *merging) or 1) ** 2)
