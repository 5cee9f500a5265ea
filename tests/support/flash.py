"""flash-attn's functions in plain torch, so that the libraries' own flash paths run on the CPU.

They follow its contract: tokens before heads, a causal mask that is aligned at the bottom right,
and inclusive windows. Offsets that do not cover the tokens raise, where a GPU would give garbage.
"""

import sys
from contextlib import contextmanager
from itertools import pairwise
from types import ModuleType
from unittest import mock

import torch

FLASH = "flash_attention_2"


def _scores(q, k, scale, causal, window, softcap=0):
    """[heads, queries, keys], from [tokens, heads, width]."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    left, right = (len(k) + len(q) if side < 0 else side for side in window)
    return scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)


def _weighted(weights, v):
    return torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(len(weights) // v.shape[1], 1))


def _sequences(q, k, offsets_q, offsets_k, longest_q, longest_k):
    for tokens, offsets, longest in ((q, offsets_q, longest_q), (k, offsets_k, longest_k)):
        assert offsets.dtype == torch.int32
        assert offsets[-1] == len(tokens), f"offsets up to {offsets[-1]} for {len(tokens)} tokens"
        assert offsets.diff().max() <= longest
    bounds = zip(pairwise(offsets_q.tolist()), pairwise(offsets_k.tolist()), strict=True)
    return [(slice(*queries), slice(*keys)) for queries, keys in bounds]


def flash_attn_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
):
    def attend(q, k, v):
        scores = _scores(q, k, softmax_scale, causal, window_size, softcap)
        if s_aux is not None:  # The sinks, of the kernels that have them.
            scores = torch.cat([scores, s_aux[:, None, None].expand(-1, len(q), 1)], -1)
        return _weighted(scores.softmax(-1)[..., : len(k)], v)

    return torch.stack(list(map(attend, q, k, v)))


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
):
    rule = dropout_p, softmax_scale, causal, window_size, softcap, s_aux
    each = _sequences(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return torch.cat(
        [flash_attn_func(q[None, a], k[None, b], v[None, b], *rule)[0] for a, b in each]
    )


@contextmanager
def flash_attention(model):
    """As if it had been loaded with `flash_attention_2`, in all its parts that support that."""
    from transformers import PreTrainedModel
    from transformers import modeling_flash_attention_utils as utils

    functions = flash_attn_func, flash_attn_varlen_func, None, utils._pad_input, utils._unpad_input
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    before = [(part.config, part.config._attn_implementation) for part in parts]
    for part in (part for part in parts if part._supports_flash_attn):
        part.config._attn_implementation_internal = FLASH
    try:
        with mock.patch.multiple(
            utils, _lazy_imports=lambda *_, **__: functions, _loaded_implementation=None
        ):
            yield model
    finally:
        for config, name in before:
            config._attn_implementation_internal = name


def _blocks(given):
    names = "q", "k", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    for a, b in _sequences(*(given[name] for name in names)):
        rule = given["softmax_scale"], given["causal"], (-1, -1)
        yield a, b, lambda q, k, rule=rule: _scores(q, k, *rule)


def _varlen_forward(**given):
    outputs, sums = [], []
    for a, b, score in _blocks(given):
        scores = score(given["q"][a].float(), given["k"][b].float())
        outputs.append(_weighted(scores.softmax(-1), given["v"][b].float()).to(given["q"].dtype))
        sums.append(scores.logsumexp(-1))
    return torch.cat(outputs), torch.cat(sums, 1), None, None


@torch.enable_grad()
def _varlen_backward(**given):
    """`out` and `softmax_lse` are those of all keys, of which these may be a part."""
    for a, b, score in _blocks(given):
        parts = {"q": a, "k": b, "v": b}
        q, k, v = (
            given[name][part].detach().float().requires_grad_() for name, part in parts.items()
        )
        weights = (score(q, k) - given["softmax_lse"][:, a, None]).exp()
        output = _weighted(weights, v) - given["out"][a].detach() * weights.sum(-1).T[..., None]
        found = torch.autograd.grad(output, (q, k, v), given["dout"][a].float())
        for (name, part), gradient in zip(parts.items(), found, strict=True):
            given[f"d{name}"][part] = gradient


def install():
    """What ring-flash-attention imports. It stays for the rest of the process."""
    interface = ModuleType("flash_attn.flash_attn_interface")
    interface._flash_attn_varlen_forward = _varlen_forward
    interface._flash_attn_varlen_backward = _varlen_backward
    sys.modules["flash_attn.flash_attn_interface"] = interface
