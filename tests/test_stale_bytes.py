"""Files that are swapped, rebuilt or damaged between two stages, or under a reader."""

import shutil

import pytest

from mmprep import PackedDataset
from mmprep.errors import RunError
from tests.support.drawn import page, write_encoded
from tests.support.pipeline import pack
from tests.support.tampering import manifest_of

ROWS = {"seq_len": 16, "layout": "rows", "shard_mb": 0.03, "engine": "in-process"}
"""Packs and shards of one size, so that no offset gives a swap away."""


@pytest.fixture
def pages(tmp_path):
    return write_encoded(tmp_path / "pages", [page(9)] * 8)


def ids(dataset):
    return [one.record.meta.documents[0].id for one in dataset]


def as_first_released(shards):
    with manifest_of(shards) as manifest:
        manifest["indexes"] = [f for f in manifest["indexes"] if not f["name"].endswith(".crc")]
    for path in shards.glob("*.crc"):
        path.unlink()


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("begun", [False, True])
def test_shards_repacked_under_a_dataset_are_refused_and_not_cached(older, begun, pages, tmp_path):
    pack(pages, out := tmp_path / "out", **ROWS)
    if older:
        as_first_released(out)
    expected, dataset = ids(PackedDataset(out)), PackedDataset(out, cache=tmp_path / "cache")
    if begun:
        dataset[0]
    pack(pages, out, seed=1, overwrite=True, **ROWS)
    with pytest.raises(RunError, match="out was replaced while it was being read"):
        ids(dataset)
    pack(pages, out, overwrite=True, **ROWS)
    assert ids(dataset) == expected


@pytest.mark.parametrize(
    ("older", "other"),
    [
        (False, "out/shard-000001.tar"),
        (True, "out/shard-000001.tar"),
        (False, "b/shard-000000.tar"),
    ],
)
def test_a_shard_copied_over_another_is_refused(older, other, pages, tmp_path):
    pack(pages, out := tmp_path / "out", **ROWS)
    pack(pages, tmp_path / "b", seed=1, **ROWS)
    if older:
        as_first_released(out)
    shutil.copy(tmp_path / other, out / "shard-000000.tar")
    for media in (True, False):
        with pytest.raises(RunError, match=r"shard-000000\.tar was replaced: its pack 0+\d is"):
            ids(PackedDataset(out, media=media))


def test_another_pack_in_the_cache_is_fetched_again(pages, tmp_path):
    pack(pages, tmp_path / "out", **ROWS)
    expected = ids(dataset := PackedDataset(tmp_path / "out", cache=tmp_path / "cache"))
    shutil.copy(*sorted((tmp_path / "cache").glob("*.pack"))[:2])
    assert ids(dataset) == expected
