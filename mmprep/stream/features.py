"""Giving the features that `mmprep precompute` stored to a model, if it is the right one."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.layouts.features import Features, Nesting
from mmprep.format.manifest import digest
from mmprep.format.model import ModelInfo

_HALVES = (torch.bfloat16, torch.float16)


@dataclass
class EncoderOutput:
    """In place of transformers' classes, which differ from model to model."""

    pooler_output: Tensor | list[Tensor]
    deepstack_features: list[Tensor | list[Tensor]]

    def to_tuple(self) -> tuple[object, ...]:
        return self.pooler_output, self.deepstack_features

    @classmethod
    def of(cls, rows: Tensor, nestings: Sequence[Nesting]) -> "EncoderOutput":
        """From [placeholders, levels, width]."""
        first, *deep = map(_nested, rows.unbind(1), nestings)
        return cls(first, deep)


def _nested(rows: Tensor, nesting: Nesting) -> Tensor | list[Tensor]:
    rows = rows[(None,) * (nesting.axes - 2)]
    return [rows] if nesting.listed else rows


def feature_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """[placeholders, width], however an encoder has nested them."""
    pieces = [features] if isinstance(features, Tensor) else features
    return torch.cat([piece.flatten(0, -2) for piece in pieces])


def stored_features(info: ModelInfo) -> dict[str, Features]:
    """By their keys in a batch. Empty unless the media is stored as features."""
    return {layout.values_key: layout for layout in info.features.values()}


def as_arguments(
    batch: dict[str, Any], layouts: Mapping[str, Features], embeddings: nn.Module | None
) -> dict[str, Any]:
    """With the features in the arguments in which the model takes them."""
    outputs = {}
    for key in layouts.keys() & batch.keys():
        rows, layout = batch.pop(key), layouts[key]
        if layout.argument != "audio":
            outputs[layout.argument] = EncoderOutput.of(rows, layout.nestings)
            continue
        if embeddings is None:
            raise SettingsError(
                "a model takes the features of sound only among its embeddings; give the collator "
                "model=, whose table of embeddings it then uses"
            )
        ids = batch.pop("input_ids")
        embedded = embeddings(ids)
        places = (ids == layout.token_id).unsqueeze(-1)
        batch["inputs_embeds"] = embedded.masked_scatter(places, rows[:, 0].to(embedded.dtype))
    return batch | {"mm_encoder_outputs": outputs} if outputs else batch


def takes_features(model: nn.Module) -> bool:
    """One that does not would swallow them, and train on bare placeholders."""
    # A class's own `forward`, since Liger and others replace that of the outermost instance.
    forwards = (type(module).forward for module in model.modules())
    return any("mm_encoder_outputs" in inspect.signature(f).parameters for f in forwards)


def inner_model(model: nn.Module) -> Any:
    """The transformers model, within PEFT, DDP and their like."""
    found = (module for module in model.modules() if hasattr(type(module), "get_decoder"))
    return next(found, None)


def encoder_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """All but those of the decoder and its head."""
    inner = inner_model(model)
    decoding = [inner.get_decoder(), inner.get_input_embeddings(), inner.get_output_embeddings()]
    others = {id(p) for module in decoding if module is not None for p in module.parameters()}
    return ((name, p) for name, p in inner.named_parameters() if id(p) not in others)


def weights_digest(model: nn.Module, dtype: torch.dtype) -> str:
    """Of the encoders, rounded to this type, and whatever a wrapper has made of their names."""
    halves = (p.detach().to("cpu", dtype).flatten() for _, p in encoder_parameters(model))
    return digest(sorted(storage.crc32(half.view(torch.int16).numpy().data) for half in halves))


def weights_digests(model: nn.Module) -> tuple[str, ...]:
    return tuple(weights_digest(model, dtype) for dtype in _HALVES)


def check_features(folder: str, info: ModelInfo, model: nn.Module) -> None:
    """A model whose encoders were removed, to save their memory, passes."""
    layouts, held = list(info.features.values()), f"{folder} holds precomputed features"
    instead = "or pack the samples that `mmprep precompute` was given"
    pictures = any(layout.argument != "audio" for layout in layouts)
    if inner_model(model) is None or (pictures and not takes_features(model)):
        raise SettingsError(
            f"{held}, and this model takes no mm_encoder_outputs, so it would train without its "
            f"pictures; install transformers 5.18 or newer, {instead}"
        )
    parameters = dict(encoder_parameters(model))
    if trained := [name for name, parameter in parameters.items() if parameter.requires_grad]:
        raise SettingsError(
            f"{held}, so its encoders and projector cannot be trained, but {len(trained)} of their "
            f"tensors would be, such as {trained[0]}; freeze them, keep adapters off them, "
            f"{instead}"
        )
    if not parameters:
        return
    if any(type(p) is not nn.Parameter or p.is_meta or not p.numel() for p in parameters.values()):
        raise SettingsError(
            f"{held}, and weights that are sharded or quantised cannot be compared with those that "
            "made them; check the model before that, or remove its encoders, or skip the check"
        )
    digests = dict(zip(_HALVES, layouts[0].weights, strict=True))
    if all(weights_digest(model, dtype) != expected for dtype, expected in digests.items()):
        raise SettingsError(
            f"{held} of other encoder or projector weights than this model's; run `mmprep "
            f"precompute` with this checkpoint as --model, and in its --dtype, {instead}"
        )
