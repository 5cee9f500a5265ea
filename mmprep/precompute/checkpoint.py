"""A checkpoint's weights: what they are known by, and loading them."""

import fnmatch
import os
from functools import lru_cache
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from mmprep import storage
from mmprep.errors import SettingsError, cause_of
from mmprep.jobs.local_engine import WORKER
from mmprep.models.isolation import thinker_of
from mmprep.models.pretrained import pretrained


def weights_version(name: str) -> list[object]:
    """Changes with the weights, without loading them."""
    if not storage.is_folder(name):
        pretrained(transformers.AutoConfig, name)  # For its message.
        snapshot = os.path.dirname(transformers.utils.cached_file(name, "config.json"))
        return [name, os.path.basename(snapshot)]
    names = storage.names_in(name)
    files = fnmatch.filter(names, "*.safetensors") or fnmatch.filter(names, "*.bin")
    if not files:
        raise SettingsError(f"--model {name} holds no weights; name the whole checkpoint")
    paths = [storage.join(name, file) for file in (*files, "config.json") if file in names]
    return [(storage.content_digest(path, True), storage.version_of(path)) for path in paths]


def gpus_for(device: str) -> int:
    """How many workers can each have one of their own."""
    return torch.cuda.device_count() if device in ("auto", "cuda") else 0


def chosen_device(device: str) -> torch.device:
    if gpus := gpus_for(device):
        return torch.device("cuda", int(os.environ.get(WORKER, 0)) % gpus)
    try:
        return torch.empty(0, device="cpu" if device == "auto" else device).device
    except (AssertionError, RuntimeError) as error:  # torch asserts that it was built for it.
        raise SettingsError(
            f"--device {device} cannot be used ({cause_of(error, 200)}); choose another"
        ) from None


@lru_cache(1)
def load_weights(name: str, version: str, dtype: str) -> Any:
    """The part of it that writes text, on the CPU. Kept, since a recipe's datasets share it."""
    config = pretrained(transformers.AutoConfig, name)
    tables = auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    known = (table[kind] for table in tables if (kind := thinker_of(config).model_type) in table)
    classes = (getattr(transformers, n, None) for n in (*known, *(config.architectures or ())))
    if config.is_encoder_decoder or not (kind := next(filter(None, classes), None)):
        raise SettingsError(
            f"--model {name} is of type {config.model_type}, which is no decoder that reads media "
            "among its tokens; train it on the samples as they are encoded"
        )
    try:
        model, report = kind.from_pretrained(name, dtype=dtype, output_loading_info=True)
    except Exception as error:  # A damaged file in the checkpoint can raise anything.
        raise SettingsError(
            f"the weights of --model {name} cannot be loaded; name the whole checkpoint. "
            f"transformers says: {cause_of(error, 400)}"
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise SettingsError(
            f"--model {name} lacks {len(missing)} tensor(s), such as {missing[0]}, which would be "
            "random; name the whole checkpoint"
        )
    return model.eval().requires_grad_(False)
