"""What `precompute` will cost in bytes and save in training, told before it starts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from mmprep import storage
from mmprep.format.encoded import read_index
from mmprep.format.manifest import EncodeManifest
from mmprep.format.media_store import is_store_file
from mmprep.format.records import Record, media_size
from mmprep.format.work import ModelSizes
from mmprep.jobs.progress import format_bytes
from mmprep.jobs.tally import spread_rows
from mmprep.models.isolation import decoder_of, thinker_of

_LOOKED_AT = 500
_POOR_TRADE = 0.25
"""A smaller saving seldom pays for features that are larger than their media."""


@dataclass(frozen=True)
class Outlook:
    heads: int
    media: int
    """The input's bytes without its media, and of that."""
    placeholders: float
    """Of its distinct items."""
    encoding: float
    """The encoders' work, in forward passes of the decoder."""

    @classmethod
    def of(cls, folder: str, manifest: EncodeManifest, sizes: ModelSizes) -> Self:
        counts, records = [part.count or 0 for part in manifest.parts], []
        for number, rows in spread_rows(counts, min(_LOOKED_AT, sum(counts)), 0):
            part = manifest.parts[number]
            places = read_index(folder, part, ["offset", "head_size"]).take(rows).to_pylist()
            path = storage.join(folder, part.name)
            records += [Record.read(path, place["offset"], place["head_size"]) for place in places]
        items = [item for record in records for item in record.meta.media]
        shown = sum(map(media_size, items))
        heads = sum(part.size for part in manifest.parts)
        media = sum(file.size for file in manifest.indexes if is_store_file(file.name))
        if not media:  # An older folder has it in its parts.
            media = min(round(shown * sum(counts) / len(records)), heads)
            heads -= media
        placeholders = sum(length for item in items for _, _, length in item.spans)
        decoding = sizes.decoder_work(len(record.tokens["input_ids"]) for record in records)
        encoding = sum(map(sizes.encoder_work, items)) / decoding
        return cls(heads, media, placeholders * media / max(shown, 1), encoding)

    def scaled(self, factor: float) -> Self:
        """For an input of which this is a part."""
        sizes = round(self.heads * factor), round(self.media * factor)
        return type(self)(*sizes, self.placeholders * factor, self.encoding)

    def size(self, bytes_a_placeholder: int | None) -> int:
        """Of the output. None stands for the media as it is."""
        if bytes_a_placeholder is None:
            return self.heads + self.media
        return self.heads + math.ceil(self.placeholders * bytes_a_placeholder)

    def lines(self, bytes_a_placeholder: int | None, reference: bool) -> Iterator[str]:
        """The decoder's backward pass costs one forward pass with adapters, and else two."""
        size, encoding = self.size(bytes_a_placeholder), self.encoding
        yield (
            f"the output will be about {format_bytes(size)}, where the input is "
            f"{format_bytes(self.heads + self.media)}"
        )
        # A reference model goes through the encoders and the decoder once more.
        saved = (1 + encoding) * reference + encoding * (bytes_a_placeholder is not None)
        adapters, whole = (saved / (n + encoding + (1 + encoding) * reference) for n in (2, 3))
        yield (
            f"by a count of operations, that saves {adapters:.0%} of a {'DPO ' * reference}step "
            f"with LoRA, and {whole:.0%} of one that trains the whole decoder"
        )
        if size > self.heads + self.media and encoding / (2 + encoding) < _POOR_TRADE:
            yield "features that outgrow their media and save so little may be a poor trade"


def bytes_a_placeholder(config: Any, dtype: str) -> int:
    """By the checkpoint's config. DeepStack has further features for some layers."""
    deep = getattr(
        getattr(thinker_of(config), "vision_config", None), "deepstack_visual_indexes", ()
    )
    dtype = str(config.dtype or "float32") if dtype == "auto" else dtype
    return int(decoder_of(config).hidden_size * (1 + len(deep)) * (2 if "16" in dtype else 4))
