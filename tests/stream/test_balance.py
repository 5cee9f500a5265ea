"""`PackedDataset(balance=N)`, and the count of operations that it sorts by."""

import copy
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import CONFIG_MAPPING

from mmprep import Collator, PackedDataset
from mmprep.errors import SettingsError
from mmprep.format.shards import COST
from mmprep.format.work import USUAL_SIZES
from mmprep.models.sizes import sizes_of
from mmprep.models.tried import tried
from mmprep.stream.balance import BalancedOrder, slowest, steps_to_sort
from mmprep.stream.order import EpochOrder
from tests.support.media import write_image
from tests.support.pipeline import ROOT, chat, command, encoded, pack


def keys(dataset):
    return [int(pack.record.key) for pack in dataset]


def costs_in(folder):
    return np.concatenate([np.fromfile(path, COST) for path in sorted(folder.glob("*.cost"))])


@pytest.mark.parametrize("size", [8, 64])
def test_steps_are_even_and_the_epoch_does_not_drift(size):
    random = np.random.default_rng(0)
    costs = [random.normal(1, 0.08, 100 + n % 2).astype(COST) for n in range(90)]
    steps, count = steps_to_sort(costs, size), sum(map(len, costs))
    plain = EpochOrder(list(map(len, costs)), 3, 1)
    order = BalancedOrder(costs, 3, 1, size, steps)
    before, after = ([some[position] for position in range(count)] for some in (plain, order))
    assert sorted(before) == sorted(after)
    assert before[count // size * size :] == after[count // size * size :]
    unsorted, found = (np.array([costs[s][n] for s, n in places]) for places in (before, after))
    assert slowest(found, size) <= 1.02 < 1.1 < slowest(unsorted, size)

    where = {place: position for position, place in enumerate(before)}
    assert max(abs(where[place] - at) for at, place in enumerate(after)) < 2 * steps * size
    means = found[: count // size * size].reshape(-1, size).mean(axis=1)
    assert abs(np.corrcoef(means, np.arange(len(means)))[0, 1]) < 0.1
    # Four steps that were drawn blindly from the sorted ones would vary half as much as one.
    assert means[: len(means) // 4 * 4].reshape(-1, 4).mean(axis=1).std() < 0.4 * means.std()


def test_equal_costs_are_not_sorted():
    assert steps_to_sort([np.ones(100, COST)], 8) == 1


def test_every_pack_comes_once_and_resumes_with_other_ranks(shards, monkeypatch):
    monkeypatch.setattr("mmprep.stream.balance.GOOD_ENOUGH", 1)  # The tiny model's packs are alike.
    whole, plain = keys(PackedDataset(shards, seed=2, balance=4)), PackedDataset(shards, seed=2)
    assert sorted(whole) == sorted(keys(plain)) != whole
    costs = costs_in(shards)
    assert slowest(costs[whole], 4) < slowest(costs[keys(plain)], 4)

    ranks = [PackedDataset(shards, seed=2, rank=r, world_size=4, balance=4) for r in range(4)]
    assert [keys(dataset)[1] for dataset in ranks] == whole[4:8]
    state = ranks[0].state_dict(steps=2)
    resumed = PackedDataset(shards, rank=1, world_size=3, balance=4)
    resumed.load_state_dict(state)
    assert keys(resumed) == whole[9::3][: len(resumed)]
    with pytest.raises(SettingsError, match="saved with balance=4"):
        plain.load_state_dict(state)
    plain.load_state_dict(ranks[0].state_dict(steps=0))


def test_one_source_can_be_balanced(corpus, mixed, tmp_path):
    pack([corpus, mixed], tmp_path, seq_len=160)
    datasets = [PackedDataset(tmp_path, balance=size).by_source() for size in (None, 2)]
    for plain, balanced in zip(*(by_source.values() for by_source in datasets), strict=True):
        assert sorted(keys(plain)) == sorted(keys(balanced))


def test_older_shards_and_wrong_values_are_refused(shards):
    with pytest.raises(SettingsError, match="did not record what packs cost"):
        PackedDataset(ROOT / "tests" / "fixtures" / "format-1" / "shards", balance=2)
    with pytest.raises(SettingsError, match="balance=True must be a number"):
        PackedDataset(shards, balance=True)


def test_inspect_shows_the_waiting(shards):
    whole, costs = keys(PackedDataset(shards, balance=4)), costs_in(shards)
    printed = command("inspect", shards, "--ranks", 4).stdout
    assert f"{slowest(costs[whole], 4) - 1:.1%}" in printed.partition("Waiting")[2]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
def test_costs_are_the_operations_that_torch_counts(name, standin, tmp_path):
    images = [write_image(tmp_path / f"{n}.png", 112 * n, 112) for n in (1, 2, 3)]
    records = [chat([*(("image", i) for i in images[:n]), "What?"], "a " * 40) for n in range(4)]
    folder = encoded(tmp_path, records, standin(name).path)
    pack(folder, tmp_path / "shards", seq_len=2048, layout="rows")
    dataset, model = PackedDataset(tmp_path / "shards"), copy.deepcopy(standin(name).model)
    model.set_attn_implementation("eager")
    collate, costs = Collator(dataset, trainer="padded"), costs_in(tmp_path / "shards")
    for one in dataset:
        batch = {k: v for k, v in collate(one).items() if k not in ("labels", "loss_weights")}
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(**batch)
        # Eager attention also computes the half that is masked.
        decoder, length = dataset.manifest.model.sizes.decoder, batch["input_ids"].shape[1]
        expected = costs[int(one.record.key)] + decoder.pair * length**2 / 2
        assert counter.get_total_flops() / 2 == pytest.approx(expected, rel=0.2)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_every_config_gives_sizes():
    media = {"image": SimpleNamespace(holds="pictures"), "audio": SimpleNamespace(holds="sound")}
    found = []
    for name in tried():
        with suppress(Exception):  # Some have no defaults.
            found.append(CONFIG_MAPPING[name]())
    stated = [sizes_of(config, media, True).decoder != USUAL_SIZES.decoder for config in found]
    assert sum(stated) > 0.9 * len(found) > 250
