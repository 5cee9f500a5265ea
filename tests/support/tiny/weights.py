"""Weights wide enough that a wrong token, position or image shows in the logits."""

import torch

SPREAD = 0.2
GAIN = 1.6  # what SPREAD gives at the models' width, kept for layers of any other width


@torch.no_grad()
def redraw(model):
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.is_floating_point() and weight.numel():
                _redraw(module, name, weight)
        for name, buffer in module.named_buffers(recurse=False):
            if name in ("embed", "embed_sum"):  # a sound codec's codebook starts empty
                buffer.normal_(0, SPREAD)


def _redraw(module, name, weight):
    if name == "A_log":
        # A state that decays slowly carries one document into the next, if the model lets it.
        weight.uniform_(0.05, 0.5).log_()
    elif name == "original0":  # the lengths of a normalised weight's rows
        weight.fill_(GAIN)
    elif name == "weight" and isinstance(module, torch.nn.Linear | torch.nn.modules.conv._ConvNd):
        weight.normal_(0, GAIN / weight[0].numel() ** 0.5)
    elif weight.squeeze().ndim > 1 or (weight.ndim > 1 and not _is_constant(weight)):
        weight.normal_(0, SPREAD)
    elif _is_constant(weight):
        start = weight.flatten()[0].item()
        if "bias" in name:
            weight.normal_(start, 0.05)
        else:  # norms, layer scales and gates, some of which start shut
            weight.normal_(start if abs(start) > SPREAD else 0.5, 0.05)


def _is_constant(weight):
    return bool((weight == weight.flatten()[0]).all())
