"""Parsing a part's records into samples. Their media is located afterwards."""

import os.path
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mmprep.errors import BadSample
from mmprep.ingest.dialects.builder import SampleBuilder, as_object
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.filters.recaption import Recaption
from mmprep.ingest.filters.transform import RecordTransform
from mmprep.ingest.plan import IngestPart
from mmprep.ingest.readers.containers import CONTAINERS
from mmprep.ingest.settings import IngestSettings
from mmprep.query.where import WhereFilter
from mmprep.sample import Sample

ParsedRecord = tuple[Sample, ParseContext, BadSample | None]

_BATCH = 256
"""How many records have their media located together."""
_BATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class RecordParser:
    settings: IngestSettings
    builder: SampleBuilder
    where: list[WhereFilter]
    recaptions: Mapping[str, Recaption]
    transform: RecordTransform | None = None

    def parse(
        self, part: IngestPart, left_out: Counter[str] | None = None
    ) -> Iterator[ParsedRecord]:
        """`left_out` counts the records that a filter leaves out, by cause.

        A row of timed captions gives a sample for each, all with the row's number.
        """
        source, where = part.chunk.source, self.where
        file_name, edit = os.path.basename(source.name), self.recaptions.get(source.name)
        left_out = Counter() if left_out is None else left_out
        repeats = set(() if part.repeats is None else part.repeats.tolist())
        cells = CONTAINERS[source.container].has_cells
        records = CONTAINERS[source.container].read(part.chunk, part.rows)
        for row, (number, record) in zip(part.rows, records, strict=True):
            if row in repeats:
                left_out["--dedup, as repeats"] += 1
                continue
            sample = Sample(f"{file_name}:{number}", source.name, number, [])
            context = self._context()
            bad, pieces = record if isinstance(record, BadSample) else None, None
            if bad is None:
                try:
                    if self.transform and (record := self.transform(record)) is None:
                        left_out["--transform"] += 1
                        continue
                    if where and (failed := self._failed(as_object(record), cells)):
                        left_out[f"--where {failed.text}"] += 1
                        continue
                    pieces = self.builder.read(record, sample, context, edit)
                except BadSample as error:
                    bad = error.with_traceback(None)
                except Exception as error:
                    error.add_note(f"while working on {source.name}:{number}")
                    raise
            if pieces:
                yield from self._pieces(pieces, sample)
            else:
                yield sample, context, bad

    def _pieces(self, pieces: list[dict[str, object]], row: Sample) -> Iterator[ParsedRecord]:
        for place, piece in enumerate(pieces, 1):
            sample, bad = Sample(row.id, row.source, row.record, []), None
            context = self._context()
            try:
                self.builder.read(piece, sample, context, None)
            except BadSample as error:
                bad = error.with_traceback(None)
            sample.id += f"#{place}"
            context.notes.add("timed caption, read as a record of its own")
            yield sample, context, bad

    def _context(self) -> ParseContext:
        settings = self.settings
        return ParseContext(settings.placeholders, settings.box_units, settings.box_layout)

    def _failed(self, record: dict[str, object], cells: bool) -> WhereFilter | None:
        return next((where for where in self.where if not where(record, cells)), None)


def batches(records: Iterator[ParsedRecord]) -> Iterator[list[ParsedRecord]]:
    batch, held = [], 0
    for parsed in records:
        batch.append(parsed)
        for reference in parsed[1].references:
            if reference.data:
                held += len(reference.data)
        if len(batch) == _BATCH or held > _BATCH_BYTES:
            yield batch
            batch, held = [], 0
    yield batch
