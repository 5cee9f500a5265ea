"""How stored tensors become a model's inputs: all that a reader needs, without the checkpoint."""

from typing import Any, Literal

from msgspec import Struct

from mmprep.format.generation import GenerationInfo


class Normalisation(Struct, frozen=True):
    """A pixel becomes (value * scale - mean) / std, per channel."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


class _Layout(Struct, frozen=True, tag_field="layout"):
    token_id: int
    """The placeholder whose embeddings the model replaces with this kind's features.

    A negative one is a sentinel: it is in no vocabulary, and the trainer must not look it up.
    """
    values_key: str
    """Fields named `*_key` are arguments of the transformers model's `forward`."""


class Tower(Struct, frozen=True):
    """A further vision encoder, which sees the same tiles at its own size."""

    member: str
    values_key: str
    normalisation: Normalisation
    size: int


class Tiles(_Layout, frozen=True, tag="tiles"):
    """`pixels` [tiles or frames, S, S, 3] become [all tiles, 3, S, S], in the shape of `form`.

    Kinds that have one `values_key` share that tensor, in token order.
    """

    normalisation: Normalisation
    size: int
    tokens_per_tile: int
    """Before what the model adds or removes for a whole item. An item's `spans` are exact."""
    form: Literal["row", "flat", "videos"] = "row"
    """A first axis of 1, none, or one of videos that all have `frames` frames."""
    frames: int | None = None
    towers: tuple[Tower, ...] = ()
    sizes_key: str | None = None
    """[items, 2]: the height and width that each item's tiles were cut from."""
    counts_key: str | None = None
    """[items]: how many tiles or frames each has."""
    grids_key: str | None = None
    """[items, 2]: each item's `grid`, or zeros."""
    flags_key: str | None = None
    """[all tiles]: ones."""
    documents_key: str | None = None
    """How many images each document has that has any."""
    listed: tuple[str, ...] = ()
    """Members whose shapes vary. Each becomes a list of the items' own tensors, under its name."""


class Patches(_Layout, frozen=True, tag="patches"):
    """`pixels` [frames, H, W, 3] become one row per patch, in merge-block order."""

    normalisation: Normalisation
    patch_size: int
    temporal_patch_size: int
    merge_size: int
    grid_key: str
    seconds_key: str | None = None


class MelWindows(_Layout, frozen=True, tag="mel_windows"):
    """`mel` [bands, stored frames of each window in turn] becomes [windows, bands, frames]."""

    bands: int
    window_frames: int
    mask_key: str
    embedding_mask_key: str | None = None
    """[windows, frames / 4]: ones where the encoder's output stands for sound."""

    def stored_frames(self, valid: int) -> int:
        return stored_frames(valid, self.window_frames)


def stored_frames(valid: int, window_frames: int) -> int:
    """Two more frames can still overlap the sound. The third is the padding's constant."""
    return min(valid + 3, window_frames)


Layout = Tiles | Patches | MelWindows


class ModelInfo(Struct, frozen=True):
    name: str
    family: str
    model_type: str
    tokenizer: str
    """A digest of the vocabulary and of the rules that split text."""
    template: str
    """A digest of the chat template."""
    vocab_size: int
    pad_id: int
    mrope: bool
    media: dict[str, Layout]
    """By kind: image, video, audio, and speech if that has an encoder of its own."""
    processor: dict[str, dict[str, Any]]
    """By kind, the budgets and geometry in effect, whether from the checkpoint or from flags."""
    added_tokens: dict[str, int] = {}
    """What encoding added to the tokenizer. The trainer must add the same, with these ids."""
    generation: GenerationInfo | None = None
    """Set if the samples are for a video generator, not a language model."""
    settings: dict[str, Any] | None = None
    """Those given of the settings that shape a sample, for `export`. Older folders have None."""
    prompt_ids: list[int] | None = None
    """What the template writes after a user's turn to ask for an answer."""
