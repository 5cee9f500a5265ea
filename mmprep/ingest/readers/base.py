"""What a container is: a way to cut a file into chunks, and to read a chunk's records."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from mmprep.errors import BadSample
from mmprep.ingest.readers.stream import FileStream

T = TypeVar("T")

# For tables that may hold media.
CHUNK_ROWS = 1 << 15
CHUNK_BYTES = 1 << 28
BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class AnnotationFile:
    """One annotation file."""

    name: str
    """The name in records' origins. It is the stream's path, unless that is a local copy."""
    stream: FileStream
    container: str
    layout: Any = None
    """What the container learnt while recognising the file, such as a table's header."""
    roots: tuple[str, ...] = ()
    """Where its relative media paths lie."""
    declared: int | None = None
    """Its number of records, if an index or a file beside it gives that."""
    columns: tuple[str, ...] | None = None
    """The keys of every record, if it is a table."""
    notes: tuple[tuple[str, int], ...] = ()
    """For the summary: what the file holds besides records, and how much of it."""
    version: str = ""
    """The file's version before it was first read, to notice a change in mid-run."""
    beside: tuple[FileStream, ...] = ()
    """The other files that its records are joined to."""
    half: str | None = None
    """If it is useless without another file, what it holds: `recordings` or `supervisions`."""


@dataclass(frozen=True)
class Chunk:
    source: AnnotationFile
    first: int
    """The number of its first record, or line."""
    count: int
    """Its number of records. Blank lines do not count."""
    offset: int = 0
    size: int = 0
    """With `offset`, where it lies in the stream. Parquet and Arrow have their own meanings."""
    too_large: bool = False
    """It is one record, which is not to be read."""

    def data(self) -> bytes:
        return self.source.stream.read(self.offset, self.size)


NumberedRecord = tuple[int, Any]
"""A record's number, and its value or else the `BadSample` that stands for it."""


@dataclass(frozen=True)
class Container:
    chunks: Callable[[AnnotationFile], Iterable[Chunk]]
    read: Callable[[Chunk, Sequence[int]], Iterable[NumberedRecord]]
    """Reads the chunk's records at the given positions, which count from 0 and ascend."""
    holds_media: bool = False
    """If so, the file is too large to hash whole, and its digest covers its size and ends."""
    has_cells: bool = False
    """If so, every value is text, which may spell a list."""


def pick(items: Iterable[T], rows: Sequence[int]) -> Iterator[T]:
    """
    >>> list(pick("abcd", [1, 2]))
    ['b', 'c']
    """
    wanted = rows if isinstance(rows, range) else set(rows)
    for row, item in zip(range(rows[-1] + 1), items, strict=False):
        if row in wanted:
            yield item


def value_or_error(parse: Callable[..., Any], *arguments: Any) -> Any:
    """The result of `parse`, or the `BadSample` that it raises."""
    try:
        return parse(*arguments)
    except BadSample as error:
        return error.with_traceback(None)
