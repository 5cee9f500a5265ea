"""The flags of curation, applied in turn: --where, --decontaminate, --dedup."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mmprep.errors import SettingsError
from mmprep.format.measures import MEASURES
from mmprep.format.unselected import LEFT_OUT
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.catalogue import SAMPLE, Catalogue
from mmprep.pack.curate.duplicates import duplicates
from mmprep.pack.curate.filters import failing, names_in
from mmprep.pack.curate.items import MeasuredItems
from mmprep.pack.curate.leaks import media_leaks, open_benchmarks, require_measured, text_leaks
from mmprep.pack.curate.matches import Matches, dump_listing
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.query.where import WhereFilter


class Curator:
    def __init__(self, inputs: Sequence[Input], settings: PackSettings) -> None:
        self._inputs, self._settings = inputs, settings
        self._tests = list(map(WhereFilter, settings.where))
        self.benchmarks = open_benchmarks(settings.decontaminate)
        for source in (source for source in inputs if source.weight):
            if settings.dedup:
                require_measured(source, "--dedup")
            if self.benchmarks and not source.held_out:
                require_measured(source, "--decontaminate")
            if (names := names_in(self._tests) & MEASURES.keys()) and not source.held_out:
                require_measured(source, f"--where {min(names)}")
        if not self.benchmarks:
            settings.refuse({"min_containment": "packing without --decontaminate"})

    def curate(
        self, catalogue: Catalogue, items: MeasuredItems, wanted: Ints, notes: Counter[str]
    ) -> tuple[Ints, bytes | None]:
        """Those of the `wanted` samples that stay, and a list of the others. Held-out sets stay."""
        settings = self._settings
        if not (self._tests or self.benchmarks or settings.dedup):
            return wanted, None
        firsts, found = catalogue.starts(SAMPLE)[:-1], list[Matches]()
        whole = catalogue.samples_of([n for n, s in enumerate(self._inputs) if s.held_out]) & wanted
        left, causes = wanted & ~whole, Counter[str]()

        def leave_out(cause: str, gone: Ints, *matches: Matches) -> None:
            found.extend(matches)
            causes[cause] += int(np.count_nonzero(gone))
            left[gone] = False

        for matches in failing(self._tests, catalogue, items, left, notes) if self._tests else ():
            leave_out(f"--where {matches.matched}", np.isin(firsts, matches.documents), matches)
        if count := len(self.benchmarks):
            owners, asked = items.owners[firsts], left.copy()
            samples = np.unique(owners[asked])
            shown = media_leaks(items, samples, count, settings.max_distance)
            said = text_leaks(items, samples, count, settings.min_containment)
            for benchmark, media, text in zip(self.benchmarks, shown, said, strict=True):
                gone = asked & np.isin(owners, np.concatenate([media.documents, text.documents]))
                leave_out(f"--decontaminate {benchmark.name}", gone, media, text)
        if settings.dedup:
            owners = items.owners[firsts]
            # A sample of which only some answers are left cannot stand in for a whole copy.
            partial = np.isin(owners, owners[~(left | whole)])
            turns = [np.unique(owners[own]) for own in (whole, left & ~partial, left & partial)]
            near = settings.dedup == "near"
            matches = duplicates(items, np.concatenate(turns), near, settings.max_distance)
            trained = ~np.isin(matches.documents, turns[0])
            matches = Matches(*matches[:2], *(np.asarray(own)[trained] for own in matches[2:]))
            leave_out(
                f"--dedup {settings.dedup}", left & np.isin(owners, matches.documents), matches
            )

        notes.update({LEFT_OUT + cause: count for cause, count in causes.items()})
        if (wanted & ~whole).any() and not left.any():
            why = ", ".join(f"{count:,} by {cause}" for cause, count in (+causes).items())
            raise SettingsError(f"nothing is left to train on: samples are left out, {why}")
        return left | whole, dump_listing(items, found) if causes.total() else None
