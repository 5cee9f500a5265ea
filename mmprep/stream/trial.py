"""Trying whether a live model, with its kernels, keeps packed documents apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mmprep.format.model import ModelInfo
from mmprep.stream.media import EncoderBatch, encoder_batches, expand_all
from mmprep.stream.row import Row

_TrialDocument = Mapping[str, Sequence[int]]


@torch.no_grad()
def stays_apart(
    model: nn.Module,
    info: ModelInfo,
    packed: Callable[[Row], dict[str, Any]],
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    """A document must not change with the one before it, nor differ from itself alone."""
    encoder = next(iter(encoder_batches([], info)), None)
    first, other, second = (_document(info, encoder, *d) for d in ((9, 0), (9, 1), (4, 2)))

    def logits(*documents: _TrialDocument, without: Sequence[str] = ()) -> Tensor:
        batch = packed(Row.of(documents, info, device))
        if encoder:
            dummies = encoder.layout.dummy(encoder.kind, device) * len(documents)
            batch |= expand_all(info.media, dummies, dtype)
        given = {k: v for k, v in batch.items() if not k.startswith(("labels", *without))}
        found: Tensor = model(**given).logits[0, -len(second["input_ids"]) :].float()
        return found

    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        plain = ("cu_seq_lens", "max_length", "seq_idx", *["position_ids"] * (not info.mrope))
        alone = logits(second, without=plain)
        try:
            inside, beside_other = logits(first, second), logits(other, second)
        except (TypeError, ValueError, IndexError, RuntimeError):
            return False  # It cannot take a packed row.
    finally:
        for module, training in modes:
            module.training = training
    # The same shapes round alike, and other shapes do not.
    scale, rounding = alone.std(), torch.finfo(next(model.parameters()).dtype).eps
    unchanged = (inside - beside_other).abs().max() <= 1e-4 * scale
    return bool(unchanged and (inside - alone).abs().mean() <= max(1e-4, 4 * rounding) * scale)


def _document(
    info: ModelInfo, encoder: EncoderBatch | None, words: int, seed: int
) -> _TrialDocument:
    """So many random tokens, the dummy of one kind of media, and twelve more."""
    draw, fillers = np.random.default_rng(seed), {m.token_id for m in info.media.values()}
    plain = [n for n in range(info.vocab_size // 4, info.vocab_size // 4 + 64) if n not in fillers]
    before, after = (draw.choice(plain, count).tolist() for count in (words, 12))
    dummy = encoder.dummy_tokens() if encoder else {"input_ids": []}
    text = {array.name: array.padding or 0 for array in info.family_arrays}
    return {
        name: [*before, *values, *after]
        if name == "input_ids"
        else [*[text[name]] * words, *values, *[text[name]] * 12]
        for name, values in dummy.items()
    }
