"""The split attention beside one dense mask over the whole row. These run on each rank."""

import sys
from unittest import mock

import torch
import torch.distributed as dist

from mmprep.stream.parallel import kernels
from mmprep.stream.parallel.attention import SplitAttention
from mmprep.stream.parallel.splits import Split, SplitRow
from tests.support import flash

LENGTHS = (8, 104, 16, 32)
LAYERS = {
    "grouped": {"heads": (8, 4)},
    "few key heads": {"heads": (8, 2)},
    "heads that ranks cannot share": {"heads": (9, 3)},
    "narrow values": {"value_width": 4},
    "window": {"window": 30},
    "chunks": {"chunk": 12},
    "soft cap": {"softcap": 1.5},
    "sinks": {"heads": (3, 1), "sinks": True},
    "bfloat16": {"dtype": torch.bfloat16},
}


def dense(query, key, value, sinks, window, chunk, softcap):
    document = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    place = torch.cat([torch.arange(length) for length in LENGTHS])
    behind = place[:, None] - place
    seen = (document[:, None] == document) & (behind >= 0) & (behind < (window or 999))
    seen &= place[:, None] // (chunk or 999) == place // (chunk or 999)
    key, value = (each.repeat_interleave(len(query) // len(key), 0) for each in (key, value))
    scores = query @ key.mT * 0.4
    scores = ((scores / softcap).tanh() * softcap if softcap else scores).exp() * seen
    total = scores.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return scores / total @ value


def error(split, ulysses, heads=(2, 1), value_width=8, sinks=False, dtype=torch.float64, **rules):
    """The largest of any rank, in the output or a gradient, relative to the largest value."""
    group = rules.get("group")
    split = Split(split, dist.get_world_size(group), dist.get_rank(group), ulysses)
    index, tokens = split.token_index(LENGTHS)[split.rank], sum(LENGTHS)
    window, chunk, softcap = (rules.get(name) for name in ("window", "chunk", "softcap"))
    torch.manual_seed(0)
    shapes = (heads[0], 8), (heads[1], 8), (heads[1], value_width), (heads[0], value_width)
    *whole, upstream = (torch.randn(n, tokens, width).to(dtype).double() for n, width in shapes)
    whole = [each.requires_grad_() for each in whole]
    sinks = [torch.randn(heads[0]).double().requires_grad_()] if sinks else []
    expected = dense(*whole, *sinks or [None], window, chunk, softcap)
    expected = expected, *torch.autograd.grad(expected, whole + sinks, upstream)

    row = SplitRow(split, LENGTHS, torch.zeros(()))
    attention = SplitAttention(row, group, rules.get("kernel", "auto"), window, chunk)
    output = attention(*(each[:, index].to(dtype) for each in whole), 0.4, softcap, *sinks)
    placed = torch.zeros_like(upstream)
    placed[:, index] = output.detach().double()
    found = placed, *torch.autograd.grad(output, whole + sinks, upstream[:, index].to(dtype))
    dist.all_reduce(found := torch.cat([each.flatten() for each in found]), group=group)
    expected = torch.cat([each.flatten() for each in expected])
    return ((found - expected).abs().max() / expected.abs().max()).item()


def attention_errors(split, ulysses):
    return {name: error(split, ulysses, **layer) for name, layer in LAYERS.items()}


def errors_in_groups():
    """Two groups of two ranks each, whose numbers in the group are not their global ones."""
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    return [error(split, 1, group=group) for split in ("zigzag", "contiguous")]


def ring_flash_errors(split, ulysses, site):
    sys.path.append(site)
    flash.install()
    with mock.patch.object(kernels, "runs_on", lambda query: True):
        return error(split, ulysses, heads=(8, 4), dtype=torch.float16, kernel="ring-flash-attn")
