"""Precomputed features: the tensors of a `.pt` file, loaded as weights only."""

import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from mmprep.errors import BadSample
from mmprep.media.source import name_of, open_source
from mmprep.sample import Tensor

MAX_BYTES = 4 << 30
MAX_TENSORS = 256
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,47}")
"""It becomes part of a tar member's name."""
_PROMPT = re.compile(r"prompt_(ids|mask)(\.\d+)?")
_TAKEN = ("id", "extra")
"""A batch has the record's own under these names."""


def read_features(source: Tensor, captioned: bool, notes: set[str]) -> dict[str, NDArray[Any]]:
    """What lies in lists and dicts is named with dots. A file of one tensor gives `features`."""
    path = name_of(source)
    with open_source(source) as file:
        if file.seek(0, 2) > MAX_BYTES:
            raise _too_large(path)
        file.seek(0)
        data = io.BytesIO(file.read())
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(data, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive or pickle can raise anything.
        asked = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it asks for {asked[1]}" if asked else f"{type(error).__name__}: {error}"[:120]
        raise _bad(path, f"cannot be loaded as weights only ({cause})") from None

    arrays, names, size = {}, set(), 0
    for count, (name, value) in enumerate(_leaves(content, "", 0)):
        if count >= MAX_TENSORS:
            raise _bad(path, f"has over {MAX_TENSORS} entries")
        if type(value) in (bool, float) or (type(value) is int and abs(value) < 1 << 63):
            value = torch.tensor([value])
        if not isinstance(value, torch.Tensor) or not value.numel():
            notes.add(f"feature {name[:48]!r}, which is empty or no tensor, dropped")
            continue
        if captioned and _PROMPT.fullmatch(name):
            notes.add("a file's own prompt, replaced by the record's caption")
            continue
        if name in _TAKEN:
            notes.add(f"feature {name!r}, given as 'features.{name}'")
            name = f"features.{name}"
        if not _NAME.fullmatch(name) or name.lower() in names:
            raise _bad(
                path, f"has the name {name[:60]!r}, which cannot be a file's or is there twice"
            )
        if (size := size + max(4, value.itemsize) * value.numel()) > MAX_BYTES:
            raise _too_large(path)
        names.add(name.lower())
        arrays[name] = _array(value, path)
    if not arrays:
        raise _bad(path, "holds no tensor" + " besides a prompt" * captioned)
    return arrays


def _leaves(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, list | tuple) and all(type(item) in (int, float) for item in value):
        small = all(abs(item) < 1 << 63 for item in value)
        value = torch.tensor(value) if small else None
    if isinstance(value, dict | list | tuple) and value and depth < 4:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{name}.{key}" if name else str(key), depth + 1)
    else:
        yield name or "features", value


def _array(tensor: torch.Tensor, path: str) -> NDArray[Any]:
    try:
        # NumPy has no bfloat16 or float8, and float32 holds them exactly.
        narrow = tensor.is_floating_point() and tensor.itemsize <= 2 and tensor.dtype != torch.half
        return (tensor.float() if narrow else tensor).numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise _bad(path, f"has a tensor that is no plain array ({error!s:.80})") from None


def _too_large(path: str) -> BadSample:
    return BadSample("too_large", f"{path} holds over {MAX_BYTES >> 30} GiB; split it")


def _bad(path: str, problem: str) -> BadSample:
    return BadSample("bad_media", f"{path} {problem}; save it as a dict of plainly named tensors")
