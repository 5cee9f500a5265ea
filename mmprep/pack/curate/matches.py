"""The samples that one test leaves out, and writing the list of them all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmprep.format.encoded import index_name, read_index
from mmprep.format.tables import dump_table
from mmprep.format.unselected import SAMPLE_COLUMNS, UNSELECTED_SCHEMA
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.curate.items import MeasuredItems


class Matches(NamedTuple):
    reason: str
    """The flag."""
    matched: str
    """What is the same, or the test that failed."""
    documents: Ints
    others: Ints | None = None
    """For each, the sample that it is a copy of."""
    distances: NDArray[np.float32] | None = None


def dump_listing(items: MeasuredItems, found: Sequence[Matches]) -> bytes:
    every = [own for matches in found for own in matches[2:4] if isinstance(own, np.ndarray)]
    documents = np.unique(np.concatenate(every))
    named, tables = pa.concat_tables(_origins(items, documents)), []
    for reason, matched, own, others, distances in (m for m in found if len(m.documents)):
        columns = [
            *named.take(documents.searchsorted(own)).columns,
            *(pa.repeat(text, len(own)) for text in (reason, matched)),
        ]
        if others is None:
            columns += [pa.nulls(len(own), t) for t in UNSELECTED_SCHEMA.types[len(columns) :]]
        else:
            columns += [distances, *named.take(documents.searchsorted(others)).columns]
        tables.append(pa.table(columns, schema=UNSELECTED_SCHEMA))
    return bytes(dump_table(pa.concat_tables(tables), group=1 << 16))


def _origins(items: MeasuredItems, documents: Ints) -> Iterator[pa.Table]:
    edges = documents.searchsorted(items.part_starts)
    for number, source in enumerate(items.sources):
        listed = {file.name: file for file in source.manifest.indexes}
        for tar, part in enumerate(source.manifest.parts, items.first_parts[number]):
            if len(own := documents[edges[tar] : edges[tar + 1]]):
                names, file = ["id", "source", "record"], listed.get(index_name(part.name))
                index = read_index(source.folder, part, names, file)
                columns = [
                    pa.repeat(source.name, len(own)),
                    *index.take(own - items.part_starts[tar]).columns,
                    pa.repeat(source.folder, len(own)),
                    own - items.source_starts[number],
                ]
                yield pa.table(columns, schema=pa.schema(SAMPLE_COLUMNS))
