import numpy as np
import pytest

from mmprep.pack.binpack.arrange import arrange, arrange_repeats, fewest_rows
from mmprep.pack.binpack.best_fit import best_fit
from mmprep.pack.binpack.cutting_stock import cutting_stock
from mmprep.pack.binpack.multi_budget import spread


def assert_valid(row_of, needs, capacities):
    assert row_of.min() >= 0
    for need, most in zip(needs, capacities, strict=True):
        assert np.bincount(row_of, need).max() <= most


def optimum(items, capacities, rows=()):
    """By trying everything."""
    if not len(items):
        return len(rows)
    options = [(*rows, items[0])] + [
        (*rows[:i], row + items[0], *rows[i + 1 :])
        for i, row in enumerate(rows)
        if (row + items[0] <= capacities).all()
    ]
    return min(optimum(items[1:], capacities, option) for option in options)


def test_the_bound_is_never_above_the_optimum_and_often_meets_it():
    random, met = np.random.default_rng(0), 0
    for _ in range(150):
        capacities = random.integers(2, 30, random.integers(1, 3))
        items = random.integers(1, capacities + 1, (6, len(capacities)))
        best, bound = optimum(items, capacities), fewest_rows(items.T, capacities)
        assert bound <= best <= arrange(items.T, capacities).max() + 1
        met += bound == best
    assert met > 100


@pytest.mark.parametrize("seed", range(12))
def test_every_method_keeps_within_every_budget(seed):
    random = np.random.default_rng(seed)
    capacities = np.array([random.integers(2, 2000), *random.integers(1, 40, seed % 4)])
    least, most = np.sort(random.integers(1, capacities[0] + 1, 2))
    count = random.integers(1, 600)
    needs = [random.integers(least, min(most, least + 60) + 1, count)]
    needs += [random.integers(0, most + 1, count) for most in capacities[1:]]
    assert_valid(cutting_stock(needs[0], capacities[0]), needs[:1], capacities[:1])
    assert_valid(spread(np.stack(needs), capacities), needs, capacities)
    assert_valid(row_of := arrange(needs, capacities), needs, capacities)
    assert np.bincount(row_of).all()


def test_cutting_stock_fills_the_room_that_best_fit_leaves():
    lengths = np.random.default_rng(0).integers(8192 // 5, 8192 // 2, 20_000)
    row_of, rows = arrange([lengths], [8192]), lengths.sum() / 8192
    assert_valid(row_of, [lengths], [8192])
    assert rows / (best_fit(lengths, 8192).max() + 1) < 0.94
    assert rows / (row_of.max() + 1) > 0.98


def test_text_takes_the_tokens_that_a_patch_budget_leaves():
    """Best fit would put the images together, four times over the budget."""
    lengths = np.repeat([250, 150], [400, 2000])
    patches = np.repeat([1000, 0], [400, 2000])
    row_of = arrange([lengths, patches], [1000, 1000])
    assert_valid(row_of, [lengths, patches], [1000, 1000])
    assert row_of.max() + 1 == 400


@pytest.mark.parametrize("uses", [2, 5])
def test_copies_of_a_sample_seldom_share_a_row(uses):
    random = np.random.default_rng(0)
    samples = random.permutation(np.arange(1500).repeat(uses))
    lengths = random.lognormal(7, 1, 1500).astype(int).clip(1, 8192)[samples]
    plain = arrange([lengths], [8192])
    apart = arrange_repeats(lambda some: arrange([lengths[some]], [8192]), lengths, samples, random)
    assert_valid(apart, [lengths], [8192])
    assert apart.max() <= 1.005 * plain.max()
    distinct = [len(set(zip(rows, samples, strict=True))) for rows in (plain, apart)]
    assert distinct[0] < 0.8 * len(samples) < 0.97 * len(samples) < distinct[1]
