"""For a model that holds no chat: one item with a question, and then an answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.sample import Media


class Question(NamedTuple):
    ids: Sequence[int]
    """What a decoder continues, or an encoder reads."""
    media: EncodedMedia
    arrays: Mapping[str, NDArray[Any]]
    """The family's own, for `ids`. The answer has their `padding`."""
    start: Sequence[int]
    """What a decoder of its own begins with. All but the first are targets."""


@dataclass(frozen=True, kw_only=True)
class Exchange(ABC):
    end: tuple[int, ...]
    """After the answer."""
    start: tuple[int, ...] = ()
    """Empty unless the model is an encoder and a decoder."""
    longest: int | None = None
    """The most tokens that such a decoder has positions for."""

    prompt_end: tuple[int, ...] = ()
    """What `generate` wants after a prompt, and an answer does not begin with."""

    @abstractmethod
    def ask(
        self,
        part: MediaPart,
        media: Media,
        question: str,
        fields: Mapping[str, Any],
        context: Context,
    ) -> Question:
        """`fields` are the record's further ones."""

    def start_for(self, answer: str, start: Sequence[int]) -> Sequence[int]:
        return start
