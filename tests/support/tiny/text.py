"""The text types' exceptions to the general rules."""

from tests.support.tiny.configs import EXPERTS, HEAD, WIDTH, WINDOW
from tests.support.tiny.spec import Spec

UNBUILDABLE = {
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"),
        "it drafts from another model's states, and takes no ids of its own",
    ),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "it predicts sound codes, not text"),
}

BOS = Spec(tokenizer="bos")
METASPACE = Spec(tokenizer="metaspace")
SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
CONV = {"layer_types": ["conv", "full_attention"]}
GEMMA4 = {"global_head_dim": 2 * HEAD}

# Settings for a text config, wherever it stands: the multimodal table shares them.
COHERE_COMPASS = SLIDING | {
    "rope_parameters": {
        kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
        for kind in SLIDING["layer_types"]
    }
}
DOTS3 = {
    "head_dim": 4 * HEAD,
    "qk_nope_head_dim": 3 * HEAD,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_q_lora_rank": 32,
    "swa_kv_lora_rank": 32,
    "swa_head_dim": 4 * HEAD,
    "swa_qk_nope_head_dim": 3 * HEAD,
    "swa_v_head_dim": HEAD,
}
GEMMA3N = {"intermediate_size": 96, "num_kv_shared_layers": 2}
INKLING_LOOP = {
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid"] * 2,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 3,
}
LFM2 = CONV | {"full_attn_idxs": [1]}
MINIMAX_M3 = {
    "layer_types": ["full_attention", "minimax_m3_sparse"],
    "index_n_heads": 2,
    "index_block_size": 4,
    "index_topk_blocks": 4,
}
QWEN4_MOE = {
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 256,
    "split_ngram_parts": 2,
    "number_of_conv_states": 3,
}

SPECS = {
    "bamba": Spec(config={"attn_layer_indices": [1]}),
    "blt": Spec(
        config={
            "use_cache": False,  # its config lacks the layer count that a cache asks for
            "encoder_hash_byte_group_vocab": 64,
            "encoder_config.hidden_size_global": WIDTH,
            "decoder_config.hidden_size_global": WIDTH,
        }
    ),
    "cohere_compass_text": BOS.but(config=COHERE_COMPASS),
    "dbrx": Spec(config={"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0}),
    "dory": Spec(
        config={
            "num_hidden_layers": 4,
            "layer_types": SLIDING["layer_types"] * 2,
            "n_input_layers": 1,
            "n_recurrent_layers": 2,
            "n_output_layers": 1,
        }
    ),
    "dots1": Spec(config={"n_routed_experts": EXPERTS, "n_shared_experts": 1}),
    "dots3_note_text": Spec(config=DOTS3),
    "falcon_h1": Spec(config={"mamba_d_ssm": 2 * WIDTH}),
    "flint": Spec(config={"mlp_only_layers": [0]}),
    "gemma": BOS,
    "gemma2": BOS,
    "gemma3_text": BOS,
    "gemma3n_text": BOS.but(config=GEMMA3N),
    "gemma4_text": BOS.but(config=GEMMA4),
    "gemma4_unified_text": BOS.but(config=GEMMA4),
    "gpt_neo": Spec(config={"attention_types": [[["global", "local"], 1]], "window_size": WINDOW}),
    "granitemoehybrid": Spec(config={"layer_types": ["linear_attention", "full_attention"]}),
    "hrm_text": Spec(config={"num_layers_per_stack": None, "L_cycles": 1}),
    "hunyuan_v1_moe": Spec(config={"num_experts": EXPERTS}),
    "inkling2_loop_text": Spec(config=INKLING_LOOP),
    "jamba": METASPACE.but(config={"attn_layer_period": 2, "attn_layer_offset": 1}),
    "kolibri1_1": Spec(
        config={
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
            "index_layers": [1],
            "kv_source_layers": [0, 1, 1],
            "mlp_only_layers": [0],
            "index_num_heads": 2,
            "index_pool_size": 32,
            "index_compression": 4,
            "index_num_local_tokens": 4,
            "index_num_sink_tokens": 2,
        }
    ),
    "laguna": Spec(config=SLIDING | {"num_attention_heads_per_layer": [6, 4]}),
    "lfm2": BOS.but(config=LFM2),
    "lfm2_moe": BOS.but(config=CONV),
    "llama": METASPACE,
    "llama4_text": BOS,
    "longcat_flash": Spec(config={"qk_head_dim": None, "zero_expert_num": 2}),
    "mamba2": Spec(config={"num_heads": 2 * WIDTH // HEAD}),
    "mellum": Spec(config=SLIDING),
    "minimax": Spec(config={"block_size": 16}),
    "minimax_m3_vl_text": Spec(config=MINIMAX_M3),
    "ministral": BOS.but(config=SLIDING),
    "mistral": METASPACE,
    "mixtral": METASPACE,
    "modernbert-decoder": Spec(config={"local_attention": 2 * WINDOW}),
    "phi3": METASPACE,
    "qwen4_exp_text": Spec(config=QWEN4_MOE),
    "qwen4_moe_text": Spec(config=QWEN4_MOE),
    "recurrent_gemma": BOS.but(config={"num_hidden_layers": 3}),
    "reformer": Spec(
        config={
            "attn_layers": ["local", "lsh"],
            "axial_pos_embds_dim": [16, 48],
            "hash_seed": 0,
            "num_buckets": 4,
        }
    ),
    "roc_bert": Spec(
        config={
            "enable_pronunciation": False,
            "enable_shape": False,
            "shape_vocab_size": 8,
            "pronunciation_vocab_size": 8,
        }
    ),
    "rwkv": Spec(config={"attention_hidden_size": WIDTH}),
    "xlm": Spec(config={"causal": True}),
    "xlstm": Spec(config={"hidden_size": 2 * WIDTH, "embedding_dim": 2 * WIDTH}),
    "xmod": Spec(config={"default_language": "en_XX"}),
    # Zamba ties its shared block between hybrid layers, and so needs two.
    "zamba": METASPACE.but(
        config={
            "num_hidden_layers": 3,
            "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
            "attention_hidden_size": None,
            "attention_head_dim": None,
            "num_key_value_heads": 4,
        }
    ),
}
