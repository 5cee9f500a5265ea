"""Each pack is a fair draw of the mixture, at about the fill of the tightest plan."""

import numpy as np
import pytest

from benchmarks.packing import in_random_order, long_videos, mixed, short, spreads
from mmprep.pack.binpack import fair
from mmprep.pack.binpack.arrange import arrange
from mmprep.pack.binpack.deal import Traits
from mmprep.pack.binpack.fair import arrange_fairly
from tests.support.pipeline import chat, encoded, pack, read_stored

T = 8192


def drawn(draw, count, sources=None):
    random = np.random.default_rng(0)
    lengths, items, visual = draw(random, count)
    source = np.minimum(items, 2) if sources is None else random.integers(sources, size=count)
    traits = Traits(source, (np.ones(count, int), items, visual), np.arange(count))
    return lengths.astype(np.int32), source, visual, traits, random


@pytest.mark.parametrize(
    ("draw", "sources"), [(mixed, None), (mixed, 3), (mixed, 300), (short, None), (long_videos, 2)]
)
def test_rows_vary_less_than_in_random_order(draw, sources, monkeypatch):
    monkeypatch.setattr(fair, "_BLOCK", 6000)
    monkeypatch.setattr(fair, "_BLOCK_ROWS", 0)
    lengths, source, visual, traits, random = drawn(draw, 12_000, sources)
    row_of = arrange_fairly([lengths], [T], traits, random)
    loads = np.bincount(row_of, lengths)
    assert 0 < loads.min() <= loads.max() <= T
    fill, best = (lengths.sum() / T / (r.max() + 1) for r in (row_of, arrange([lengths], [T])))
    assert fill >= best - 0.003
    ours, theirs = (spreads(r, lengths, source, visual) for r in (row_of, in_random_order(lengths)))
    assert (ours <= theirs * (1.1 if sources == 300 else 1)).all(), ours / theirs


def test_budgets_hold():
    lengths, _, visual, traits, random = drawn(mixed, 3000)
    needs, capacities = [lengths, np.ones(3000, np.int32), 4 * visual], [T, 7, 32768 - 256]
    row_of = arrange_fairly(needs, capacities, traits, random)
    for need, most in zip(needs, capacities, strict=True):
        assert np.bincount(row_of, need).max() <= most
    assert row_of.max() <= 1.003 * arrange(needs, capacities).max()


@pytest.mark.parametrize("seed", range(40))
def test_any_few_items_take_no_more_rows_than_the_tight_plan(seed):
    random = np.random.default_rng(seed)
    count, capacity = random.integers(1, 60), random.choice([1, 7, 100, 1 << 26])
    lengths = random.integers(1, capacity // random.integers(1, 6) + 2, count).clip(max=capacity)
    traits = Traits(random.integers(3, size=count), (lengths // 2,), np.arange(count))
    row_of = arrange_fairly([lengths.astype(np.int32)], [int(capacity)], traits, random)
    loads = np.bincount(row_of, lengths)
    assert 0 < loads.min() <= loads.max() <= capacity
    assert len(loads) <= arrange([lengths.astype(np.int32)], [int(capacity)]).max() + 1


def test_pack_mixes_its_inputs_unless_told_not_to(standin, tmp_path):
    model = standin("qwen2_5_vl").path
    folders = [
        encoded(tmp_path / name, [chat("?", "a" * (size + i % 7)) for i in range(120)], model)
        for name, size in (("short", 3), ("long", 60))
    ]

    def pure(**settings):
        pack(folders, tmp_path / "shards", seq_len=1024, overwrite=True, **settings)
        packs = (record["meta.json"]["documents"] for record in read_stored(tmp_path / "shards"))
        shares = [np.mean(["/long/" in d["source"] for d in documents]) for documents in packs]
        return np.mean([not 0.3 < share < 0.7 for share in shares])

    assert pure() == 0
    assert pure(fair=False) > 0.5
