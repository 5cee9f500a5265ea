"""A stock transformers model that takes split batches."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmprep.errors import SettingsError
from mmprep.format.layouts.features import Features
from mmprep.settings import suggest
from mmprep.stream.batches import weighted_mean
from mmprep.stream.features import as_arguments, feature_rows, takes_features
from mmprep.stream.parallel.attention import KERNELS, SplitAttention
from mmprep.stream.parallel.exchange import Route, require_rank
from mmprep.stream.parallel.interface import has_own_attention, split_attention
from mmprep.stream.parallel.loss import chunked_losses
from mmprep.stream.parallel.splits import SplitRow

_FOR_THE_LOSS = ("shift_labels", "loss_weights", "num_items_in_batch", "documents")


class ChunkedLoss(NamedTuple):
    loss: Tensor
    """This rank's term, as from `batch_loss`."""
    token_losses: Tensor
    """Unweighted, in the shape of `shift_labels`, and 0 without a target."""


class SplitModel(nn.Module):
    """Encodes this rank's media, exchanges the features, and runs the decoder on its tokens.

    Wrap this in DDP or FSDP, not the model within. The decoder gets the attention that the batch's
    split needs, unless it has one that you registered. `kernel` says what computes a ring:
    "ring-flash-attn", "torch", or with "auto" the former where it can.

    With `loss_chunks`, the result is a `ChunkedLoss`, made of the logits of one such share of the
    targets at a time. Otherwise it is the model's own output.
    """

    def __init__(
        self,
        model: Any,
        group: dist.ProcessGroup | None = None,
        *,
        kernel: str = "auto",
        loss_chunks: int | None = None,
    ) -> None:
        super().__init__()
        if kernel not in KERNELS:
            raise SettingsError(f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}")
        if loss_chunks is not None and loss_chunks < 1:
            raise SettingsError(f"loss_chunks={loss_chunks} must be at least 1; try 16")
        self.model, self.group, self.kernel, self.loss_chunks = model, group, kernel, loss_chunks

    def forward(
        self,
        *,
        media_routes: dict[str, Route],
        split_row: SplitRow | None = None,
        features: dict[str, Features] | None = None,
        **batch: Any,
    ) -> Any:
        attention = self._attention(split_row)
        targets = {name: batch.pop(name) for name in _FOR_THE_LOSS if name in batch}
        if features:  # Sound may have stayed as it was encoded.
            stored = {kind: r for kind, r in media_routes.items() if features.keys() & r.keys}
            batch = self._with_stored_features(batch, stored, features)
            media_routes = {kind: r for kind, r in media_routes.items() if kind not in stored}
        forward = partial(self.model, **self._with_features(batch, media_routes))
        with attention:
            if not self.loss_chunks:
                return forward()
            head = self.model.get_output_embeddings()
            losses = chunked_losses(forward, head, targets["shift_labels"], self.loss_chunks)
        return ChunkedLoss(weighted_mean(losses, targets), losses)

    def _attention(self, row: SplitRow | None) -> AbstractContextManager[None]:
        """A stock one would run on this rank's tokens alone, and train wrongly without an error."""
        if has_own_attention(self.model.config):
            return nullcontext()
        if row is None and dist.is_initialized() and dist.get_world_size(self.group) > 1:
            raise SettingsError("the batch has lost its split_row; give SplitModel all its keys")
        if row is None or row.split.size == 1:
            return nullcontext()
        require_rank(row.split.rank, row.split.size, self.group)
        extremes = torch.stack([row.checksum, -row.checksum])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.sum():
            raise SettingsError(
                "the ranks of this sequence-parallel group have different packs; give their "
                "datasets the same seed, and the data-parallel rank and world_size"
            )
        return split_attention(self.model.config, SplitAttention(row, self.group, self.kernel))

    def _with_features(self, batch: dict[str, Any], routes: dict[str, Route]) -> dict[str, Any]:
        encoded = {}
        for kind, route in routes.items():
            inputs = {key: batch.pop(key) for key in route.keys}
            if kind == "audio":
                # These models take no precomputed features, but they take embeddings.
                embeddings = self.model.get_input_embeddings()(batch.pop("input_ids"))
                features = feature_rows(self._encode(kind, inputs).pooler_output)
                batch["inputs_embeds"] = route.merge(embeddings, features, self.group)
                continue
            self._require_features_argument()
            output = encoded[kind] = self._encode(kind, inputs)
            output.pooler_output = self._exchange(output.pooler_output, route)
            if deep := getattr(output, "deepstack_features", None):  # Qwen3-VL has these.
                output.deepstack_features = [self._exchange(layer, route) for layer in deep]
        return batch | {"mm_encoder_outputs": encoded} if encoded else batch

    def _with_stored_features(
        self, batch: dict[str, Any], routes: dict[str, Route], layouts: dict[str, Features]
    ) -> dict[str, Any]:
        """Those of `mmprep precompute`, which need no encoder."""
        for route in routes.values():
            (key,) = route.keys
            batch[key] = route.exchange(batch[key], self.group)
        batch = as_arguments(batch, layouts, self.model.get_input_embeddings())
        if "mm_encoder_outputs" in batch:
            self._require_features_argument()
        return batch

    def _require_features_argument(self) -> None:
        if not takes_features(self.model):
            raise SettingsError(
                f"{type(self.model).__name__} takes no mm_encoder_outputs, so it would train "
                "without its pictures; install transformers 5.18 or newer, or else call its "
                "encoder yourself, and give the result to `merge` of the batch's media_routes"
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
        rows = route.exchange(feature_rows(features), self.group)
        return rows[None] if isinstance(features, Tensor) else [rows]
