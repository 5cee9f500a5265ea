"""What a stage does to take over earlier work, and to do once what its parts have in common."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from mmprep.format.manifest import File

if TYPE_CHECKING:
    from mmprep.jobs.folder import OutputFolder

P = TypeVar("P")


class Reuse(Generic[P]):
    """This one takes over nothing. It stays in the process that plans."""

    def shared(self) -> Sequence[P]:
        """Work that goes before the parts. It only saves them time: none depends on it."""
        return ()

    def should_wait(self, part: P, unfinished: Collection[int]) -> bool:
        """Whether a part would repeat much of these pieces of the shared work."""
        return False

    def supplied(self, parts: Sequence[P], made: Sequence[File]) -> Sequence[P]:
        """Each with what it can take over, also of the files that this run has `made`."""
        return parts

    def distinct_share(self) -> float:
        """Of the media that the parts would write each by itself, the share that all of them do."""
        return 1

    def settled(
        self, folder: "OutputFolder", parts: Sequence[File], indexes: Sequence[File]
    ) -> list[File]:
        """The manifest's `indexes`, given the files of all the tasks."""
        return list(indexes)
