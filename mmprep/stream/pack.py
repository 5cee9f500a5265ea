"""One pack on its way from a shard to the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from mmprep import storage
from mmprep.format.layouts.base import DeviceMedia, upload
from mmprep.format.media_store import MediaFinder
from mmprep.format.meta import IGNORE, MediaItem, Member, Meta
from mmprep.format.records import Record, media_file, read_head_size

_ALIGN = 64


def aligned_buffer(sizes: Mapping[str, int]) -> tuple[Tensor, dict[str, int]]:
    """Room for files of these sizes, and the offset of each."""
    *starts, total = accumulate((size + -size % _ALIGN for size in sizes.values()), initial=0)
    return torch.empty(total, dtype=torch.uint8), dict(zip(sizes, starts, strict=True))


@dataclass(frozen=True)
class Pack:
    """Opaque to users: give it to a `Collator`.

    It is one buffer, the pack's bytes as they lie in the shard. So it crosses from a DataLoader
    worker in one piece, and each tensor is a view of it. It has no `to` method, on purpose:
    accelerate would call it, and the collator must read lengths and labels on the host.
    """

    buffer: Tensor
    record: Record
    has_media: bool = True
    """False if the media was left unread."""
    draw: str = ""
    """Seeds what is drawn for it in this epoch, such as its caption."""
    sources: tuple[int, ...] = ()
    """Each document's place in the manifest's `sources`, if the dataset had to look them up."""
    skipped: frozenset[int] = frozenset()
    """The documents that do not count. A prompt has no targets that could show it."""

    @classmethod
    def read(
        cls,
        shard: str,
        offset: int,
        size: int,
        media: bool = True,
        finder: MediaFinder | None = None,
    ) -> Self:
        """`finder` gets the media that the pack does not hold itself."""
        buffer = torch.empty(size if media else read_head_size(shard, offset), dtype=torch.uint8)
        storage.read_into(shard, offset, buffer.numpy().data)
        record = Record.parse(buffer.numpy().data, shard, offset)
        if media and any(item.stored for item in record.meta.media):
            head, buffer = buffer, torch.empty(record.size, dtype=torch.uint8)
            buffer.numpy()[: len(head)] = head.numpy()
            (finder or MediaFinder.beside(shard)).fill(record, buffer.numpy().data)
        return cls(buffer, record, media)

    @classmethod
    def of(
        cls,
        record: Record,
        tokens: Mapping[str, NDArray[Any]],
        media: Sequence[Mapping[str, NDArray[Any]]],
    ) -> Self:
        """With these token arrays, and these tensors for each of the record's items."""
        files = [{name: media_file(n, name) for name in tensors} for n, tensors in enumerate(media)]
        arrays = {f"{name}.npy": array for name, array in tokens.items()}
        for names, tensors in zip(files, media, strict=True):
            arrays |= {names[name]: array for name, array in tensors.items()}
        buffer, offsets = aligned_buffer({file: array.nbytes for file, array in arrays.items()})
        members = {}
        for file, array in arrays.items():
            place = buffer.numpy()[offsets[file] : offsets[file] + array.nbytes]
            place.view(array.dtype).reshape(array.shape)[...] = array
            # Without a `.npy` header, and it has passed its check.
            members[file] = Member(file, array.shape, array.dtype.name, array.nbytes, 0)
        items = [
            structs.replace(item, members={name: members[file] for name, file in names.items()})
            for item, names in zip(record.meta.media, files, strict=True)
        ]
        meta = Meta(record.meta.documents, items, {name: members[f"{name}.npy"] for name in tokens})
        return cls(buffer, replace(record, meta=meta, offsets=offsets))

    def pin_memory(self) -> Self:
        """What `DataLoader(pin_memory=True)` calls."""
        return replace(self, buffer=self.buffer.pin_memory())

    def skipping(self, documents: Sequence[int] | None = None) -> Self:
        """Takes the targets from these documents, or from all, in place."""
        labels = self.tokens("labels").split(self.tokens("padded_seqlens").tolist())
        numbers = range(len(labels)) if documents is None else documents
        for number in numbers:
            labels[number].fill_(IGNORE)
        return replace(self, skipped=self.skipped.union(numbers))

    def tensor(self, member: Member) -> Tensor:
        data = self.buffer[self.record.values(member)]
        return data.view(getattr(torch, member.dtype)).view(member.shape)

    def media(self, item: MediaItem, device: torch.device) -> DeviceMedia:
        members = item.members.items()
        return DeviceMedia(item, {name: upload(self.tensor(m), device) for name, m in members})

    def tokens(self, name: str) -> Tensor:
        return self.tensor(self.record.meta.members[name])
