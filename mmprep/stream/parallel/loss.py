"""Cross-entropy that holds the logits of only a few tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from mmprep.errors import SettingsError
from mmprep.format.meta import IGNORE

_SMALL, _LARGE = 2.0**-20, 2.0**40


def chunked_losses(
    forward: Callable[[], Any], head: nn.Module | None, shift_labels: Tensor, chunks: int
) -> Tensor:
    """Each token's loss, or 0 without a target. `forward` runs the model, and `head` ends it.

    The targets are dealt into `chunks` parts, empty ones too, since under FSDP all ranks must call
    the head equally often. The backward pass computes each part's logits again.
    """
    hidden, finish = _up_to_head(forward, head)
    assert head is not None
    labels = shift_labels.flatten()

    def losses(rows: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(finish(head(rows).float()), targets, reduction="none")

    places = (labels != IGNORE).nonzero().flatten()
    rows = hidden[:, -shift_labels.shape[-1] :].flatten(0, 1)[places]
    parts = zip(rows.tensor_split(chunks), labels[places].tensor_split(chunks), strict=True)
    found = torch.cat([checkpoint(losses, *part, use_reentrant=False) for part in parts])
    return found.new_zeros(len(labels)).index_copy(0, places, found).view_as(shift_labels)


def _up_to_head(
    forward: Callable[[], Any], head: nn.Module | None
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The head's input, and what the model does to its output: Gemma caps it, Granite scales it.

    The model is shown one token's worth of known logits, so no config has to be understood.
    """
    inputs, shown = list[Tensor](), list[Tensor]()

    def before(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        inputs.append(arguments[0])
        return arguments[0][..., :1, :].detach()

    def after(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
        ramp = torch.linspace(-100, 100, logits.shape[-1], device=logits.device)
        ramp[0], ramp[1] = _SMALL, _LARGE
        shown.append(ramp)
        return ramp.expand_as(logits).clone()

    if head is not None:
        with head.register_forward_pre_hook(before), head.register_forward_hook(after):
            logits = forward().logits[:1]
    if len(inputs) == 1 and logits.numel() == len(shown[0]):
        small, large = logits.flatten()[:2].tolist()
        scale, capped = small / _SMALL, large < small / _SMALL * _LARGE / 2

        def finish(values: Tensor) -> Tensor:
            if capped:
                return values.mul(scale / large).tanh().mul(large)
            return values if scale == 1 else values * scale

        if torch.allclose(finish(shown[0]), logits.flatten().float(), rtol=1e-5, atol=1e-5):
            return inputs[0], finish
    raise SettingsError(
        "this model's logits are not those of its output embeddings, scaled or capped; "
        "remove loss_chunks, and give its logits to batch_loss"
    )
