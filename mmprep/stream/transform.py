"""A user's augmentation of media, with draws that follow from the seed, the epoch and the item."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from mmprep.errors import SettingsError
from mmprep.format.layouts import DeviceMedia
from mmprep.format.manifest import digest
from mmprep.format.meta import MediaItem
from mmprep.format.model import ModelInfo
from mmprep.settings import suggest
from mmprep.stream.pack import Pack

Function = Callable[[Tensor], Tensor]
MediaTransform = Function | Mapping[str, Function]
"""For all media, or by kind. It gets uint8 [N, 3, H, W], or float32 [bands, frames]."""


class SeededTransform:
    def __init__(self, given: MediaTransform, model: ModelInfo) -> None:
        self._layouts = model.media
        if model.generation or not model.media:
            what = "is generation data" if model.generation else "has no media"
            raise SettingsError(f"the data for {model.name} {what}; remove media_transform")
        if not isinstance(given, Mapping):
            if len({layout.holds for layout in model.media.values()}) > 1:
                raise SettingsError(
                    f"{model.name} takes pictures and sound; give media_transform by kind, "
                    'as in {"image": jitter, "audio": mask}'
                )
            given = dict.fromkeys(model.media, given)
        for kind, function in given.items():
            if kind not in model.media:
                hint = suggest(kind, model.media)
                raise SettingsError(f"media_transform has the unknown kind {kind!r}; {hint}")
            if not callable(function):
                raise SettingsError(f"media_transform for {kind} is {function!r}; give a function")
        self._functions = dict(given)

    def __call__(self, pack: Pack, item: DeviceMedia) -> DeviceMedia:
        meta = item.meta
        if (function := self._functions.get(meta.kind)) is None:
            return item
        layout, (seed, sample) = self._layouts[meta.kind], _identity(pack, meta)

        def changed(values: Tensor) -> Tensor:
            with _seeded(seed, values.device):
                result = function(values)
            _require_alike(result, values, f"the {meta.kind} of sample {sample!r}")
            return result

        return layout.augmented(item, changed)


def _identity(pack: Pack, meta: MediaItem) -> tuple[int, str]:
    """An item's seed and its sample's id. Both documents of a pair get the same draws."""
    media, documents = pack.record.meta.media, pack.record.meta.documents
    number = next(n for n, item in enumerate(media) if item.members == meta.members)
    document = media[number].block[0]
    earlier = sum(item.block[0] == document for item in media[:number])
    first = document - (documents[document].role == "rejected")
    return int(digest([pack.draw, first, earlier])[:15], 16), documents[document].id


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Transforms draw from global generators, which dropout and samplers use too."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        for generator in generators:
            generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(divmod(seed, 1 << 32))
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)


def _require_alike(result: object, given: Tensor, what: str) -> None:
    def shown(values: Tensor) -> str:
        kind = "float" if values.is_floating_point() else str(values.dtype).removeprefix("torch.")
        return f"{kind} {list(values.shape)} on {values.device}"

    found = shown(result) if isinstance(result, Tensor) else type(result).__name__
    if found != shown(given):
        raise SettingsError(
            f"media_transform made {found} of {what}, which was {shown(given)}; keep its shape, "
            "which has decided the sample's tokens, and its type, since normalising comes later"
        )
