"""Budgets, weights, the validation split, pairs and the layout of rows."""

from collections import Counter

import numpy as np
import pytest

from mmprep import PackedDataset
from mmprep.errors import SettingsError
from tests.support.drawn import documents, page, random_pages, write_encoded
from tests.support.pipeline import contents, pack, read_stored, rejects


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return write_encoded(tmp_path_factory.mktemp("a"), random_pages(np.random.default_rng(0), 150))


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return write_encoded(tmp_path_factory.mktemp("b"), [page(9)] * 40)


def ids(folder):
    return [(document["source"], document["id"]) for document in documents(read_stored(folder))]


def test_no_pack_passes_a_budget_and_what_cannot_fit_names_it(pages, tmp_path):
    budgets = {"documents_per_pack": 5, "media_per_pack": 2, "patches_per_pack": 70}
    manifest = pack(pages, tmp_path, seq_len=200, max_rejects=1, **budgets)
    for row in read_stored(tmp_path):
        media = row["meta.json"]["media"]
        assert len(row["seqlens.npy"]) <= 5
        assert len(media) <= 2
        assert sum(item["cost"] for item in media) <= 70
    flags = {reject["message"].split("exceed ")[1].split(";")[0] for reject in rejects(tmp_path)}
    assert flags == {"--media-per-pack 2", "--patches-per-pack 70"}
    assert len(set(ids(tmp_path))) + manifest.counts.rejected == 150
    assert 0.85 * manifest.fill_bound < manifest.fill <= manifest.fill_bound < 1


def test_a_token_budget_is_shared_by_weight_and_the_manifest_says_how(pages, words, tmp_path):
    manifest = pack([f"{pages}:3", f"{words}:1"], tmp_path, seq_len=200, token_budget=4000)
    found = list(documents(read_stored(tmp_path)))
    for source, folder, share in zip(manifest.sources, (pages, words), (3000, 1000), strict=True):
        own = [d for d in found if d["source"] == f"{folder.name}.jsonl"]
        assert source.samples == len(own)
        assert source.tokens == sum(len(d["labels"]) for d in own)
        assert source.targets == sum((d["labels"] != -100).sum() for d in own)
        assert share - 120 < source.tokens <= share
    uses = Counter(ids(tmp_path))
    assert Counter(n for (name, _), n in uses.items() if name[0] == "b") == {2: 20, 3: 20}
    assert (manifest.counts.kept, manifest.counts.unselected) == (len(uses), 190 - len(uses))
    with pytest.raises(SettingsError, match="would use each sample"):
        pack(words, tmp_path / "more", seq_len=200, token_budget=10**9)


def test_a_low_weight_does_not_inflate_the_share_of_rejects(tmp_path):
    source = write_encoded(tmp_path / "in", [page(50 if i % 25 == 0 else 5) for i in range(500)])
    counts = pack(f"{source}:0.1", tmp_path / "out", seq_len=20).counts
    assert (counts.read, counts.kept + counts.rejected) == (500, 50)


def test_validation_shares_no_sample_repeat_or_media_with_training(tmp_path):
    # Chains of three pages, linked by two images, and a logo that a third of all pages show.
    chains = [
        [(f"x{i}", 1)] * (j < 2) + [(f"y{i}", 1)] * (j > 0) for i in range(20) for j in range(3)
    ]
    a = write_encoded(tmp_path / "a", [page(*m, 5) for m in chains + [[("logo", 1)]] * 30])
    b = write_encoded(tmp_path / "b", [page((f"x{i}", 1), 5) for i in range(20)])
    manifest = pack([f"{a}:3", b, a], tmp_path / "out", seq_len=64, validation=0.2)
    train, held = (
        list(documents(read_stored(tmp_path / "out" / inner))) for inner in ("", "validation")
    )
    for keys in (
        lambda side: {(d["source"], d["record"]) for d in side},
        lambda side: {item["ref"] for d in side for item in d["media"]},
    ):
        assert not keys(train) & keys(held)
    counts = manifest.counts
    assert (counts.kept, counts.emitted, counts.validation) == (200, len(train), len(held))
    assert len(held) in range(7, 71, 7), "groups of seven, and never the logo's sixty"
    assert manifest.validation.tokens == sum(len(d["labels"]) for d in held)
    assert len(PackedDataset(tmp_path / "out", subset="validation")) == manifest.validation.packs

    pack([f"{a}:0.5", b, a], tmp_path / "other", seq_len=32, validation=0.2)
    assert sorted(ids(tmp_path / "other/validation")) == sorted(ids(tmp_path / "out/validation"))
    pack([a], tmp_path / "out", seq_len=64, overwrite=True)
    assert not [name for name in contents(tmp_path / "out") if name.startswith("validation")]


def test_a_validation_split_that_cannot_be_made_is_refused(tmp_path):
    source = write_encoded(tmp_path / "in", [page(("logo", 1), 5)] * 10)
    with pytest.raises(SettingsError, match="smallest such group has 10"):
        pack(source, tmp_path / "out", seq_len=64, validation=0.2)
    with pytest.raises(SettingsError, match="nothing is left to train on"):
        pack(source, tmp_path / "out", seq_len=64, validation=0.99)


@pytest.mark.parametrize("layout", ["packed", "rows"])
def test_a_pair_is_packed_repeated_held_out_and_rejected_as_one_sample(layout, tmp_path):
    pairs = [
        page(i + 3 * j + 1, group=f"g{i}", role=role, record=100 + i)
        for i in range(20)
        for j, role in enumerate(("chosen", "rejected"))
    ]
    source = write_encoded(tmp_path / "in", [page(3), page(4), *pairs, page(5)])
    settings = {"seq_len": 44, "align": 2, "validation": 0.2, "layout": layout, "mix_roles": True}
    counts = pack(f"{source}:2", tmp_path / "out", **settings).counts
    assert (counts.read, counts.kept, counts.rejected) == (23, 22, 1)
    assert rejects(tmp_path / "out")[0]["message"].startswith("the pair's 46 tokens exceed")
    assert counts.emitted == 2 * (22 - counts.validation)
    rows = read_stored(tmp_path / "out") + read_stored(tmp_path / "out" / "validation")
    for row in rows:
        paired = [(d["group"], d["role"]) for d in row["meta.json"]["documents"] if d["group"]]
        assert paired == [(g, role) for g, _ in paired[::2] for role in ("chosen", "rejected")]
    assert (len(rows) == counts.emitted + counts.validation) == (layout == "rows")


@pytest.mark.parametrize("layout", ["packed", "rows"])
def test_shards_are_near_their_size_and_equal_in_packs(layout, pages, tmp_path):
    manifest = pack(f"{pages}:2", tmp_path, seq_len=600, shard_mb=0.08, layout=layout)
    counts, sizes = zip(*((shard.count, shard.size) for shard in manifest.parts), strict=True)
    assert manifest.layout == layout
    assert max(counts) - min(counts) <= 1
    assert len(counts) > 4
    assert 0.8 < np.mean(sizes) / 80_000 < 1.1


def test_all_of_it_gives_the_same_bytes_for_any_workers(pages, words, tmp_path):
    settings = {"seq_len": 48, "overlong": "split", "validation": 0.1, "media_per_pack": 2}
    for workers in (1, 2):
        folder = tmp_path / str(workers)
        pack([f"{pages}:1.5", words], folder, shard_mb=0.5, workers=workers, **settings)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
