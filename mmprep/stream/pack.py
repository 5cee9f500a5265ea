"""One pack on its way from a shard to the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from mmprep import storage
from mmprep.format.layouts.base import DeviceMedia, upload
from mmprep.format.media_store import MediaFinder
from mmprep.format.meta import IGNORE, MediaItem, Member
from mmprep.format.records import Record, read_head_size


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
