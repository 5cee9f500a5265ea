"""Which family encodes a checkpoint."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.models.families import FAMILIES, TEXT, all_families
from mmprep.models.families.generic import REFUSED, generic_family
from mmprep.models.family import Checkpoint, Family, NoFastPath
from mmprep.models.generic.fast_path import fast_path
from mmprep.models.generic.processor import model_class
from mmprep.models.parts.base import MediaPart
from mmprep.models.pretrained import pretrained, pretrained_processor, require_usable
from mmprep.models.settings import ModelSettings


def detect(name: str, settings: ModelSettings) -> tuple[Checkpoint, Family, dict[str, MediaPart]]:
    """The parts have the checkpoint's own budgets."""
    families = all_families()  # First, since their packages may teach transformers a model type.
    files = storage.names_in(name)
    only_tokenizer = "tokenizer.json" in files and "config.json" not in files
    config = None if only_tokenizer else pretrained(transformers.AutoConfig, name)
    family = TEXT if config is None else family_for(config, name, families)
    if family is TEXT:
        return Checkpoint(config, None, pretrained(transformers.AutoTokenizer, name)), family, {}
    processor = pretrained_processor(name)
    if not (isinstance(processor, transformers.ProcessorMixin) and hasattr(processor, "tokenizer")):
        raise SettingsError(
            f"--model {name} has no processor for media and text together; load the one that its "
            "model card uses, call its save_pretrained on a copy of the checkpoint, and give that"
        )
    checkpoint = Checkpoint(config, processor, processor.tokenizer)
    # Our fast paths know the processors' settings, but not their arguments.
    if family and not (settings.processor_arg and family in FAMILIES and not family.exchange):
        with suppress(NoFastPath):
            family = family.configured(family, checkpoint, settings)
            return checkpoint, family, family.media(checkpoint)
    require_usable(checkpoint.tokenizer, name)
    generic = generic_family(checkpoint, settings, name)
    if family:
        batching = generic.batching(config) or family.batching(config)
        generic = replace(generic, batching=lambda _: batching)
    fast = None if family or settings.processor_arg else fast_path(generic, checkpoint, FAMILIES)
    return checkpoint, fast or generic, (fast or generic).media(checkpoint)


def family_for(config: Any, name: str, families: list[Family]) -> Family | None:
    """None for the generic one."""
    for family in families:
        if config.model_type in family.model_types:
            return family
    if why := REFUSED.get(config.model_type):
        raise SettingsError(f"--model {name} is of type {config.model_type!r}, which {why}")
    towers = any(getattr(config, key, None) for key in ("vision_config", "audio_config"))
    multimodal = model_class(config)
    if multimodal and (
        towers
        or multimodal.input_modalities not in ("text", ("text",))
        or not multimodal.__name__.endswith("ForCausalLM")
    ):
        return None
    if multimodal or (config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not towers):
        return TEXT
    raise SettingsError(
        f"--model {name} is of type {config.model_type!r}, which transformers has as no language "
        "model; `mmprep models` lists those that it has. Others can be composed with --preset, "
        "--vision-tower or --audio-tower. For the text encoder of a video generator, add "
        "--generate video"
    )
