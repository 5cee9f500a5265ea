"""The list, beside shards, of the samples that curation left out and of what each one matched."""

import pyarrow as pa

from mmprep import storage
from mmprep.format.manifest import PackManifest, read_listed
from mmprep.format.tables import read_table

UNSELECTED = "unselected.parquet"
LEFT_OUT = "left out by "
"""How the notes of a manifest begin that count the records which a filter left out."""

SAMPLE_COLUMNS = {
    "dataset": pa.string(),
    "id": pa.string(),
    "source": pa.string(),
    "record": pa.int64(),
    "folder": pa.string(),
    "document": pa.int64(),
}
"""`document` counts through all the parts of the encoded `folder`."""
UNSELECTED_SCHEMA = pa.schema(
    {
        **SAMPLE_COLUMNS,
        "reason": pa.string(),
        "matched": pa.string(),
        "distance": pa.float32(),
        **{f"match_{name}": kind for name, kind in SAMPLE_COLUMNS.items()},
    }
)


def read_unselected(folder: str, manifest: PackManifest, columns: list[str]) -> pa.Table | None:
    for file in manifest.indexes:
        if file.name == UNSELECTED:
            path = storage.join(folder, UNSELECTED)
            return read_table(path, columns, data=read_listed(folder, file))
    return None
