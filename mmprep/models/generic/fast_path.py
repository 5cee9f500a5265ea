"""Lending a family's fast path to another type that has its processor."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from mmprep.errors import BadSample, SettingsError
from mmprep.format.layouts import DeviceMedia
from mmprep.format.meta import MediaItem
from mmprep.models.family import Checkpoint, Family
from mmprep.models.generic.processor import GROUPS, component
from mmprep.models.generic.trials import trials
from mmprep.models.parts.base import Context, MediaPart


def fast_path(generic: Family, checkpoint: Checkpoint, families: Sequence[Family]) -> Family | None:
    """A family whose processor this is, if its parts give what the processor does here too."""
    wrapped = checkpoint.processor
    classes = {type(c).__name__ for c in (wrapped, *(component(wrapped, k) for k in GROUPS)) if c}
    theirs = generic.media(checkpoint)
    # The collator derives these from the ids.
    arrays = {array.name for array in generic.token_arrays} - {"mm_token_type_ids"}
    for family in families:
        if not classes <= set(family.processors) or family.mrope != generic.mrope:
            continue
        if arrays != {array.name for array in family.token_arrays} - {"mm_token_type_ids"}:
            continue
        # Its parts read the config, which is of another type.
        with suppress(AttributeError, KeyError, SettingsError, BadSample):
            ours = family.media(checkpoint)
            if ours.keys() == theirs.keys() and all(_agree(ours[k], theirs[k], k) for k in ours):
                return replace(family, box_format=None, batching=generic.batching)
    return None


def _agree(fast: MediaPart, generic: MediaPart, kind: str) -> bool:
    def made(part: MediaPart, media: Any) -> tuple[list[Any], dict[str, Any]]:
        encoded, placeholder = part.encode(media, Context()), part.placeholder
        item = MediaItem.unwritten(kind, "", None, cost=encoded.cost, **encoded.facts)
        tensors = {name: torch.from_numpy(v.copy()) for name, v in encoded.tensors.items()}
        prompt = encoded.prompt
        if placeholder.keeps_markers:
            prompt = placeholder.before + prompt + placeholder.after
        positions = [run.tolist() for run in encoded.positions or ()]
        values = part.layout.expand([DeviceMedia(item, tensors)], torch.float32)
        return [prompt, encoded.runs, positions], values

    for media in trials(kind)[: 1 if kind == "video" else 2]:  # Each keeps all of its frames.
        (tokens, ours), (expected, theirs) = made(fast, media), made(generic, media)
        if tokens != expected or ours.keys() != theirs.keys():
            return False
        for name, values in ours.items():
            other = theirs[name]
            if values.shape != other.shape or (values - other).abs().max() > fast.layout.tolerance:
                return False
    return True
