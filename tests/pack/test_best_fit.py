import numpy as np
import pytest

from mmprep.pack.binpack.best_fit import best_fit


def one_at_a_time(lengths, capacity):
    """Best-fit decreasing as in the textbook."""
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [load for load in loads if load + length <= capacity]
        if fitting:
            loads[loads.index(max(fitting))] += length
        else:
            loads.append(length)
    return sorted(loads)


@pytest.mark.parametrize("seed", range(40))
def test_rows_are_those_of_the_textbook_algorithm(seed):
    random = np.random.default_rng(seed)
    capacity = int(random.integers(1, 200))
    longest = random.integers(1, capacity + 1)
    lengths = random.integers(1, longest + 1, random.integers(1, 400))
    loads = np.bincount(best_fit(lengths, capacity), lengths)
    assert sorted(loads) == one_at_a_time(lengths.tolist(), capacity)
