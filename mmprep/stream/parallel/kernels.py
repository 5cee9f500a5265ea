"""The kernels of ring-flash-attention, which is optional."""

import sys
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mmprep.errors import cause_of
from mmprep.format.layouts.base import from_host
from mmprep.stream.parallel.splits import SplitRow

_MODULES = {
    "ring": "ring_flash_attn_varlen",
    "zigzag": "zigzag_ring_flash_attn_varlen",
    "llama3": "llama3_flash_attn_varlen",
}
_ALIAS = "_mmprep_ring_flash_attn"
_WIDEST_HEAD = 256


@cache
def _functions() -> dict[str, Any] | str:
    """By split, or why there are none.

    The package's `__init__` imports an adapter that fails on newer transformers. The kernels do
    not need it, so they are imported from the same folder under another name.
    """
    spec = find_spec("ring_flash_attn")
    if not (spec and spec.submodule_search_locations):
        return "it is not installed"
    sys.modules[_ALIAS] = package = ModuleType(_ALIAS)
    package.__path__ = list(spec.submodule_search_locations)
    try:
        return {
            split: getattr(import_module(f"{_ALIAS}.{name}"), f"{name}_func")
            for split, name in _MODULES.items()
        }
    except (ImportError, AttributeError) as error:
        why = f"it does not import ({cause_of(error)})"
    warnings.warn(f"ring-flash-attn is installed, but {why}; it needs flash-attn", stacklevel=1)
    return why


def runs_on(query: Tensor) -> bool:
    half = query.dtype in (torch.float16, torch.bfloat16)
    return half and query.is_cuda and torch.cuda.get_device_capability(query.device)[0] >= 8


def obstacle(query: Tensor, plain: bool) -> str | None:
    """Why the kernels cannot compute this attention. `plain` says that it is only causal."""
    if not plain or query.shape[-1] > _WIDEST_HEAD or query.shape[-1] % 8:
        return "the model has a window, a soft cap, sinks or a width of heads that they lack"
    if not runs_on(query):
        return "they take float16 or bfloat16, on a GPU from Ampere on"
    found = _functions()
    return found if isinstance(found, str) else None


def flash_ring(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    row: SplitRow,
    scale: float,
    group: dist.ProcessGroup | None,
) -> Tensor:
    """All are [heads, tokens, width]. `group` has the ring's ranks alone."""
    functions, (queries, keys, more) = _functions(), row.split.offsets(row.lengths)
    assert not isinstance(functions, str)
    sides = [queries, keys] if more else [queries]
    output: Tensor = functions[row.split.name](
        *(tensor.transpose(0, 1).contiguous() for tensor in (query, key, value)),
        *(from_host(offsets.tolist(), torch.int32, query.device) for offsets in sides),
        *(int(np.diff(offsets).max()) for offsets in sides),
        # That split gathers all ranks' keys, so it takes one head at a time.
        **(more and more | {"heads_k_stride": 1}),
        softmax_scale=scale,
        causal=True,
        group=group,
    )
    return output.transpose(0, 1)
