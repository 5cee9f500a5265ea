"""The measures of encoded samples, by which to choose thresholds; and what `pack` left out."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from mmprep import storage
from mmprep.format.layouts.base import evenly
from mmprep.format.manifest import EncodeManifest, PackManifest
from mmprep.format.measures import OF_MEDIA, is_measured, measures_of, read_measures
from mmprep.format.unselected import UNSELECTED, read_unselected
from mmprep.inspect.blocks import QUANTILES, Block, Histogram, Table, counted

_PARTS, _SAMPLES = 100, 50_000
_NUMBERS = ("width", "height", "side", "aspect", "duration", "fps", "characters")
_TRUTHS = ("blank", "silent")
_PLOTS = {"side": "Pixels of a picture's shorter side", "duration": "Seconds of a clip or sound"}


def of_measures(folder: str, manifest: EncodeManifest) -> Iterator[Block]:
    if not is_measured(manifest):
        return
    parts = [manifest.parts[n] for n in evenly(len(manifest.parts), _PARTS)]
    values: dict[str, list[float]] = {name: [] for name in _NUMBERS}
    flagged, seen = Counter[str](), 0
    for table in read_measures(folder, manifest, ["opens", "text", *OF_MEDIA], parts):
        table = table.filter(table["opens"])
        table = table.take(evenly(len(table), _SAMPLES // len(parts)))
        for measures in measures_of(table, [*_NUMBERS, *_TRUTHS]):
            seen += 1
            flagged.update(name for name in _TRUTHS if measures[name])
            for name, own in values.items():
                if (value := measures[name]) is not None:
                    own += value if isinstance(value, list) else [value]
    shares, rows = list(QUANTILES.values()), []
    for name, own in values.items():
        if own:
            quantiles = np.percentile(own, shares, method="inverted_cdf")
            rows.append([name, f"{len(own):,}", *(f"{round(q, 2):,.10g}" for q in quantiles)])
    total = manifest.counts.kept
    sampled = f"Sampled from {seen:,} of the {total:,} samples." * (seen < total)
    remarks = [f"{name.capitalize()}: {counted(flagged[name], seen)}." for name in flagged]
    note = " ".join(filter(None, ["pack --where can test these.", *remarks, sampled]))
    yield Table("Measures", ["measure", "values", *QUANTILES], rows, note)
    for name, title in _PLOTS.items():
        if values[name]:
            yield Histogram.of(title, np.ceil(values[name]), sampled)


def of_unselected(folder: str, manifest: PackManifest) -> Iterator[Block]:
    columns = ["dataset", "reason", "matched", "match_dataset"]
    if (table := read_unselected(folder, manifest, columns)) is None:
        return
    table = table.set_column(3, "match_dataset", pc.fill_null(table["match_dataset"], ""))
    counts = table.group_by(columns, use_threads=False).aggregate([([], "count_all")]).to_pylist()
    rows = [[*(row[name] for name in columns), f"{row['count_all']:,}"] for row in counts]
    header = ["dataset", "by", "for", "as in", "samples"]
    note = f"All are in {storage.join(folder, UNSELECTED)}."
    yield Table("Curation", header, rows, note, words=(0, 1, 2, 3))
