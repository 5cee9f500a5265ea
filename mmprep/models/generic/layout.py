"""Learning a `Processed` layout from what a processor gives for two items, alone and together."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from mmprep.format.layouts.processed import ZEROS, Argument, RunLengths, padded_cat
from mmprep.models.generic.processor import Processor, Unsupported
from mmprep.models.generic.tensors import find_levels, run_lengths, stored

Outputs = Mapping[str, Any]


def learn_argument(name: str, alone: Sequence[Outputs], together: Outputs, exact: bool) -> Argument:
    """From the outputs for each of two items, and for both.

    Unless `exact`, features and masks may change beside another item, as a sound's last frame does.
    """
    pieces, whole = [outputs[name] for outputs in alone if name in outputs], together.get(name)
    if not all(isinstance(values, Tensor) and values.ndim for values in (*pieces, whole)):
        raise Unsupported(f"gives {name} as no tensor with an axis")
    assert isinstance(whole, Tensor)
    dtype = str(whole.dtype).removeprefix("torch.")
    for axis in range(whole.ndim) if {piece.ndim for piece in pieces} == {whole.ndim} else ():
        real = padded_cat([torch.ones_like(p, dtype=torch.bool) for p in pieces], axis, 0)
        if real.shape != whole.shape:
            continue
        # A sound's features are padded by their own values, and its mask may keep a frame more.
        loose, padding = not exact and whole.ndim > 1, whole[~real]
        padding = padding[: 0 if whole.is_floating_point() else None][-1:] if loose else padding
        fill = float(padding[0]) if len(padding) and (padding == padding[0]).all() else 0
        if loose or torch.equal(padded_cat(pieces, axis, fill), whole):
            return Argument(dtype, axis, fill)
    raise Unsupported(f"joins the {name} of two items by a rule that mmprep cannot follow")


def off_axis(outputs: Outputs, arguments: Mapping[str, Argument]) -> dict[str, tuple[int, ...]]:
    """The sizes that padding would have to make alike."""
    return {
        name: tuple(size for axis, size in enumerate(values.shape) if axis != arguments[name].axis)
        for name, values in outputs.items()
    }


def unpadded(
    alone: Sequence[Outputs], arguments: Mapping[str, Argument]
) -> dict[str, tuple[int, ...]]:
    """Those sizes, where the items agree, so that nothing was learnt about padding."""
    first, second = (off_axis({n: o[n] for n in arguments if n in o}, arguments) for o in alone)
    return {n: shape for n, shape in (first | second).items() if first.get(n, shape) == shape}


def with_levels(
    name: str, argument: Argument, alone: Sequence[Outputs], processor: Processor, kind: str
) -> Argument:
    examples = [
        values for outputs in alone if name in outputs and (values := outputs[name]).numel()
    ]
    # A mask has the same few values as a table, but is no picture.
    if kind == "audio" or not examples or len(examples[0].flatten()[:100_000].unique()) < 8:
        return argument
    levels = find_levels(examples, processor.component(kind), processor.options(kind))
    return replace(argument, levels=levels)


def dummy_tensors(outputs: Outputs, arguments: Mapping[str, Argument]) -> dict[str, RunLengths]:
    """Pixels and features become one value. Sizes, masks and positions stay as they are."""
    tensors = {}
    for name, values in outputs.items():
        for member, array in stored(name, values, arguments[name]).items():
            if arguments[name].levels and member != name + ZEROS:
                array = np.full(array.shape, 255, np.uint8)
            elif array.dtype.kind == "f" and (array % 1).any():
                array = np.full_like(array, 0.5)
            tensors[member] = run_lengths(array)
    return tensors


def values_key(dummy: Mapping[str, RunLengths]) -> str:
    """The largest tensor that even the least item has, other than a mask."""
    names = (name for name in dummy if not name.endswith(ZEROS))
    return max(names, key=lambda name: ("mask" not in name, math.prod(dummy[name].shape)))
