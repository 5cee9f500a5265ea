"""Finding the samples that fit no pack, and cutting or rejecting each."""

from functools import lru_cache
from typing import Any

import numpy as np

from mmprep.errors import BadSample
from mmprep.format.encoded import read_index
from mmprep.format.manifest import Cuts
from mmprep.format.records import BLOCK
from mmprep.format.rejects import Reject
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.budgets import pack_budgets
from mmprep.pack.catalogue import SAMPLE, Catalogue
from mmprep.pack.document import StoredDocument
from mmprep.pack.settings import PackSettings
from mmprep.pack.truncate import CannotTruncate, KeptTokens, truncate_sample
from mmprep.sample import Origin

_FIX = "encode with lower pixel, tile or frame budgets"


def settle_overlong(
    catalogue: Catalogue, wanted: Ints, settings: PackSettings
) -> dict[int, Reject | Cuts]:
    """What became of each of the `wanted` samples that is too much. Cuts enter the catalogue."""
    starts, problems = catalogue.starts(SAMPLE), dict[int, str]()
    for limit in pack_budgets(settings):
        needs = catalogue.needs(limit.measure, starts)
        for sample in np.flatnonzero((needs > limit.most) & wanted).tolist():
            problems.setdefault(sample, limit.describe(needs[sample]))

    @lru_cache(1)
    def origins(tar: int) -> list[dict[str, Any]]:
        return list(read_index(*catalogue.parts[tar], ["id", "source", "record"]).to_pylist())

    fates: dict[int, Reject | Cuts] = {}
    changes: dict[int, list[dict[str, int]]] = {}
    for sample, problem in sorted(problems.items()):
        rows = np.arange(starts[sample], starts[sample + 1])
        if len(rows) > 1:
            problem = f"the pair's {problem}"
        message = f"{problem}; raise it, choose an --overlong policy, or {_FIX}"
        if settings.overlong != "reject":
            documents = catalogue.read(rows)
            try:
                pieces = truncate_sample(documents, settings, catalogue.model)
            except CannotTruncate as why:
                message = (
                    f"{problem}, and --overlong {settings.overlong} cannot help: {why}; "
                    f"raise the limit, choose another policy, or {_FIX}"
                )
            else:
                values, fates[sample] = _enter(catalogue, documents, pieces)
                changes.update(zip(rows.tolist(), values, strict=True))
                continue
        tar = int(catalogue.places["tar"][rows[0]])
        origin = Origin(**origins(tar)[rows[0] - catalogue.part_starts[tar]])
        fates[sample] = Reject.of(origin, BadSample("too_long", message))
    catalogue.replace(changes)
    return fates


def _enter(
    catalogue: Catalogue, documents: list[StoredDocument], pieces: list[KeptTokens]
) -> tuple[list[list[dict[str, int]]], Cuts]:
    """The catalogue's values for each piece of each document, and the sample's losses."""
    values, lost = [], Cuts(samples=1, pieces=len(documents) * len(pieces))
    for document, own in zip(documents, zip(*pieces, strict=True), strict=True):
        gone = np.ones(document.length, bool)
        rows = []
        for ranges in own:
            left = document.cut(ranges, catalogue.model)
            size = sum(member.size for item in left.media for member in item.members.values())
            row = {"cut": len(catalogue.cuts) + 1, "targets": left.targets}
            row.update(document.measures(ranges).items(), media_blocks=size // BLOCK)
            rows.append(row)
            catalogue.cuts[row["cut"]] = ranges
            for start, stop in ranges:
                gone[start:stop] = False
        lost.tokens += int(gone.sum())
        lost.targets += document.targets - sum(row["targets"] for row in rows)
        lost.media_items += sum(bool(gone[m.block[1]]) for m in document.media if m.block[2])
        values.append(rows)
    return values, lost
