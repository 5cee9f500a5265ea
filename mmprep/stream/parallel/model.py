"""A stock transformers model that takes split batches. This does not import transformers."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmprep.errors import SettingsError
from mmprep.stream.parallel.exchange import Route

_FOR_THE_LOSS = ("shift_labels", "loss_weights", "num_items_in_batch")
_LOCAL = ("eager", "sdpa", "flex_attention")
"""Flash attention is not among them, since Ulysses and ring libraries patch it in place."""


class SplitModel(nn.Module):
    """Encodes this rank's media, exchanges the features, and runs the decoder on its tokens.

    Wrap this in DDP or FSDP, not the model within. The decoder's attention must be a
    sequence-parallel one: it receives the batch's offsets and `token_index` as keyword arguments.
    """

    def __init__(self, model: Any, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.model, self.group = model, group

    def forward(self, *, media_routes: dict[str, Route], **batch: Any) -> Any:
        self._require_parallel_attention()
        for name in _FOR_THE_LOSS:
            batch.pop(name, None)
        encoded = {}
        for kind, route in media_routes.items():
            inputs = {key: batch.pop(key) for key in route.keys}
            if kind == "audio":
                # These models take no precomputed features, but they take embeddings.
                embeddings = self.model.get_input_embeddings()(batch.pop("input_ids"))
                features = _rows(self._encode(kind, inputs).pooler_output)
                batch["inputs_embeds"] = route.merge(embeddings, features, self.group)
                continue
            output = encoded[kind] = self._encode(kind, inputs)
            output.pooler_output = self._exchange(output.pooler_output, route)
            if deep := getattr(output, "deepstack_features", None):  # Qwen3-VL has these.
                output.deepstack_features = [self._exchange(layer, route) for layer in deep]
        return self.model(**batch, **{"mm_encoder_outputs": encoded} if encoded else {})

    def _require_parallel_attention(self) -> None:
        """A stock kernel would run on the local tokens alone, and train wrongly without error."""
        name = self.model.config.get_text_config()._attn_implementation
        if name in _LOCAL and dist.is_initialized() and dist.get_world_size(self.group) > 1:
            raise SettingsError(
                f"the decoder's attention is {name!r}, which sees only this rank's tokens; "
                "register a sequence-parallel one with transformers.AttentionInterface, and set it"
            )

    def _encode(self, kind: str, inputs: dict[str, Tensor]) -> Any:
        encode = getattr(self.model.base_model, f"get_{kind}_features", None)
        if encode is None:
            raise SettingsError(
                f"{type(self.model).__name__} has no get_{kind}_features; call its encoder "
                "yourself, and give the result to `merge` of the batch's media_routes"
            )
        return encode(**inputs, return_dict=True)

    def _exchange(self, features: Tensor | list[Tensor], route: Route) -> Tensor | list[Tensor]:
        """In the form that the model gave: a tensor with an axis of items, or a list."""
        rows = route.exchange(_rows(features), self.group)
        return rows[None] if isinstance(features, Tensor) else [rows]


def _rows(features: Tensor | list[Tensor]) -> Tensor:
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])
