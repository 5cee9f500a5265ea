"""--decontaminate: the samples that show a benchmark's media, or hold one of its questions."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from mmprep.errors import SettingsError
from mmprep.format.measures import is_measured
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.curate.items import MeasuredItems
from mmprep.pack.curate.matches import Matches
from mmprep.pack.curate.questions import QuestionIndex
from mmprep.pack.mixture import Input, named


def require_measured(source: Input, flag: str) -> None:
    if not is_measured(source.manifest):
        raise SettingsError(
            f"{flag} needs measures, and {source.folder} was encoded by a release that took none; "
            "encode it again with --overwrite --no-reuse"
        )


def open_benchmarks(given: Sequence[str]) -> list[Input]:
    """From [NAME=]DIR. They may have been encoded for any model."""
    benchmarks = named([Input.parse(text) for text in given])
    for benchmark in benchmarks:
        require_measured(benchmark, "--decontaminate")
    return benchmarks


def media_leaks(items: MeasuredItems, samples: Ints, count: int, limit: float) -> Iterator[Matches]:
    """For each of the last `count` sources, which are the benchmarks."""
    table, starts = items.items, items.source_starts[-count - 1 :]
    asked = np.flatnonzero(items.of(samples) & table["telling"]).astype(np.int32)
    shown = np.flatnonzero((table["document"] >= starts[0]) & table["telling"]).astype(np.int32)
    searches = list(items.searches(np.concatenate([asked, shown]))) if limit else []
    for offered in np.split(shown, table["document"][shown].searchsorted(starts[1:-1])):
        digests, firsts = np.unique(table["digest"][offered], return_index=True)
        same = asked[np.isin(table["digest"][asked], digests)]
        equal = offered[firsts[digests.searchsorted(table["digest"][same])]]
        pairs = [(same, equal, np.zeros(len(same), np.float32))]
        for search in searches:
            queries, targets = (own[np.isin(own, search.items)] for own in (asked, offered))
            if len(targets):
                pairs.append(search.between(queries[~np.isin(queries, same)], targets, limit))
        left, right, apart = map(np.concatenate, zip(*pairs, strict=True))
        order = np.lexsort((apart, table["document"][left]))
        documents, nearest = np.unique(table["document"][left[order]], return_index=True)
        others = table["document"][right[order[nearest]]]
        yield Matches("--decontaminate", "media", documents, others, apart[order[nearest]])


def text_leaks(items: MeasuredItems, samples: Ints, count: int, least: float) -> Iterator[Matches]:
    """The distance is 1 where a sample holds just the `least` share of a question."""
    starts, indexes = items.source_starts[-count - 1 :], []
    for start, stop in pairwise(starts):
        own = np.unique(items.owners[start:stop])
        indexes.append(QuestionIndex(zip(own.tolist(), items.texts(own), strict=True)))
    found: list[list[tuple[int, int, float]]] = [[] for _ in indexes]
    if any(index.questions for index in indexes):
        for sample, text in zip(samples.tolist(), items.texts(samples), strict=True):
            runs = QuestionIndex.runs_in(text)
            for index, own_found in zip(indexes, found, strict=True):
                if (best := index.best(runs)) and best[1] >= least:
                    own_found.append((sample, best[0], (1 - best[1]) / (1 - least or 1)))
    for rows in found:
        left, right, apart = np.array(rows).reshape(-1, 3).T
        yield Matches(
            "--decontaminate", "text", left.astype("i4"), right.astype("i4"), apart.astype("f4")
        )
