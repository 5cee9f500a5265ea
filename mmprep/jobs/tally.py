"""The account of every record, and the rule for how many rejects are too many."""

import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby

from msgspec import Struct, field

from mmprep.errors import RunError
from mmprep.format.manifest import Counts
from mmprep.format.rejects import Reject
from mmprep.jobs.options import RunOptions

TOLERATED = 10
"""So few rejects never fail a run, whatever their share."""


class Lengths(Struct):
    """Of the documents that were kept, in tokens."""

    counts: dict[int, int] = {}
    longest: int = 0
    media: dict[str, int] = {}
    """What each kind takes of the longest."""

    def add(self, other: "Lengths") -> None:
        self.counts = dict(Counter(self.counts) + Counter(other.counts))
        if other.longest > self.longest:
            self.longest, self.media = other.longest, other.media


class Tally(Struct):
    kept: int = 0
    unselected: int = 0
    rejects: list[Reject] = []
    notes: dict[str, int] = {}
    lengths: Lengths = field(default_factory=Lengths)
    reused: int = 0
    decoded: int = 0
    """Kept samples that were taken over, and media items that were not. No manifest has these."""

    def note(self, notes: Iterable[str]) -> None:
        for note in notes:
            self.notes[note] = self.notes.get(note, 0) + 1


class Totals:
    """The sum of many tallies, in constant memory."""

    def __init__(self, tallies: Iterable[Tally] = ()) -> None:
        self.counts = Counts(read=0, kept=0, rejected=0)
        self.reasons: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self.examples: dict[str, Reject] = {}
        self.lengths = Lengths()
        self.reused = self.decoded = 0
        for tally in tallies:
            self.add(tally)

    def add(self, tally: Tally) -> None:
        self.counts.kept += tally.kept
        self.counts.unselected += tally.unselected
        self.counts.rejected += len(tally.rejects)
        self.counts.read += tally.kept + tally.unselected + len(tally.rejects)
        self.notes.update(tally.notes)
        self.lengths.add(tally.lengths)
        self.reused += tally.reused
        self.decoded += tally.decoded
        for reject in tally.rejects:
            self.reasons[reject.reason] += 1
            self.examples.setdefault(reject.reason, reject)


def spread_rows(counts: Sequence[int], many: int, seed: int) -> Iterator[tuple[int, list[int]]]:
    """Pieces and their rows: one record is drawn from each of `many` equal stretches."""
    *starts, total = accumulate(counts, initial=0)
    draw = random.Random(seed).randrange
    drawn = [draw(i * total // many, (i + 1) * total // many) for i in range(many)]
    for piece, positions in groupby(drawn, lambda position: bisect_right(starts, position) - 1):
        yield piece, [position - starts[piece] for position in positions]


def failure_reason(counts: Counts, options: RunOptions, *, probe: bool = False) -> str | None:
    """Why these counts fail the run, if they do."""
    tried = counts.kept + counts.rejected
    found = f"{counts.rejected:,} of {tried:,} {'probed ' if probe else ''}records were rejected"
    if options.strict and counts.rejected:
        return "a record was rejected, and --strict allows none"
    if not counts.kept and not probe:
        return (
            f"nothing was kept: {found}"
            if tried
            else "nothing was kept: the inputs are empty, or --where or weights leave out all"
        )
    allowed = options.max_rejects * tried
    if probe:
        # Three standard deviations: an unlucky draw must not stop a corpus that is within bounds.
        allowed += 3 * math.sqrt(allowed * (1 - options.max_rejects))
    if counts.rejected > max(TOLERATED, allowed):
        enough = math.ceil(100 * counts.rejected / tried) / 100
        return (
            f"{found}, more than --max-rejects {options.max_rejects:g}. Accept them with "
            f"--max-rejects {enough:g}, which redoes no work, or mend the cause and add --overwrite"
        )
    return None


def rejects_error(why: str, totals: Totals, path: str = "") -> RunError:
    lines = [why]
    for reason, count in totals.reasons.most_common():
        lines.append(f"  {count:,} {reason}, such as {totals.examples[reason]}")
    if totals.reasons and path:
        lines.append(f"  They are listed in {path}")
    return RunError("\n".join(lines))
