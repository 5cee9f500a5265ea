"""How a model's documents can be batched, so that none sees another."""

from typing import Literal

from msgspec import Struct

Obstacle = Literal[
    "untried", "recurrent", "leaks", "positions", "cross-attention", "encoder-decoder"
]

OBSTACLES: dict[Obstacle, str] = {
    "untried": "it has not been shown to keep packed documents apart",
    "recurrent": "its linear-attention, state-space or convolution layers carry one document "
    "into the next",
    "leaks": "its attention does not keep packed documents apart",
    "positions": "it counts positions by a rule of its own",
    "cross-attention": "it attends to all the media of a row",
    "encoder-decoder": "its decoder attends to all that the encoder was given",
}


class LayerMask(Struct, frozen=True, omit_defaults=True):
    """One type of layer attends to the earlier tokens of its document."""

    window: int | None = None
    """If set, only to so many of them."""
    blocks: bool = False
    """Also to the later tokens of its own run of image placeholders."""


class Batching(Struct, frozen=True, omit_defaults=True):
    """By default, positions that restart are all that it takes to pack documents."""

    obstacle: Obstacle | None = None
    """If set, each document gets a padded row, and the model counts its positions itself."""
    causal: bool = True
    """False if some tokens attend to later ones, which no sequence split allows."""
    masks: dict[str, LayerMask] = {}
    """By layer type, for a model that makes wrong masks of its own in a packed row."""
    token_types: bool = True
    """Whether a model with M-RoPE takes `mm_token_type_ids`."""
    longest_row: int | None = None
    """Beyond so many tokens of a row, the model goes by a token's place in that row."""
    longest_pack: int | None = None
    """Beyond so many positions, padding's included, it turns all of a batch's otherwise."""
    alone: tuple[str, ...] = ()
    """Kinds of media whose features or positions change with the other media of a batch."""

    @property
    def encoder_decoder(self) -> bool:
        """If so, a document is the encoder's ids, the decoder's first token, and its targets."""
        return self.obstacle == "encoder-decoder"


PACKED = Batching()
ENCODER_DECODER = Batching("encoder-decoder")
