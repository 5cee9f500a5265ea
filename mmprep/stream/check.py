"""Whether shards fit a model. This reads its config, and does not import transformers."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from mmprep.errors import SettingsError
from mmprep.format.batching import OBSTACLES
from mmprep.format.layouts.base import NO_PLACEHOLDER, Comparison
from mmprep.format.manifest import PackManifest
from mmprep.format.model import ModelInfo
from mmprep.format.vocabulary import vocabulary_mismatch
from mmprep.models.families import FAMILIES, TEXT, family_named
from mmprep.models.family import tile_comparisons
from mmprep.models.isolation import batching_of, batching_with, config_of, decoder_of, thinker_of
from mmprep.stream.features import check_features


def check_model(folder: str, info: ModelInfo, model: nn.Module, packed: bool = True) -> None:
    if not isinstance(model, nn.Module):
        raise SettingsError(f"check takes a torch model, not {type(model).__name__}")
    if info.generation:
        raise SettingsError(f"{folder} holds generation data, which is for no one model to check")
    config = thinker_of(config_of(model))
    problems = list(_family(info, config)) or [
        *_vocabulary(info, model, config),
        *(
            f"{what} is {ours} in the shards and {theirs} in the model"
            for what, ours, theirs in _comparisons(info, config)
            if theirs is not None and theirs != ours
        ),
    ]
    if problems:
        raise SettingsError(
            f"{folder} was encoded for {info.name}, and does not fit this model: "
            f"{'; '.join(problems)}. Load that checkpoint, or encode again with this one as --model"
        )
    if info.features:
        check_features(folder, info, model)
    batching = batching_with(info, model)
    if packed and batching.obstacle and batching != batching_of(info):
        raise SettingsError(
            f"{folder} would be packed, which cannot serve this model: "
            f"{OBSTACLES[batching.obstacle]}. Give the collator model=, and check with packed=False"
        )
    kernel = str(getattr(decoder_of(config), "_attn_implementation", None))
    if not batching.causal and "flash" in kernel:
        raise SettingsError(
            f"some tokens of {info.name} attend to later ones, which {kernel} cannot do; "
            'load the model with attn_implementation="sdpa"'
        )


def tokenizer_in(processor: Any) -> Any:
    """It may be one itself. An image processor or a feature extractor has none."""
    return processor if hasattr(processor, "get_vocab") else getattr(processor, "tokenizer", None)


def check_tokenizer(folder: str, manifest: PackManifest, tokenizer: Any) -> None:
    if (inner := tokenizer_in(tokenizer)) is None:
        raise SettingsError(
            f"check takes a tokenizer or a processor, not {type(tokenizer).__name__}"
        )
    if mismatch := vocabulary_mismatch(inner.get_vocab(), manifest):
        raise SettingsError(
            f"{folder} was encoded for {manifest.model.name}, and this tokenizer {mismatch}. Give "
            "the processor, or what `mmprep export` saves, or encode again with this as --model"
        )


def _family(info: ModelInfo, config: Any) -> Iterator[str]:
    """A composed model, or a bare tokenizer, has no type to compare."""
    if not info.model_type or config is None:
        return
    # A subclass may have a type of its own. Text alone also serves a model that has towers.
    configs = [config] if info.media else [config, getattr(config, "text_config", None)]
    types = {
        getattr(kind, "model_type", "") for candidate in configs for kind in type(candidate).__mro__
    }
    types.add(config.model_type)
    ours, *theirs = (re.sub("_moe|_thinker", "", name) for name in (info.model_type, *types))
    if ours not in theirs:
        yield f"it is of type {config.model_type!r}, not {info.model_type!r}"


def _vocabulary(info: ModelInfo, model: nn.Module, config: Any) -> Iterator[str]:
    # Not the weights' shapes, which ZeRO and FSDP change. Other tables are for positions.
    tables = {getattr(module, "num_embeddings", 0) for module in model.modules()} - {0}
    rows = min(tables, key=lambda size: abs(size - info.vocab_size), default=0)
    if not rows:
        return
    if lacking := [token for token, number in info.added_tokens.items() if number >= rows]:
        yield (
            f"its {rows:,} embeddings lack {len(lacking)} added token(s), such as {lacking[0]}; "
            f"call model.resize_token_embeddings({info.vocab_size})"
        )
        return
    model_type = getattr(config, "model_type", "")
    spare = max(
        family.spare_tokens.get(model_type, 0) for family in (family_named(info.family), TEXT)
    )
    least = info.embeddings or info.vocab_size - spare
    # Many tables are padded, to a multiple that suits the hardware.
    if not least <= rows <= info.vocab_size * 1.1 + 1024:
        yield f"it has {rows:,} embeddings for a vocabulary of {info.vocab_size:,}"


def _comparisons(info: ModelInfo, config: Any) -> Iterator[Comparison]:
    image = info.media.get("image")
    for kind, layout in info.media.items():
        # Some models take frames as images, whatever id their config has for a video.
        as_image = kind == "video" and image and image.token_id == layout.token_id
        if not as_image and layout.token_id != NO_PLACEHOLDER:
            theirs = getattr(config, f"{kind}_token_id", None)
            yield f"the {kind} placeholder's id", layout.token_id, theirs
        yield from layout.comparisons(kind, config, info.processor.get(kind, {}))
    # A composed model may run a tower at any size, and pool its features in any way.
    if info.model_type and config is not None and not info.features:
        ours = (family for family in FAMILIES if info.model_type in family.model_types)
        # One of ours may have lent its parts to a type with another config.
        named = [family for family in [family_named(info.family)] if family not in FAMILIES]
        checks = (family.check for family in (*named, *ours) if family.check)
        yield from next(checks, tile_comparisons)(info, config)
