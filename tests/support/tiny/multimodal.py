"""The multimodal types' exceptions to the general rules."""

from dataclasses import replace

from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

from tests.support.tiny import text
from tests.support.tiny.configs import EXPERTS, HEADS, WIDTH, WINDOW
from tests.support.tiny.processors import FRAMES, TILES, pinpoints
from tests.support.tiny.spec import Spec

UNBUILDABLE = {
    "pi0": "it predicts a robot's actions, not text",
    "pi05": "it predicts a robot's actions, not text",
}


def _id(token):
    return lambda tokenizer: tokenizer.convert_tokens_to_ids(token)


def _square(side):
    return {"height": side, "width": side}


def _mrope(*sections, **more):
    """Sections that add up to half of a head's rotary dimensions."""
    values = {"mrope_section": list(sections), **more}
    return {f"text_config.rope_parameters.{name}": value for name, value in values.items()}


def _under(parent, config):
    return {f"{parent}.{path}": value for path, value in config.items()}


def _text(config):
    return _under("text_config", config)


def _classes(processor=None, images=None, videos=None, sounds=None):
    names = {
        "processor": processor and f"{processor}Processor",
        "image_processor": images and f"{images}ImageProcessor",
        "video_processor": videos and f"{videos}VideoProcessor",
        "feature_extractor": sounds and f"{sounds}FeatureExtractor",
    }
    return {part: name for part, name in names.items() if name}


def _grid(form):
    return tuple(form.format(row, column) for row in range(1, 7) for column in range(1, 7))


PLAIN = Spec(chat=False)
# These video processors' budgets count the pixels of all frames together.
WHOLE_VIDEO = {"size": {"shortest_edge": 16 * 1024, "longest_edge": FRAMES * 12 * 1024}}
VISION = Spec(
    image="<|vision_start|><|image_pad|><|vision_end|>",
    video="<|vision_start|><|video_pad|><|vision_end|>",
)
QWEN2 = VISION.but(config=_mrope(2, 3, 3))
QWEN3 = VISION.but(
    classes=_classes("Qwen3VL", "Qwen2VL", "Qwen3VL"),
    config=_mrope(4, 2, 2, mrope_interleaved=True),
    videos=WHOLE_VIDEO,
)
QWEN3_5 = QWEN3.but(
    config={"text_config.head_dim": 32} | _mrope(2, 1, 1, partial_rotary_factor=0.25)
)
QWEN4 = QWEN3_5.but(config={"text_config.indexer_head_dim": 32})
QWEN4_MOE = QWEN4.but(config=_text(text.QWEN4_MOE))
THINKER = Spec(
    image="<|vision_bos|><|IMAGE|><|vision_eos|>",
    video="<|vision_bos|><|VIDEO|><|vision_eos|>",
    audio="<|audio_bos|><|AUDIO|><|audio_eos|>",
    tokens={
        "image": "<|IMAGE|>",
        "video": "<|VIDEO|>",
        "audio": "<|AUDIO|>",
        "audio_start": "<|audio_bos|>",
        "audio_end": "<|audio_eos|>",
    },
    classes=_classes("Qwen2_5Omni", "Qwen2VL", "Qwen2VL", "Whisper"),
    config=QWEN2.config
    | {
        "vision_start_token_id": _id("<|vision_bos|>"),
        "vision_end_token_id": _id("<|vision_eos|>"),
    },
    sounds={"feature_size": 128},
)
THINKER3 = THINKER.but(
    classes=_classes("Qwen3OmniMoe"), config=QWEN3.config | {"position_id_per_seconds": 13}
)


def _omni(thinker):
    config = _under("thinker_config", thinker.config) | {"enable_audio_output": False}
    return replace(thinker, config=config)


GLM = Spec(
    image="<|begin_of_image|><|image|><|end_of_image|>",
    video="<|begin_of_video|><|video|><|end_of_video|>",
    tokens={
        f"{medium}_{role}": f"<|{edge}_of_{medium}|>"
        for medium in ("image", "video")
        for role, edge in (("start", "begin"), ("end", "end"))
    },
    videos=WHOLE_VIDEO,
)
GLM4 = GLM.but(config=_mrope(2, 1, 1, partial_rotary_factor=0.5))
GLM4V = GLM4.but(classes=_classes("Glm4v", "Glm4v", "Glm4v"))

GEMMA3 = Spec(
    tokenizer="bos",
    tokens={"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    config={"mm_tokens_per_image": 16, "vision_config.image_size": 128},
    processor={"image_seq_length": 16},
    images={"size": _square(128)},
)
GEMMA4 = Spec(
    tokenizer="bos",
    tokens={
        "boi": "<|image>",
        "eoi": "<image|>",
        "boa": "<|audio>",
        "eoa": "<audio|>",
        "audio": "<|audio|>",
    },
    config={
        **_text(text.GEMMA4),
        "text_config.use_bidirectional_attention": "vision",
    },
    images={"max_soft_tokens": 70},
)
TOWERS = {"vision_config": {}, "audio_config": {}}
GEMMA_EXPERTS = _text({"num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 32})

LLAVA = Spec(
    image="<image>\n",
    video="<video>\n",
    tokenizer="metaspace",
    processor={"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
)
LLAVA_NEXT = LLAVA.but(config={"image_grid_pinpoints": pinpoints(56)})
PIXTRAL = Spec(
    tokenizer="bos",
    processor={"spatial_merge_size": 2},
    images={"size": {"longest_edge": 140}, "patch_size": _square(14)},
    config={"vision_config.image_size": 140},
)
IDEFICS3 = Spec(
    more_tokens=_grid("<row_{}_col_{}>"),
    processor={"image_seq_len": 4},
    images={"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}},
)
INTERNVL = Spec(
    image="<IMG_CONTEXT>\n",
    video="<video>\n",
    tokens={
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    },
    config={"image_seq_length": 4, "image_token_id": _id("<IMG_CONTEXT>")},
    processor={"image_seq_length": 4},
)
MINICPM_SLICES = {"scale_resolution": 128, "max_slice_nums": TILES}
MINICPM = Spec(
    image="<|image_pad|>\n",
    video="<|video_pad|>\n",
    tokens={"image": "<|image_pad|>", "video": "<|video_pad|>"},
    config={"insert_layer_id": 0, "vision_config.insert_layer_id": 0},
    images=MINICPM_SLICES,
    videos=MINICPM_SLICES,
)
BLIP2 = PLAIN.but(tokenizer="bos", processor={"num_query_tokens": 8})
SAM = {"image_size": 256, "window_size": 4}
GOT = PLAIN.but(
    tokens={"image": "<imgpad>"},
    config=_under("vision_config", SAM | {"image_size": 1024}) | {"image_seq_length": 256},
    images={"size": _square(1024)},
)
DEEPSEEK_VL = Spec(
    tokenizer="bos", tokens={"image": "<image_placeholder>"}, processor={"num_image_tokens": 16}
)
DEEPSEEK_OCR = Spec(
    image="<image>\n",
    tokenizer="bos",
    config=_under("vision_config.sam_config", SAM | {"downsample_channels": [32, WIDTH]}),
    images={"size": _square(256), "tile_size": 128},
)
MOLMO = Spec(
    tokens={
        "image_patch": "<im_patch>",
        "image_col": "<im_col>",
        "image_start": "<im_start>",
        "image_end": "<im_end>",
        "image_low_res": "<im_low>",
        "low_res_image_start": "<low_res_im_start>",
        "frame_start": "<frame_start>",
        "frame_end": "<frame_end>",
    },
    config={
        "vision_config.image_size": [84, 84],
        "vision_config.num_position_embeddings": 36,
        "adapter_config.vision_feature_layer": [1, 0],
    },
    images={"size": _square(84), "max_crops": TILES, "overlap_margins": [1, 1]},
    videos={"size": _square(84)},
)
MUSE = Spec(
    config={"out_hidden_size": 4 * WIDTH},
    images={"max_image_tokens": 24},
    videos={"max_video_frame_tokens": 8},
)
INKLING = Spec(
    image="<|content_image|><|unused_200054|>",
    images={"size": _square(40)},
)
GRANITE_SPEECH = Spec(config={"has_lora_adapter": False})
RADIO = {"norm_mean": OPENAI_CLIP_MEAN, "norm_std": OPENAI_CLIP_STD}
MEL128 = {"feature_size": 128}

SPECS = {
    "apertus1p5": Spec(
        tokenizer="bos",
        config={
            "vision_config.codebook_size": 64,
            "audio_config.codebook_size": 64,
            "vision_config.channel_multiplier": [1] * 5,
            "image_token_offset": 384,
            "audio_token_offset": 448,
            "text_config.vocab_size": 512,
            "text_config.output_vocab_size": 384,
        },
        images={"size": {"min_pixels": 32 * 32, "max_pixels": 80 * 80}},
    ),
    "aria": Spec(
        image="<fim_prefix><|img|><fim_suffix>",
        tokenizer="metaspace",
        tokens={"image": "<|img|>"},
        config={
            "vision_config.image_size": 980,  # the processor takes no smaller default
            "vision_config.patch_size": 35,
            "projector_patch_to_query_dict": {196: 8, 784: 16},
            "max_value_projector_patch_to_query_dict": 16,
        },
        processor={"size_conversion": {490: 8, 980: 16}},
    ),
    "aya_vision": Spec(
        tokenizer="bos",
        config={"image_token_index": _id("<|IMG_PATCH|>")},
        processor={"img_size": 56, "downsample_factor": 2},
        images={"crop_to_patches": True},
    ),
    "blip": PLAIN.but(tokenizer="bos"),
    "blip-2": BLIP2,
    "chameleon": PLAIN.but(
        tokenizer="bos",
        more_tokens=tuple(f"IMGIMG{a}{b}Z" for a in "BCDEFGH" for b in "ABCDEFGHIJ")
        + tuple(f"IMGIMG{a}Z" for a in "ABCDEFGHIJ"),
        config={
            "vocabulary_map": lambda tokenizer: dict(sorted(tokenizer.get_vocab().items())),
            "vq_config.num_embeddings": 80,
            "vq_config.resolution": 64,
            "vq_config.channel_multiplier": [1] * 5,
        },
        processor={"image_seq_length": 16},
    ),
    "cohere2_vision": Spec(tokenizer="bos", images={"patch_size": 2}),
    "cohere_compass": Spec(
        image="<|VISION_START|><|IMAGE_PAD|><|VISION_END|>",
        video="<|VISION_START|><|VIDEO_PAD|><|VISION_END|>",
        tokenizer="bos",
        config=_text(text.COHERE_COMPASS),
        videos=WHOLE_VIDEO,
    ),
    "cosmos3_edge": VISION.but(config=_mrope(4, 2, 2), videos=WHOLE_VIDEO),
    "cosmos3_omni": QWEN3,
    "deepseek_ocr2": DEEPSEEK_OCR.but(
        config={
            "text_config.mlp_layer_types": ["dense", "sparse"],
            "text_config.num_experts_per_tok": 2,
            # The tower has learnt queries for the published sizes alone.
            "vision_config.sam_config.image_size": 1024,
        },
        images={"size": _square(1024), "tile_size": 768},
    ),
    "deepseek_vl": DEEPSEEK_VL,
    "deepseek_vl_hybrid": DEEPSEEK_VL.but(
        config=_under("high_res_vision_config", SAM), images={"high_res_size": _square(256)}
    ),
    "diffusion_gemma": GEMMA4.but(
        video="",
        audio="",
        classes=_classes(None, "Gemma4", "Gemma4", "Gemma4Audio"),
        config=GEMMA_EXPERTS | {"canvas_length": 8},
    ),
    "dots3_note": Spec(
        image="<|img|><|imgpad|><|endofimg|>",
        audio="<|audio_comp_start|><|audio_comp_pad|><|audio_comp_end|>",
        config=_text(text.DOTS3),
        images={"temporal_patch_size": 1},
        videos=WHOLE_VIDEO | {"temporal_patch_size": 1},
    ),
    "emu3": Spec(
        tokenizer="bos",
        tokens={"image": "<image>", "eol": "<|extra_200|>"},
        more_tokens=tuple(f"<|visual token {code:06}|>" for code in range(64)),
        config={
            "vocabulary_map": lambda tokenizer: dict(sorted(tokenizer.get_vocab().items())),
            "vq_config.codebook_size": 64,
            "vq_config.channel_multiplier": [1, 1, 2, 2],
        },
        images={
            "min_pixels": 16 * 16,
            "max_pixels": 40 * 40,
            "size": {"min_pixels": 16 * 16, "max_pixels": 40 * 40},
        },
    ),
    "ernie4_5_vl_moe": Spec(
        image="<|image_start|><|image|><|image_end|>",
        video="<|video_start|><|video|><|video_end|>",
        config=_mrope(3, 3, 2) | {"text_config.moe_intermediate_size": [32, 16]},
        videos={"draw_on_frames": False, "min_frames": FRAMES},  # drawing needs a font file
    ),
    "exaone4_5": Spec(
        image="<vision><|image_pad|></vision>", video="<vision><|video_pad|></vision>"
    ),
    "fast_vlm": Spec(
        image="<image>\n",
        classes=_classes("Llava", "CLIP"),
        config={
            "vision_config.hidden_size": 128,
            "vision_config.model_args": {
                "inference_mode": True,
                "layers": [1] * 5,
                "embed_dims": [16, 16, 32, 32, 64],
            },
        },
        processor={"patch_size": 64, "vision_feature_select_strategy": "full"},
        images={"size": {"shortest_edge": 256}, "crop_size": _square(256)},
    ),
    "florence2": PLAIN.but(
        tokenizer="bos",
        config=_under(
            "vision_config",
            {
                "depths": [1] * 4,
                "embed_dim": [16, 16, 32, 32],
                "num_heads": [2] * 4,
                "num_groups": [2] * 4,
            },
        ),
        images={"size": _square(128), "do_center_crop": False, "image_seq_length": 17},
    ),
    "fun_asr_nano": Spec(config={"adaptor_config.intermediate_size": WIDTH // 4}),
    "fuyu": PLAIN.but(
        tokenizer="metaspace",
        images={"size": {"height": 120, "width": 180}},
    ),
    "gemma3": GEMMA3,
    "gemma3n": Spec(
        tokenizer="bos",
        # The towers embed the last ids themselves, so the order matters.
        tokens={role: f"<|{role}|>" for role in ("boi", "boa", "eoi", "image", "eoa", "audio")},
        config={
            "text_config.vocab_size_per_layer_input": _id("<|eoi|>"),
            **_text(text.GEMMA3N),
            "vision_config.vocab_offset": _id("<|eoi|>"),
            "vision_config.vocab_size": 2,
            "vision_config.hidden_size": 2048,
            "vision_config.model_args": {"channel_multiplier": 0.03},
            "audio_config.vocab_offset": _id("<|eoa|>"),
            "audio_config.vocab_size": 16,
            "vision_soft_tokens_per_image": 256,
        },
        images={"size": _square(256)},
    ),
    "gemma4": GEMMA4.but(
        defaults=TOWERS, config=GEMMA_EXPERTS | {"text_config.enable_moe_block": True}
    ),
    "gemma4_unified": GEMMA4.but(defaults=TOWERS),
    "git": PLAIN.but(tokenizer="bos"),
    "glm46v": GLM4,
    "glm4v": GLM4V,
    "glm4v_moe": GLM4V,
    "glm5_next": GLM.but(
        config={"text_config.index_kpool": 4},
        images={"min_image_tokens": 4, "max_image_tokens": 24},
        videos={"min_image_tokens": 4, "max_image_tokens": 24},
    ),
    "glm_ocr": GLM.but(classes=_classes("Glm46V", "Glm46V", "Glm46V"), config=_mrope(2, 3, 3)),
    "audioflamingo3": Spec(sounds=MEL128 | {"return_attention_mask": True}),
    "musicflamingo": Spec(
        classes=_classes(sounds="Whisper"),
        sounds=MEL128 | {"return_attention_mask": True},
        more_tokens=("<sound>", "<|sound_bos|>", "<|sound_eos|>"),
    ),
    "glmasr": Spec(
        audio="<|begin_of_audio|><|pad|><|end_of_audio|>",
        sounds=MEL128,
        config={"audio_config.intermediate_size": 4 * WIDTH},
    ),
    "glmga": GLM4.but(classes=_classes("Glm46V")),
    "got_ocr2": GOT,
    "granite4_vision": LLAVA_NEXT.but(
        tokenizer="bytes",
        config={
            "downsample_rate": "1/2",
            "deepstack_layer_map": [[-1, 0], [-2, 1]],
            "spatial_target_layers": [0, 0, 1, 1],
        },
        processor={"downsample_rate": "1/2"},
    ),
    "granite_docling": Spec(
        more_tokens=IDEFICS3.more_tokens,
        config={"vision_config.scale_factor": 2},
        processor={"image_seq_len": 4},
    ),
    "granite_speech": GRANITE_SPEECH,
    "granite_speech_plus": GRANITE_SPEECH,
    "hunyuan_vl": Spec(
        image="<|image_start|><|image|><|image_end|>",
        config=_mrope(2, 2, 2, 2)
        | {
            "im_start_id": _id("<|image_start|>"),
            "im_end_id": _id("<|image_end|>"),
            "im_newline_id": _id("<|image_newline|>"),
            "vision_config.max_image_size": 256,
        },
        more_tokens=("<|image_newline|>",),
    ),
    "hy_v4_vl": VISION.but(
        config=_mrope(4, 2, 2) | {"vision_config.max_image_size": 256}, videos=WHOLE_VIDEO
    ),
    "hyperclovax_vision_v2": Spec(
        image="<|image_start|><|image_pad|><|image_end|>",
        video='{"video_duration": <|video_duration|>}\n<|video_start|><|video_pad|><|video_end|>',
    ),
    "idefics": PLAIN.but(
        tokenizer="metaspace",
        config={"use_resampler": True},
        processor={"image_size": 56},
        images={"image_size": 56},
    ),
    "idefics2": Spec(
        tokenizer="metaspace",
        config={"vision_config.image_size": 112},
        processor={"image_seq_len": 8},
        images={"size": {"shortest_edge": 42, "longest_edge": 112}},
    ),
    "idefics3": IDEFICS3,
    "inkling2": INKLING,
    "inkling2_loop": INKLING.but(config=_text(text.INKLING_LOOP)),
    "inkling_mm_model": INKLING.but(
        audio="<|content_audio_input|><|unused_200053|>",
        config={"vision_config.n_layers": 2, "audio_config.mel_vocab_size": 16},
    ),
    "instructblip": BLIP2,
    "instructblipvideo": BLIP2.but(classes=_classes("InstructBlipVideo")),
    "internvl": INTERNVL,
    "janus": DEEPSEEK_VL.but(
        config={
            "vision_config.num_image_tokens": 16,
            "vq_config.num_embeddings": 64,
            "vq_config.channel_multiplier": [1] * 5,
        }
    ),
    "kimi_k25": Spec(
        image="<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n",
        tokens={"vision_start": "<|media_begin|>", "vision_end": "<|media_end|>"},
        images={"max_patches": 96},
        videos={"max_patches": 48},
    ),
    "kosmos-2": PLAIN.but(
        tokenizer="bos",
        classes=_classes("Kosmos2"),
        config={"latent_query_num": 64},
        processor={"num_patch_index_tokens": 16},
    ),
    "kosmos-2.5": PLAIN.but(
        classes=_classes("Kosmos2_5"), processor={"num_image_tokens": 8}, images={"max_patches": 32}
    ),
    "kyutai_speech_to_text": PLAIN.but(
        config={
            "codebook_vocab_size": 65,
            "num_codebooks": 4,
            "audio_bos_token_id": 64,
            "vocab_size": 384,
            "audio_pad_token_id": 384 + 4 * 65,
            "codec_config.codebook_size": 64,
            "codec_config.num_quantizers": 4,
        }
    ),
    "lfm2_vl": Spec(
        tokenizer="bos",
        more_tokens=_grid("<|img_row_{}_col_{}|>"),
        config=_text(text.LFM2),
        images={"tile_size": 96, "max_tiles": TILES, "min_image_tokens": 4, "max_image_tokens": 9},
    ),
    "lfm3_vl": VISION.but(tokenizer="bos", videos=WHOLE_VIDEO),
    "lighton_ocr": PIXTRAL.but(tokenizer="bytes"),
    "llama4": Spec(
        tokenizer="bos",
        config={
            "image_token_index": _id("<|patch|>"),
            "boi_token_index": _id("<|image_start|>"),
            "eoi_token_index": _id("<|image_end|>"),
            "text_config.moe_layers": [0, 1],
            "vision_config.intermediate_size": 4 * WIDTH,
            "vision_config.vision_output_dim": WIDTH,
        },
        images={"max_patches": TILES},
    ),
    "llava": LLAVA,
    "llava_next": LLAVA_NEXT,
    "llava_next_video": LLAVA_NEXT,
    "llava_onevision": LLAVA_NEXT.but(
        tokenizer="bytes",
        processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    ),
    "llava_onevision1_5": VISION.but(
        images={"temporal_patch_size": 1}, videos={"temporal_patch_size": 1}
    ),
    "minicpm_ocr": MINICPM,
    "minicpmv4_6": MINICPM,
    "minicpmv4_7": MINICPM.but(
        config=QWEN3_5.config
        | {
            f"{role}_id": _id(f"<|{role}|>")
            for role in ("image_start", "image_end", "slice_start", "slice_end")
        }
        | {"newline_id": _id("Ċ")}
    ),
    "minimax_m3_vl": Spec(
        more_tokens=tuple(
            f"]<]{name}[>[" for name in ("image", "video", "start of image", "end of image")
        ),
        config=_text(text.MINIMAX_M3) | {"merged_hidden_size": 4 * WIDTH},
        videos={"max_pixels": 12 * 28 * 28},
    ),
    "mistral3": PIXTRAL,
    "mistral4": Spec(tokenizer="bos", classes={"processor": "TokenizersBackend"}),
    "mistral_large4": PIXTRAL,
    "mllama": Spec(
        tokenizer="bos",
        config={"vision_config.vision_output_dim": 2 * WIDTH, "text_config.num_hidden_layers": 3},
    ),
    "molmo2": MOLMO,
    "molmo3": MOLMO,
    "moonshine": PLAIN.but(tokenizer="metaspace"),
    "moss_transcribe_diarize": Spec(audio="<|audio_start|><|audio_pad|><|audio_end|>\n"),
    "muse_glimmer": MUSE,
    "muse_spark": MUSE.but(config={"audio_config.hidden_sizes": [16, 16, 32, 32]}),
    "nemo_speechlm": Spec(
        config={
            f"{tower}.num_key_value_heads": HEADS
            for tower in (
                "audio_config.asr_config",
                "audio_config.diarization_config.audio_config",
                "word_timestamp_config",
            )
        },
        sounds=MEL128,
    ),
    "nemotron_h_omni": Spec(
        defaults={"audio_config": {"num_mel_bins": 128}},
        classes=_classes(sounds="Parakeet"),
        config={
            "vision_config.max_img_size": 256,
            "audio_config.projection_hidden_size": WIDTH,
            "audio_config.projection_bias": False,
            "audio_config.num_key_value_heads": HEADS,
        },
        images=RADIO | {"min_num_patches": 16, "max_num_patches": 96},
        videos=RADIO | {"video_target_num_patches": 32},
        sounds=MEL128,
    ),
    "omniasr": Spec(config={"audio_config.conv_dim": [32] * 7}),
    "ovis2": Spec(
        image="<image>\n",
        config={
            "image_token_id": _id("<IMG_ATOM>"),
            "visual_indicator_token_ids": lambda tokenizer: tokenizer.convert_tokens_to_ids(
                [f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")]
            ),
        },
        processor={"image_seq_length": 16},
    ),
    "paddleocr_vl": Spec(image="<|vision_start|><|image|><|vision_end|>", config=_mrope(2, 3, 3)),
    "paligemma": PLAIN.but(tokenizer="bos", images={"image_seq_length": 16}),
    "perception_lm": Spec(
        tokenizer="bos",
        config={
            "projector_pooling_ratio": 2,
            "vision_config.architecture": "vit_pe_core_large_patch14_336",
            "vision_config.model_args": {
                "embed_dim": WIDTH,
                "depth": 2,
                "num_heads": 4,
                "img_size": [56, 56],
                "ref_feat_shape": [4, 4],
                "global_pool": "",
                "use_post_transformer_norm": False,
                "init_values": 0.1,
            },
        },
        processor={"patch_size": 14},
        images={"tile_size": 56, "max_num_tiles": TILES, "size": _square(56)},
        videos={"size": _square(56)},
    ),
    "phi4_multimodal": Spec(
        # The processor counts an overview tile's tokens as if it had the published size.
        config={"vision_config.image_size": 448},
        images={"size": _square(448), "dynamic_hd": TILES},
    ),
    "pix2struct": PLAIN.but(images={"max_patches": 32}),
    "pp_chart2table": GOT.but(chat=True, image=f"<img>{'<imgpad>' * 256}</img>\n"),
    "pp_formulanet": PLAIN.but(
        config=_under(
            "vision_config",
            SAM
            | {
                "post_conv_in_channels": 32,
                "post_conv_mid_channels": 32,
                "post_conv_out_channels": 32,
            },
        ),
        images={"size": _square(256)},
    ),
    "qianfan_ocr": INTERNVL.but(image="<image>\n"),
    "qwen2_5_omni": _omni(THINKER),
    "qwen2_5_omni_thinker": THINKER,
    "qwen2_5_vl": QWEN2,
    "qwen2_audio": Spec(audio="<|audio_bos|><|AUDIO|><|audio_eos|>\n", sounds=MEL128),
    "qwen2_vl": QWEN2,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "qwen3_asr": Spec(audio="<|audio_bos|><|audio|><|audio_eos|>"),
    "qwen3_omni_moe": _omni(THINKER3),
    "qwen3_omni_moe_thinker": THINKER3,
    "qwen3_vl": QWEN3,
    "qwen3_vl_moe": QWEN3,
    "qwen4": QWEN4,
    "qwen4_exp": QWEN4_MOE,
    "qwen4_moe": QWEN4_MOE,
    "shieldgemma2": GEMMA3,
    "smolvlm": IDEFICS3.but(
        chat=DEFAULT_CHAT_TEMPLATE,  # For a video, its processor takes this one in any case.
        videos=IDEFICS3.images,
        more_tokens=(*IDEFICS3.more_tokens, "<end_of_utterance>"),
    ),
    "step3p7": Spec(
        config={
            "vision_config.image_size": 168,
            "text_config.layer_types": ["full_attention", "sliding_attention"],
            "text_config.sliding_window": WINDOW,
            "text_config.rope_parameters": None,
        },
        images={"size": _square(168), "patch_size": 112},
    ),
    "t5gemma2": PLAIN.but(
        tokenizer="bos",
        tokens=GEMMA3.tokens,
        config=_under("encoder", GEMMA3.config),
        processor=GEMMA3.processor,
        images=GEMMA3.images,
    ),
    "udop": PLAIN.but(tokenizer="layout", images={"apply_ocr": False}),
    "unlimited_ocr": DEEPSEEK_OCR,
    "vibevoice_asr": Spec(
        audio="<|object_ref_start|><|box_start|><|object_ref_end|>\n",
        config={
            f"{kind}_tokenizer_encoder_config.{name}": value
            for kind in ("acoustic", "semantic")
            for name, value in (("depths", [1] * 7), ("num_filters", 2))
        },
    ),
    "video_llama_3": Spec(image="<|image_pad|>\n", video="<|video_pad|>\n"),
    "video_llava": LLAVA,
    "vipllava": LLAVA.but(config={"vision_feature_layer": [-2, -1]}),
    "vision-encoder-decoder": PLAIN.but(tokenizer="bos", classes=_classes("TrOCR", "ViT")),
    "voxtral": PLAIN.but(
        tokenizer="tekken",
        tekken={"chunk_length_s": 30.0},
        config={"audio_token_id": _id("[AUDIO]"), "audio_config.intermediate_size": 4 * WIDTH},
        sounds=MEL128,
    ),
    "voxtral_realtime": PLAIN.but(
        tokenizer="tekken",
        tekken={
            "transcription_format": "streaming",
            "transcription_delay_ms": 480,
            "streaming_look_ahead_ms": 2.5,
            "streaming_look_back_ms": 52.5,
            "streaming_n_left_pad_tokens": 8,
        },
    ),
    "whisper": PLAIN.but(
        tokens={"decoder_start": "<|startoftranscript|>"},
        more_tokens=("<|en|>", "<|de|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>"),
        config={"decoder_start_token_id": _id("<|startoftranscript|>")},
    ),
}
