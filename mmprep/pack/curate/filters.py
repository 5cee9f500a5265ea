"""`pack --where`: tests of a sample's measures, and of its record's own fields."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from mmprep.errors import BadSample, SettingsError
from mmprep.format.measures import MEASURES, OF_MEDIA, measures_of
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.catalogue import SAMPLE, Catalogue
from mmprep.pack.curate.items import MeasuredItems
from mmprep.pack.curate.matches import Matches
from mmprep.query.lookup import plain_key, require_somewhere
from mmprep.query.where import WhereFilter

_PLANNED = ("tokens", "targets", "dataset", "id", "source", "record")
"""These are in the index, so folders of any release have them."""


def names_in(tests: Sequence[WhereFilter]) -> set[str]:
    return {plain_key(lookup.name.partition(".")[0]) for test in tests for lookup in test.lookups}


def failing(
    tests: Sequence[WhereFilter],
    catalogue: Catalogue,
    items: MeasuredItems,
    wanted: Ints,
    notes: Counter[str],
) -> list[Matches]:
    """For each test, those of the `wanted` samples that it is the first to fail."""
    starts, names = catalogue.starts(SAMPLE), names_in(tests)

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        return _records(catalogue, items, starts, np.flatnonzero(wanted), names)

    lookups = [lookup for test in tests for lookup in test.lookups]
    if names - {*MEASURES, *_PLANNED}:
        known = dict.fromkeys(MEASURES)
        require_somewhere(lookups, (known | record for _, record in records()))
    failed: list[list[int]] = [[] for _ in tests]
    for document, record in records():
        for test, own in zip(tests, failed, strict=True):
            if not _passes(test, record):
                own.append(document)
                if lacking := next((n.name for n in test.lookups if n(record) is None), None):
                    note = f"of those that fail --where have no {lacking}"
                    notes[f"{note}; `{lacking} == null or ...` keeps such samples"] += 1
                break
    return [
        Matches("--where", test.text, np.array(own, np.int32))
        for test, own in zip(tests, failed, strict=True)
    ]


def _passes(test: WhereFilter, record: dict[str, Any]) -> bool:
    try:
        return test(record)
    except BadSample as error:
        raise SettingsError(f"{record['source']}:{record['record']}: {error}") from None


def _records(
    catalogue: Catalogue, items: MeasuredItems, starts: Ints, samples: Ints, names: set[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each sample's first document, and what `names` may refer to. Fields cost a read each."""
    documents = starts[samples]
    edges = documents.searchsorted(catalogue.part_starts)
    tokens, targets = (catalogue.totals(name, starts)[samples] for name in ("length", "targets"))
    measured = names & MEASURES.keys()
    columns = [*OF_MEDIA, *["text"] * ("characters" in names)]
    tables = items.tables(columns, documents)
    for tar, index in enumerate(catalogue.indexes(["id", "source", "record"])):
        span, first = slice(*edges[tar : tar + 2]), catalogue.part_starts[tar]
        if not len(own := documents[span]):
            continue
        measures: Any = repeat({})
        if measured:
            measures = measures_of(next(tables)[1].take(items.owners[own] - first), measured)
        extras: Any = repeat({})
        if names - {*MEASURES, *_PLANNED}:
            extras = (head.extra for head in catalogue.heads(tar, own))
        dataset = items.sources[catalogue.owners[tar]].name
        rows = own.tolist(), index.take(own - first).to_pylist(), measures, extras
        counts = tokens[span].tolist(), targets[span].tolist()
        for document, origin, values, extra, length, trained in zip(*rows, *counts, strict=False):
            planned = {"tokens": length, "targets": trained, "dataset": dataset}
            yield document, {**extra, "extra": extra, **values, **origin, **planned}
