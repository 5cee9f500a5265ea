import json
import shutil
import tarfile
from collections import Counter
from itertools import islice, pairwise

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from mmprep import Collator, PackedDataset, storage
from mmprep.errors import RunError, SettingsError
from mmprep.stream.order import EpochOrder
from tests.support.pipeline import pack, read_stored


def names(packs):
    return [pack.record.meta.documents[0].id for pack in packs]


def test_an_epoch_is_every_pack_once_and_the_next_has_another_order(shards):
    stored = [row["meta.json"]["documents"][0]["id"] for row in read_stored(shards)]
    dataset = PackedDataset(shards)
    first = names(dataset)
    dataset.set_epoch(1)
    orders = [stored, first, names(dataset), names(PackedDataset(shards, seed=1))]
    assert all(sorted(order) == sorted(stored) for order in orders)
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_ranks_deal_out_one_order_in_equal_steps(ranks, shards):
    whole = names(PackedDataset(shards))
    used = whole[: len(whole) // ranks * ranks]
    for rank in range(ranks):
        assert names(PackedDataset(shards, rank=rank, world_size=ranks)) == used[rank::ranks]


@pytest.mark.parametrize("drop_last", [True, False])
def test_the_uneven_tail_is_stated_and_differs_between_epochs(drop_last, corpus, tmp_path):
    packs = pack(corpus, tmp_path, seq_len=256).packs  # In one shard.
    size, tails, everything = packs - 2, set(), names(PackedDataset(tmp_path))
    for epoch in range(8):
        ranks = [
            PackedDataset(tmp_path, rank=rank, world_size=size, drop_last=drop_last)
            for rank in range(size)
        ]
        uses = Counter(dict.fromkeys(everything, 0))
        for dataset in ranks:
            dataset.set_epoch(epoch)
            uses.update(names(dataset))
        assert len(set(map(len, ranks))) == 1
        times = Counter(uses.values())
        assert (times[0], times[2]) == (dataset.left_out, dataset.repeated)
        assert (times[0], times[2]) == ((2, 0) if drop_last else (0, size - 2))
        tails.add(frozenset(name for name, count in uses.items() if count != 1))
    assert len(tails) >= 6
    assert len(PackedDataset(tmp_path, rank=98, world_size=99, drop_last=False)[0].buffer)


def test_reads_are_mostly_sequential_within_a_few_shards():
    order = EpochOrder([500] * 20, seed=1, epoch=2)
    places = [order[position] for position in range(10_000)]
    assert len(set(places)) == 10_000
    assert max(len({shard for shard, _ in places[i : i + 300]}) for i in range(0, 3000, 300)) <= 8
    assert len({shard for shard, _ in places[:40]}) > 4
    for shard in range(20):
        steps = [b - a for a, b in pairwise(number for own, number in places if own == shard)]
        assert 0.85 < steps.count(1) / len(steps) < 1


@pytest.fixture
def reads(monkeypatch):
    """The size of each ranged read."""
    sizes, read_into = [], storage.read_into

    def counted(path, offset, buffer):
        sizes.append(len(buffer))
        read_into(path, offset, buffer)

    monkeypatch.setattr(storage, "read_into", counted)
    return sizes


def test_a_stage_without_encoders_reads_no_media(shards, reads):
    whole, bare = PackedDataset(shards), PackedDataset(shards, media=False)
    expected = Collator(whole, trainer="megatron", dummy_media=True)(list(whole))
    everything = sum(reads)
    found = Collator(bare, trainer="megatron", dummy_media=True)(list(bare))
    assert sum(reads) - everything < everything / 3
    assert expected.keys() - found.keys() >= {"pixel_values", "pixel_values_videos"}
    for key in ("tokens", "labels", "loss_mask", "position_ids"):
        assert torch.equal(found[key], expected[key])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_the_stateful_loader_resumes_without_reading_again(workers, shards, reads):
    def loader(epoch, ranks=2):
        dataset = PackedDataset(shards, seed=5, rank=1, world_size=ranks)
        dataset.set_epoch(epoch)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    order, following = names(loader(3).dataset), names(loader(4).dataset)
    for steps in [3] if workers else range(len(order) + 1):
        before, resumed = loader(3), loader(0)
        assert names(islice(before, steps)) == order[:steps]
        resumed.load_state_dict(state := before.state_dict())
        reads.clear()
        assert names(resumed) == order[steps:]
        assert len(reads) == (0 if workers else len(order) - steps)

    after = loader(4)
    after.load_state_dict(resumed.state_dict())
    assert names(after) == following, "a state from the end of an epoch must not replay it"
    if not workers:
        (other := loader(3, ranks=3)).load_state_dict(state)
        with pytest.raises(SettingsError, match="fits only world_size=2"):
            iter(other)


def test_resuming_twice_with_other_ranks_and_workers_reads_each_pack_once(shards):
    seen, state = [], PackedDataset(shards).state_dict(steps=0)
    for size, steps, workers in ((3, 2, 0), (2, 3, 1), (1, None, 2)):
        ranks = [PackedDataset(shards, rank=rank, world_size=size) for rank in range(size)]
        for dataset in ranks:
            dataset.load_state_dict(state)
        loaders = [DataLoader(dataset, batch_size=None, num_workers=workers) for dataset in ranks]
        for step in islice(zip(*loaders, strict=True), steps):
            seen += names(step)
        state = ranks[-1].state_dict(steps=steps)
    assert seen == names(PackedDataset(shards))


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_set_epoch_reaches_persistent_workers(start_method, shards):
    dataset = PackedDataset(shards)
    loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context=start_method,
    )
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert names(loader) == names(dataset)


def test_resuming_at_any_step_gives_the_remainder_for_any_ranks(shards):
    whole, before = PackedDataset(shards, seed=5), PackedDataset(shards, seed=5, world_size=2)
    whole.set_epoch(3)
    before.set_epoch(3)
    order = names(whole)
    for steps in range(len(before) + 1):
        resumed = PackedDataset(shards)
        resumed.load_state_dict(json.loads(json.dumps(before.state_dict(steps=steps))))
        resumed.set_epoch(3)
        assert names(resumed) == order[2 * steps :]
        resumed.set_epoch(4)
        assert len(resumed) == len(order)


def test_misuse_is_refused(shards, corpus, tmp_path):
    pack(corpus, tmp_path, seq_len=256)
    with pytest.raises(SettingsError, match="other shards"):
        PackedDataset(tmp_path).load_state_dict(PackedDataset(shards).state_dict(steps=1))
    with pytest.raises(SettingsError, match="pack with --validation"):
        PackedDataset(shards, subset="validation")
    with pytest.raises(SettingsError, match="rank=2"):
        PackedDataset(shards, rank=2, world_size=2)
    with pytest.raises(SettingsError, match="world_size=999"):
        PackedDataset(shards, world_size=999)


def test_a_damaged_or_missing_shard_is_named(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    for shard in sorted(copy.glob("*.tar")):
        with tarfile.open(shard) as tar:
            if media := [member for member in tar if "pixels" in member.name]:
                break
    data = bytearray(shard.read_bytes())
    data[media[0].offset_data + 500] ^= 1
    shard.write_bytes(data)
    with pytest.raises(RunError, match=f"{shard.name} is damaged"):
        list(PackedDataset(copy))
    shard.write_bytes(bytes(len(data)))
    for media in (True, False):
        with pytest.raises(RunError, match=f"{shard.name} is damaged"):
            list(PackedDataset(copy, media=media))
    opened = PackedDataset(copy)
    shard.write_bytes(data[:100])
    with pytest.raises(RunError, match=f"{shard.name} is shorter"):
        list(opened)
    shard.unlink()
    with pytest.raises(RunError, match=f"{shard.name} cannot be read"):
        list(opened)
    with pytest.raises(RunError, match=f"{shard.name} is missing"):
        PackedDataset(copy)


def test_a_damaged_index_is_named(shards, tmp_path):
    index = shutil.copytree(shards, tmp_path / "copy") / "shard-000001.tar.idx"
    index.write_bytes(bytes(index.stat().st_size))
    with pytest.raises(RunError, match=f"{index.name} is damaged"):
        list(PackedDataset(index.parent))


@pytest.mark.parametrize("media", [True, False])
def test_a_changed_digit_in_meta_json_is_noticed(media, shards, tmp_path):
    shard = shutil.copytree(shards, tmp_path / "copy") / "shard-000001.tar"
    data = bytearray(shard.read_bytes())
    data[data.index(b'"content":[') + len(b'"content":[')] ^= 1  # Still a digit, and valid JSON.
    shard.write_bytes(data)
    with pytest.raises(RunError, match=r"shard-000001\.tar is damaged: a meta\.json"):
        list(PackedDataset(shard.parent, media=media))
