"""Gives the decoder of a transformers model the split attention, through its own interfaces.

A model asks for a mask for each type of layer, and hands that to the attention function. Under a
split the "mask" is a `SplitAttention`. So each layer gets its own window, and still has the row
when gradient checkpointing runs it again. Without a split, the model's former attention runs.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mmprep.errors import SettingsError
from mmprep.models.isolation import decoder_of, is_recurrent
from mmprep.stream.parallel.attention import SplitAttention

_STOCK = re.compile(r"(paged\|)?(eager|sdpa|flex_attention|flash_attention_\d|.+/.+)")
"""They see only this rank's tokens. A name with a slash is a kernel from the Hub."""
_NAMES: dict[str, str] = {}
"""Ours for each stock one. It must not hold "flash", which transformers would try to load."""
_UNSUPPORTED = ("position_bias", "indices", "block_indices", "sinks")


@dataclass
class _SplitForward:
    attention: SplitAttention
    calls: int = 0


_STEP: ContextVar[_SplitForward | None] = ContextVar("split step", default=None)


def has_own_attention(config: Any) -> bool:
    """Whether the user has registered one, which is then taken to be sequence-parallel."""
    name = decoder_of(config)._attn_implementation or "eager"
    return not (_STOCK.fullmatch(name) or name in _NAMES.values())


@contextmanager
def split_attention(config: Any, attention: SplitAttention) -> Iterator[None]:
    """Around the forward pass. The decoder keeps our function afterwards, for the backward pass."""
    decoder = decoder_of(config)
    if is_recurrent(config):
        _refuse(decoder, "has layers that carry a state from one token to the next")
    if decoder._attn_implementation not in _NAMES.values():
        # The plain attribute would also set it for the encoders, if their configs lie within.
        decoder._attn_implementation_internal = _register(decoder._attn_implementation or "eager")
    token = _STEP.set(step := _SplitForward(attention))
    try:
        yield
    except (TypeError, AttributeError) as error:
        if SplitAttention.__name__ not in str(error):
            raise
        _refuse(decoder, "computes with its attention mask itself")
    finally:
        _STEP.reset(token)
    if not step.calls:
        _refuse(decoder, "does not take its attention from transformers.AttentionInterface")


def _refuse(config: Any, why: str) -> NoReturn:
    raise SettingsError(
        f"the decoder ({config.model_type}) {why}, so SplitModel cannot split its attention; train "
        "it without a split, or set an attention of your own, registered under a name of its own"
    )


def _register(stock: str) -> str:
    from transformers import AttentionInterface, AttentionMaskInterface

    name = _NAMES.setdefault(stock, f"mmprep_split_{len(_NAMES)}")
    AttentionInterface.register(name, torch.compiler.disable(partial(_attend, stock)))
    AttentionMaskInterface.register(name, torch.compiler.disable(partial(_mask, stock)))
    return name


def _mask(stock: str, *, config: Any, **options: Any) -> Any:
    if not (step := _STEP.get()):
        from transformers import AttentionMaskInterface

        make = AttentionMaskInterface().get(stock)
        with _as_stock(config, stock):
            return make and make(config=config, **options)
    if options.get("use_vmap") or "allow_is_bidirectional_skip" in options:
        _refuse(config, "has a mask that is not causal")
    size = options.get("local_size")
    if size and size == getattr(config, "attention_chunk_size", None):
        return replace(step.attention, chunk=size)
    return replace(step.attention, window=size)


def _attend(
    stock: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    step, config = _STEP.get(), module.config
    if not isinstance(attention_mask, SplitAttention):
        if step:
            _refuse(config, "makes an attention mask of its own")
        with _as_stock(config, stock):
            return _stock(module, stock)(module, query, key, value, attention_mask, **options)
    if options.get("dropout"):
        raise SettingsError(
            f"the split attention has no dropout, and the model asks for {options['dropout']}; "
            "load it with its attention's dropout set to 0"
        )
    for name in (name for name in _UNSUPPORTED if options.get(name) is not None):
        _refuse(config, f"gives its attention a {name}")
    if step:
        step.calls += 1
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    (query,), (key,), (value,) = query, key, value
    output = attention_mask(query, key, value, scale, options.get("softcap"), options.get("s_aux"))
    return output.transpose(0, 1)[None].contiguous(), None


def _stock(module: nn.Module, name: str) -> Any:
    from transformers import AttentionInterface

    if name != "eager":
        return AttentionInterface()[name]
    # Each model's file has its own, and a subclass may lie in another.
    files = (vars(sys.modules[kind.__module__]) for kind in type(module).__mro__)
    return next(file[key] for file in files if (key := "eager_attention_forward") in file)


@contextmanager
def _as_stock(config: Any, name: str) -> Iterator[None]:
    """Flash attention finds its kernel by the config's name for it."""
    ours, config._attn_implementation_internal = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation_internal = ours
