"""Packs of generation data become named tensors, with this epoch's caption for each."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmprep.errors import SettingsError
from mmprep.format import generation as kinds
from mmprep.format.generation import GenerationInfo, TextEncoder
from mmprep.format.layouts.base import upload
from mmprep.format.meta import MediaItem
from mmprep.stream.pack import Pack

CAPTION_DROPOUT = 0.1
_LISTED = ("src_ref_images", "src_ref_images_rejected")
"""Samples differ in how many they have."""


@dataclass(frozen=True)
class GenerationBatches:
    generation: GenerationInfo
    device: torch.device
    dtype: torch.dtype
    caption_dropout: float

    def __call__(self, packs: Sequence[Pack]) -> dict[str, Any]:
        """Each pack is one sample of the batch."""
        samples = [self._sample(pack) for pack in packs]
        documents = [pack.record.meta.documents[0] for pack in packs]
        batch: dict[str, Any] = {}
        for name in dict.fromkeys(name for sample in samples for name in sample):
            values = [sample.get(name) for sample in samples]
            if name in _LISTED:
                batch[name] = values
                continue
            shapes = [None if value is None else list(value.shape) for value in values]
            if other := next((i for i, shape in enumerate(shapes) if shape != shapes[0]), 0):
                raise SettingsError(
                    f"{name} is {shapes[0] or 'absent'} in sample {documents[0].id!r} but "
                    f"{shapes[other] or 'absent'} in {documents[other].id!r}; load one sample at "
                    "a time, or encode with --frame-size and a --max-frames that all videos have"
                )
            batch[name] = torch.stack([sample[name] for sample in samples])
        if len(self.generation.text_encoders) > 1:
            for name in ("prompt_ids", "prompt_mask"):
                numbered = [f"{name}.{i}" for i in range(len(self.generation.text_encoders))]
                if all(key in batch for key in numbered):
                    batch[name] = [batch.pop(key) for key in numbered]
        return batch | {"id": [d.id for d in documents], "extra": [d.extra for d in documents]}

    def _sample(self, pack: Pack) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for number, document in enumerate(pack.record.meta.documents):
            items = [item for item in pack.record.meta.media if item.block[0] == number]
            side = self._media(pack, items)
            if document.role == "rejected":
                tensors |= {f"{name}_rejected": tensor for name, tensor in side.items()}
                continue
            tensors |= side
            if self.generation.conditioned and any(item.kind == kinds.TARGET for item in items):
                tensors |= _absent_conditions(side)
            if items[0].kind == kinds.CAPTIONS:
                tensors |= self._prompts(pack, items[0])
        return tensors

    def _prompts(self, pack: Pack, item: MediaItem) -> dict[str, Tensor]:
        """All text encoders see one candidate, or all see none."""
        # Python keeps the sequence of `random()` fixed, so a resumed run outlives an upgrade.
        draw = random.Random(pack.draw).random
        choice = int(draw() * item.members["lengths-0"].shape[0])
        dropped = draw() < self.caption_dropout
        encoders, tensors = self.generation.text_encoders, {}
        for number, encoder in enumerate(encoders):
            length = int(pack.tensor(item.members[f"lengths-{number}"])[choice])
            ids = pack.tensor(item.members[f"ids-{number}"])[choice, :length]
            padded = _padded(torch.tensor(encoder.empty) if dropped else ids, encoder)
            suffix = f".{number}" if len(encoders) > 1 else ""
            tensors[f"prompt_ids{suffix}"], tensors[f"prompt_mask{suffix}"] = upload(
                padded, self.device
            )
        return tensors

    def _media(self, pack: Pack, items: Sequence[MediaItem]) -> dict[str, Tensor]:
        tensors, pictures = {}, []
        for item in items:
            if item.kind == kinds.FEATURES:
                for name, member in item.members.items():
                    values = upload(pack.tensor(member), self.device)
                    tensors[name] = values.to(self.dtype) if values.is_floating_point() else values
            elif item.kind == kinds.REFERENCE:
                pictures.append(self._pixels(pack, item))
            elif item.kind != kinds.CAPTIONS:
                tensors[_NAMES[item.kind]] = self._pixels(pack, item)
        if pictures:
            tensors["src_ref_images"] = torch.cat(pictures, 1)
        return tensors

    def _pixels(self, pack: Pack, item: MediaItem) -> Tensor:
        """[C, T, H, W], from -1 to 1; a mask from 0 to 1."""
        pixels = upload(pack.tensor(item.members["pixels"]), self.device).permute(3, 0, 1, 2)
        values = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        values = values.div_(255) if item.kind == kinds.MASK else values.div_(127.5).sub_(1)
        return values.to(self.dtype).expand(-1, len(item.frame_indices or [0]), -1, -1)


_NAMES = {kinds.TARGET: "video", kinds.SOURCE: "src_video", kinds.MASK: "src_video_mask"}


def _absent_conditions(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Not for the rejected side of a pair, whose conditions are those of the chosen one."""
    video = tensors["video"]
    absent: dict[str, Callable[[], Tensor]] = {
        "src_video": lambda: torch.zeros_like(video),
        "src_video_mask": lambda: torch.ones_like(video[:1]),
        "src_ref_images": lambda: video[:, :0],
    }
    return {name: make() for name, make in absent.items() if name not in tensors}


def _padded(ids: Tensor, encoder: TextEncoder) -> Tensor:
    """[2, length]: the ids, and the mask."""
    rows = torch.zeros((2, encoder.length), dtype=torch.int64, device="cpu")
    rows[0] = encoder.pad_id
    start = encoder.length - len(ids) if encoder.pad_left else 0
    rows[0, start : start + len(ids)], rows[1, start : start + len(ids)] = ids, 1
    return rows
