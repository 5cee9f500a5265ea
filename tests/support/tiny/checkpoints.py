"""Builds a checkpoint from a model type's shrunk config and processor, and loads it back."""

import copy
import tempfile

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from tests.support.tiny import multimodal, text
from tests.support.tiny.configs import assign, shrink
from tests.support.tiny.processors import make_processor
from tests.support.tiny.spec import Spec
from tests.support.tiny.vocabulary import chat_template, make_tokenizer
from tests.support.tiny.weights import redraw

_MULTIMODAL = {
    **MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    # The auto classes name the Gemma 3 inside this classifier, and then load none of its weights.
    "shieldgemma2": "ShieldGemma2ForImageClassification",
    "audioflamingo3": "AudioFlamingo3ForConditionalGeneration",
    "musicflamingo": "MusicFlamingoForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
    "moonshine": "MoonshineForConditionalGeneration",
}
MULTIMODAL = tuple(_MULTIMODAL)
TEXT = tuple(name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in _MULTIMODAL)

ARCHITECTURES = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **_MULTIMODAL}
SPECS = multimodal.SPECS | text.SPECS
UNBUILDABLE = multimodal.UNBUILDABLE | text.UNBUILDABLE
MOST_PARAMETERS = 40_000_000


class Unbuildable(Exception):
    """No tiny checkpoint can be made of this model type, for the reason given."""


def build(model_type, folder):
    """Saves a seeded random model of this type, with its processor or tokenizer."""
    if model_type in UNBUILDABLE:
        raise Unbuildable(UNBUILDABLE[model_type])
    spec = SPECS.get(model_type, Spec())
    with tempfile.TemporaryDirectory() as scratch:
        try:
            default = CONFIG_MAPPING[model_type](**copy.deepcopy(spec.defaults))
            processor = _processor(model_type, spec, default, scratch)
            model = _model(ARCHITECTURES[model_type], _config(default, spec, processor))
        except ImportError as error:
            raise Unbuildable(" ".join(str(error).split()).split(". ")[0]) from error
        model.save_pretrained(folder)
        processor.save_pretrained(folder)


def load_model(folder):
    """The part of a built checkpoint that gives text logits, in float32 and eval mode."""
    config = AutoConfig.from_pretrained(folder)
    name = ARCHITECTURES[getattr(config, "thinker_config", config).model_type]
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32).eval()
    return model.model if config.model_type == "shieldgemma2" else model


def _processor(model_type, spec, default, scratch):
    if model_type in TEXT or spec.classes.get("processor") == "TokenizersBackend":
        tokenizer = make_tokenizer(spec.tokenizer, spec.tokens, spec.more_tokens)
        tokenizer.chat_template = chat_template({}, bos=spec.tokenizer != "bytes")
        return tokenizer
    values = shrink(default, 1, lambda name, value: None)
    return make_processor(model_type, spec, _patch_size(values) or 16, scratch)


def _patch_size(values):
    patch = values.get("patch_size")
    if patch:
        return patch if isinstance(patch, int) else patch[0]
    towers = (each for each in values.values() if isinstance(each, dict))
    return next(filter(None, map(_patch_size, towers)), None)


def _config(default, spec, processor):
    tokenizer = getattr(processor, "tokenizer", processor)

    def token_id(field, value):
        role = field.removesuffix("_id").removesuffix("_index").removesuffix("_token")
        role = {"decoder_start": "bos", "forced_eos": "eos", "sep": "eos"}.get(role, role)
        owners = (tokenizer, processor)
        token = next(filter(None, (getattr(each, f"{role}_token", None) for each in owners)), None)
        if token is None:
            if not isinstance(value, int) or "_token_" not in field:
                return None
            token = role if role in tokenizer.get_vocab() else f"<|{role}|>"
        if str(token) not in tokenizer.get_vocab():
            tokenizer.add_tokens([token], special_tokens=True)
        return tokenizer.convert_tokens_to_ids(str(token))

    shrink(default, 1, token_id)  # adds the tokens that only the config names
    values = shrink(default, -(-len(tokenizer) // 8) * 8, token_id)
    if default.model_type in TEXT and "is_decoder" in values:
        values["is_decoder"] = True  # BERT and its kin are causal only when told
    for path, value in spec.config.items():
        assign(values, path, value(tokenizer) if callable(value) else value)
    return type(default)(**values)


def _model(architecture, config):
    kind = getattr(transformers, architecture)
    with torch.device("meta"):
        size = sum(weight.numel() for weight in kind(config).parameters())
    if size > MOST_PARAMETERS:
        raise Unbuildable(f"its config shrinks only to {size:,} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = kind(config).float()
        redraw(model)
    return model
