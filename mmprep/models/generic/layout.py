"""Learning a `Processed` layout from what a processor gives for two items, alone and together."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from mmprep.format.layouts.processed import ZEROS, Argument, RunLengths, padded_cat
from mmprep.models.generic.processor import Processor, Unsupported
from mmprep.models.generic.tensors import find_levels, run_lengths, stored

Outputs = Mapping[str, Any]


def learn_argument(
    name: str,
    alone: Sequence[Outputs],
    together: Outputs,
    in_rows: Callable[[], Outputs],
    exact: bool,
) -> Argument:
    """`together` is for one text with both items, and `in_rows` for a text with each.

    Unless `exact`, floats may change beside another item, as the last frames of a sound do.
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
        padding = whole[~real]
        fill = float(padding[0]) if len(padding) and (padding == padding[0]).all() else 0
        loose = whole.is_floating_point() and not exact and whole.ndim > 1
        if loose or torch.equal(padded_cat(pieces, axis, fill), whole):
            by_row = False
            with suppress(Unsupported):
                by_row = axis > 0 and len(whole) == 1 and len(in_rows()[name]) == 2
            return Argument(dtype, axis, fill, by_row)
    raise Unsupported(f"joins the {name} of two items by a rule that mmprep cannot follow")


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
