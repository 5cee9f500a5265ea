"""A processor's tensors in the fewest bytes that give them back exactly."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmprep.format.layouts.processed import ZEROS, Argument, Levels, RunLengths
from mmprep.models.generic.trials import BANDS

_CACHED = 1 << 14


def stored(name: str, values: Tensor, argument: Argument) -> dict[str, NDArray[Any]]:
    if not values.is_floating_point():
        return {name: _narrowed(values.numpy())}
    values = values if values.dtype == torch.float64 else values.float()
    coded = argument.levels and as_bytes(values, argument.levels)
    if not coded:
        return {name: values.numpy()}
    codes, zeros = coded
    return {name: codes.numpy()} | ({} if zeros is None else {name + ZEROS: zeros.numpy()})


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """
    >>> [_narrowed(np.array(values)).dtype.name for values in ([0, 255], [-1, 255], [1 << 31])]
    ['uint8', 'int16', 'int64']
    """
    least, most = int(values.min(initial=0)), int(values.max(initial=0))
    kinds = [np.iinfo(name) for name in ("uint8", "int16", "int32", "int64")]
    return values.astype(next(k.dtype for k in kinds if k.min <= least and most <= k.max))


def as_bytes(values: Tensor, levels: Levels) -> tuple[Tensor, Tensor | None] | None:
    """Each value's place in its table, and where it is padding of 0. None if one is neither."""
    if (
        not values.numel()
        or values.ndim < -levels.axis
        or values.shape[levels.axis] % (3 * levels.run)
    ):
        return None
    values = values.contiguous()
    codes, wrong = (torch.empty(values.shape, dtype=kind) for kind in (torch.uint8, torch.bool))
    tables = np.array(levels.tables, np.float32)
    scale = 255 / (tables[:, -1:] - tables[:, :1])
    shift, offsets = 0.5 - tables[:, :1] * scale, np.array([[0], [256], [512]])
    given, places, differ = (levels.by_channel(t).numpy() for t in (values, codes, wrong))
    for piece in _pieces(given.shape):
        scaled = given[piece] * scale
        scaled += shift
        with np.errstate(invalid="ignore"):  # What is no byte fails the comparison below.
            places[piece] = scaled.astype(np.int32)
        found = tables.take(places[piece] + offsets, mode="clip")
        np.not_equal(found, given[piece], out=differ[piece])
    if not wrong.numpy().any():
        return codes, None
    if values.numpy().any(where=wrong.numpy()):
        return None
    for axis in range(wrong.ndim):
        if (wrong.numpy() == (first := wrong.narrow(axis, 0, 1)).numpy()).all():
            wrong = first
    return codes, wrong


def _pieces(shape: Sequence[int]) -> Iterator[tuple[slice, slice, slice]]:
    """Of [any, 3, any], small enough to stay in the CPU's cache through all the steps."""
    columns = min(shape[2], _CACHED)
    rows = _CACHED // columns
    for row, column in product(range(0, shape[0], rows), range(0, shape[2], columns)):
        yield slice(row, row + rows), slice(None), slice(column, column + columns)


def find_levels(examples: Sequence[Tensor], pictures: Any, options: Any) -> Levels | None:
    """Those that hold all these values. `pictures` is the image or video processor."""
    first = examples[0]
    if first.dtype not in (torch.float32, torch.bfloat16, torch.float16) or first.ndim < 2:
        return None
    axes = [(axis, 1) for axis in range(-1, -first.ndim - 1, -1) if first.shape[axis] == 3]
    if not first.shape[-1] % 3:
        axes += [(-1, first.shape[-1] // 3), (-1, 1)]
    for tables, (axis, run) in product(dict.fromkeys(_tables(pictures, options, first)), axes):
        levels = Levels(tables, axis, run)
        coded = as_bytes(first.float(), levels)
        if not (coded and _has_channels_apart(coded, levels)):
            continue
        if all(as_bytes(values.float(), levels) for values in examples[1:]):
            return levels
    return None


def _has_channels_apart(coded: tuple[Tensor, Tensor | None], levels: Levels) -> bool:
    """Of the first trial picture. Where all have one table, three tiles would pass for channels."""
    codes = coded[0] if coded[1] is None else coded[0].masked_fill(coded[1], 0)
    channels = levels.by_channel(codes).transpose(0, 1).flatten(1)
    shares = torch.stack([((channels >= a) & (channels < b)).float().mean(1) for a, b in BANDS])
    return bool(((shares > shares.max() / 4).sum(0) <= 1).all())


def _tables(
    pictures: Any, options: Mapping[str, Any], like: Tensor
) -> Iterator[tuple[tuple[float, ...], ...]]:
    """What the processor's own methods make of every level, in each order that it may use."""

    def option(name: str) -> Any:
        value = options.get(name, getattr(pictures, name, None))
        return tuple(value) if isinstance(value, list) else value

    ramp = torch.arange(256, dtype=torch.uint8).repeat(3, 1, 1)
    rescale, factor, normalise = map(option, ("do_rescale", "rescale_factor", "do_normalize"))

    def fused(mean: Any, std: Any) -> Any:
        return pictures.rescale_and_normalize(ramp, rescale, factor, normalise, mean, std)

    def in_turn(mean: Any, std: Any, pixels: Any = ramp) -> Any:
        pixels = pictures.rescale(pixels, factor) if rescale else pixels * 1.0
        return pictures.normalize(pixels, mean, std) if normalise else pixels

    def in_numpy(mean: Any, std: Any) -> Any:
        return in_turn(mean, std, ramp.numpy())

    means = sorted(name for name in {"image_mean", *vars(pictures)} if name.endswith("_mean"))
    for name, method in product(means, (fused, in_turn, in_numpy)):
        with suppress(Exception):  # Each processor has only some of these methods.
            table = torch.as_tensor(method(option(name), option(name[:-4] + "std")))
            yield tuple(map(tuple, table.to(like.dtype).float().reshape(3, 256).tolist()))


def run_lengths(values: NDArray[Any]) -> RunLengths:
    flat = values.ravel()
    starts = np.flatnonzero(np.append(len(flat) > 0, flat[1:] != flat[:-1]))
    counts = np.diff(starts, append=len(flat)).tolist()
    firsts = flat[starts].astype(float).tolist()
    return RunLengths(values.dtype.name, values.shape, tuple(firsts), tuple(counts))
