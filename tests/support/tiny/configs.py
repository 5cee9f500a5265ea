"""Shrinks a default config by the names of its fields, keeping each kind of layer."""

import copy
import dataclasses

from transformers import PreTrainedConfig

WIDTH, HEADS, HEAD, LAYERS, EXPERTS, WINDOW = 64, 4, 16, 2, 4, 12
PATCHES = 4  # along the side of a tile


def _each(value, names):
    return dict.fromkeys(names.split(), value)


DEPTHS = _each(
    LAYERS,
    """num_hidden_layers num_layers n_layer n_layers layers depth encoder_layers decoder_layers
    num_decoder_layers num_encoder_layers num_blocks encoder_num_hidden_layers
    decoder_num_hidden_layers conf_num_hidden_layers resampler_depth num_global_layers""",
)

PICKED = _each(2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts")
# Some models fail on their own config's None for these.
REQUIRED = ("head_dim", "num_key_value_heads", "num_experts_per_tok")

# One width for everything, so that towers, projectors and decoders fit without being told.
SIZES = {
    **DEPTHS,
    **_each(
        WIDTH,
        """hidden_size d_model n_embd embed_dim hidden_dim dim emb_dim embedding_size embedding_dim
        out_hidden_size text_hidden_size encoder_hidden_size vision_hidden_size decoder_hidden_size
        audio_hidden_size projection_dim projector_hidden_size projection_hidden_size output_dim
        projection_hidden_dim word_embed_proj_dim image_text_hidden_size pooler_output_size
        adapter_in_dim adapter_out_dim adapter_input_size output_proj_dims projector_input_dim
        projector_output_dim moe_hidden_size ple_embed_dim lru_width mm_embed_dim upsample_groups
        image_token_embed_dim codebook_dim vector_quantization_hidden_dimension ext_pw_out_channel
        depthwise_separable_out_channel""",
    ),
    **_each(
        96,
        """intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff mlp_dim n_inner dff
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size alignment_intermediate_size
        projection_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        dim_ff d_inner feed_forward_size""",
    ),
    **_each(
        32,
        """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size share_expert_dim
        kv_lora_rank q_lora_rank base_channels latent_channels output_channels
        subpatch_hidden_size nemo_conv_channels
        subsampling_conv_channels expert_ffn_hidden_size o_lora_rank""",
    ),
    **_each(
        HEADS,
        """num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads
        decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads
        encoder_num_key_value_heads decoder_num_key_value_heads conf_num_attention_heads
        swa_num_attention_heads num_sliding_attention_heads resampler_n_heads linear_num_heads
        linear_num_value_heads""",
    ),
    **_each(2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads"),
    **_each(
        HEAD,
        """head_dim d_kv dim_head swa_head_dim resampler_head_dim v_head_dim qk_nope_head_dim
        qk_rope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        d_head attention_head_size indexer_head_dim query_pre_attn_scalar kv_channels""",
    ),
    **_each(
        8,
        """hidden_size_per_layer_input laurel_rank hc_lowrank loop_gate_rank rotary_dim num_filters
        downsample_hidden_size ssm_state_size state_size mamba_d_state mamba_num_heads
        mamba_n_heads mamba_dt_rank time_step_rank num_query_tokens latent_query_num
        resampler_n_latents""",
    ),
    **_each(HEAD, "mamba_head_dim mamba_d_head mamba_chunk_size"),
    **_each(EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **PICKED,
    **_each(
        1,
        """n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace
        num_dense_layers num_res_blocks n_layers_per_attn_res_block""",
    ),
    **_each(
        WINDOW, "sliding_window sliding_window_size attention_chunk_size attention_window_size"
    ),
    **_each(16, "index_topk indexer_budget chunk_size log_scaling_n_floor rel_extent"),
    "index_head_dim": 32,
    # With few heads, many scores are 0, and which of those are chosen depends on a row's length.
    **_each(32, "index_n_heads indexer_n_heads"),
    "position_embedding_size": 1024,
    "num_kv_shared_layers": 0,
    "num_nextn_predict_layers": 0,
}

# Published values suit far wider models, and would flatten or sharpen these too much.
SCALES = {
    "logit_scale": 0.5,
    "logits_scaling": 2.0,
    "logits_mup_width_multiplier": 2.0,
    "output_multiplier": 0.5,
    "attention_multiplier": 0.25,
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.8,
}

VOCABULARIES = (
    "vocab_size",
    "vocab_size_per_layer_input",
    "unpadded_vocab_size",
    "decoder_vocab_size",
)

LAYER_LISTS = {
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
    "deepstack_visual_indexes": [0, 1],
    "cross_attention_layers": [1],
    "intermediate_layers_indices": [0],
}


def shrink(config, vocabulary, token_id):
    """The arguments of a tiny `config`. `token_id` gives the id for a field's name, or None."""
    names = [each.name for each in dataclasses.fields(config)]
    names = [config.attribute_map.get(name, name) for name in names]
    values = {name: vars(config)[name] for name in names if name in vars(config)}
    kept = _layers_to_keep(values)
    depth = _depth(values)
    small = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            value = shrink(value, vocabulary, token_id) | {"model_type": value.model_type}
        elif name in VOCABULARIES:
            value = value and vocabulary
        elif name.endswith(("_id", "_token_index")) and token_id(name, value) is not None:
            value = token_id(name, value)
        elif name in LAYER_LISTS:
            value = LAYER_LISTS[name]
        elif _is_per_layer(name, value, depth) and list(value) == list(range(depth)):
            value = list(range(len(kept)))
        elif _is_per_layer(name, value, depth):
            value = [value[index] for index in kept]
        elif name in DEPTHS and value == depth:
            value = len(kept)
        elif name in SIZES and type(value) is int and value > 0:
            value = min(value, SIZES[name]) if name in PICKED else SIZES[name]
        elif name in REQUIRED and value is None:
            value = SIZES[name]
        elif name in SCALES and value:
            value = SCALES[name]
        small[name] = copy.deepcopy(value)
    _shrink_tiles(small)
    # Latent attention has a key for each head, and some towers cannot group theirs.
    if "num_key_value_heads" in small and ("kv_lora_rank" in small or "patch_size" in small):
        small["num_key_value_heads"] = HEADS
    return small


def assign(values, path, value):
    """Sets a dotted path in nested dictionaries."""
    *parents, name = path.split(".")
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
    values[name] = copy.deepcopy(value)


def _depth(values):
    return next((values[name] for name in DEPTHS if type(values.get(name)) is int), None)


def _is_per_layer(name, value, depth):
    return isinstance(value, list | tuple) and len(value) == depth and "token" not in name


def _layers_to_keep(values):
    """The first layer of each kind, and the earliest others up to `LAYERS`."""
    depth = _depth(values) or 0
    lists = [
        value
        for name, value in values.items()
        if _is_per_layer(name, value, depth) and list(value) != list(range(depth))
    ]
    first = {}
    for index in range(depth):
        first.setdefault(repr([each[index] for each in lists]), index)
    others = [index for index in range(depth) if index not in first.values()]
    return sorted([*first.values(), *others[: max(0, LAYERS - len(first))]])


def _shrink_tiles(values):
    patch, size = values.get("patch_size"), values.get("image_size")
    if patch == 32:
        patch = values["patch_size"] = 14
    if patch and size:
        side = PATCHES * (patch if isinstance(patch, int) else patch[0])
        values["image_size"] = side if isinstance(size, int) else [side, side]
