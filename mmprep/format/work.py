"""What a forward pass over a pack costs, by a count of multiplications.

Attention is counted as a variable-length kernel does it: within each document, and within each
tile, frame or window of sound.
"""

from collections.abc import Iterable

from msgspec import Struct

from mmprep.format.meta import MediaItem


class Stack(Struct, frozen=True):
    """A decoder or an encoder."""

    position: int
    """Multiplications for each position, but for attention's."""
    pair: int
    """For each pair of positions of which one attends to the other, in its unlimited layers."""
    windowed_pair: int = 0
    window: int = 0
    """Likewise in the layers that see no further than this."""
    positions_a_cost: float = 1
    """Of an encoder: the positions for each unit of an item's `cost`."""

    def work(self, length: float, causal: bool) -> float:
        near = min(length, self.window)
        pairs, near_pairs = length * length, length * near
        if causal:
            pairs, near_pairs = pairs / 2, near_pairs - near * near / 2
        return self.position * length + self.pair * pairs + self.windowed_pair * near_pairs


class ModelSizes(Struct, frozen=True):
    decoder: Stack
    encoders: dict[str, Stack]
    """By kind of media."""

    def decoder_work(self, lengths: Iterable[int]) -> float:
        return sum(self.decoder.work(length, causal=True) for length in lengths)

    def encoder_work(self, item: MediaItem) -> float:
        if (encoder := self.encoders.get(item.kind)) is None:
            return 0
        pieces = _pieces(item)
        return pieces * encoder.work(item.cost * encoder.positions_a_cost / pieces, causal=False)


def _pieces(item: MediaItem) -> int:
    """Those that an encoder takes apart from each other."""
    if item.window_frames:
        return len(item.window_frames)
    if item.grid and len(item.grid) == 3:
        return item.grid[0]
    shapes = (shape for _, shape in item.tensor_types().values() if len(shape) >= 4)
    return max(next(shapes, (1,))[0], 1)


_VISION = Stack(27 * (4 * 1152**2 + 2 * 1152 * 4304), 27 * 2 * 1152)
_SOUND = Stack(32 * 12 * 1280**2, 32 * 2 * 1280, positions_a_cost=0.5)
USUAL_SIZES = ModelSizes(
    Stack(7 * 10**9, 28 * 2 * 3584),
    {"image": _VISION, "video": _VISION, "audio": _SOUND, "speech": _SOUND},
)
"""For what a checkpoint does not state: a 7B decoder, SigLIP-400M and Whisper-large."""
