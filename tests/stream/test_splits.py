"""Splits, with all ranks in one process. test_parallel.py has the real process groups."""

from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mmprep import Collator, PackedDataset
from mmprep.errors import SettingsError
from mmprep.stream.parallel.splits import Split
from tests.support.drawn import IMAGE, page, random_pages, write_encoded
from tests.support.kernels import visible
from tests.support.pipeline import pack


def dataset_of(folder, pages, **settings):
    pack(write_encoded(folder / "in", pages), folder / "out", **settings)
    return PackedDataset(folder / "out")


def on_ranks(dataset, packs, size, **options):
    return [Collator(dataset, sp_size=size, sp_rank=r, **options)(packs) for r in range(size)]


def test_worked_examples(tmp_path):
    def index(name, size, *lengths):
        return Split(name, size, 0).token_index(lengths).tolist()

    assert index("zigzag", 2, 8) == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert index("zigzag", 3, 12) == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    assert index("zigzag", 2, 8, 4) == [[0, 1, 6, 7, 8, 11], [2, 3, 4, 5, 9, 10]]
    assert index("ring", 2, 4, 2) == [[0, 1, 4], [2, 3, 5]]
    assert index("contiguous", 2, 4, 2) == [[0, 1, 2], [3, 4, 5]]

    dataset = dataset_of(tmp_path, [page(7)], seq_len=8, align=4)
    first, second = on_ranks(dataset, dataset[0], 2, split="zigzag")
    assert first["shift_labels"].tolist() == [[10_001, 10_002, 2, -100]]  # The last token is 2.
    assert second["shift_labels"].tolist() == [[10_003, 10_004, 10_005, 10_006]]


@pytest.mark.parametrize("seed", range(20))
def test_ranks_train_every_target_once_and_get_their_tokens_features(seed, tmp_path):
    random = np.random.default_rng(seed)
    split = ("ring", "zigzag", "contiguous", "llama3")[seed % 4]
    ring, ulysses = int(random.integers(1, 5)), int(random.integers(1, 4)) if seed % 4 < 2 else 1
    size, align = ring * ulysses, ring * (1, 2, 0, 0)[seed % 4] or 1
    seq_len = 2 * size * -(-64 // size)
    dataset = dataset_of(tmp_path, random_pages(random, 12), seq_len=seq_len, align=align)
    packs = list(dataset)[: 1 + seed % 3]
    whole = Collator(dataset)(packs)
    ids, labels, length = whole["input_ids"][0], whole["labels"][0], len(packs) * seq_len
    document = torch.bucketize(torch.arange(length), whole["cu_seq_lens_q"], right=True)
    batches = on_ranks(dataset, packs, size, split=split, ulysses_size=ulysses, mean="sample")
    places = torch.cat([batch["token_index"][0] for batch in batches])
    assert sorted(places.tolist()) == list(range(length))

    trained, weights = [], Counter()
    for rank, batch in enumerate(batches):
        (index,), (shifted,) = batch["token_index"], batch["shift_labels"]
        assert len(index) == length // size
        assert torch.equal(batch["input_ids"][0], ids[index])
        assert torch.equal(batch["position_ids"][0], whole["position_ids"][0, index])
        trained += [(int(i) + 1, int(t)) for i, t in zip(index, shifted, strict=True) if t != -100]
        for number, weight in zip(document[index], batch["loss_weights"][0], strict=True):
            weights[int(number)] += float(weight)
        assert batch["num_items_in_batch"] == document.max()
        causal = (document[index, None] == document[places]) & (index[:, None] >= places)
        assert torch.equal(visible(split, size, rank, ulysses, batch), causal)
    assert sorted(trained) == [(i, int(t)) for i, t in enumerate(labels) if t != -100]
    assert list(weights.values()) == pytest.approx([1] * len(weights), abs=1e-5)

    # A tile is one token here, so pixels can stand for features. This does the all-to-all by hand.
    expected = torch.zeros(length, 3)
    if "pixel_values" in whole:
        expected[ids == IMAGE] = whole["pixel_values"].view(-1, 3)
    routes = [batch["media_routes"]["image"] for batch in batches]
    sent = [
        batch["pixel_values"].view(route.rows, 3)[route.send].split(route.send_counts)
        for batch, route in zip(batches, routes, strict=True)
    ]
    for rank, (batch, route) in enumerate(zip(batches, routes, strict=True)):
        assert route.receive_counts == [len(parts[rank]) for parts in sent]
        assert route.places.tolist() == np.flatnonzero(batch["input_ids"][0] == IMAGE).tolist()
        received = torch.cat([parts[rank] for parts in sent])[route.receive_order]
        assert torch.equal(received, expected[batch["token_index"][0, route.places]])


def test_whole_items_are_balanced_by_cost_and_an_idle_rank_gets_a_dummy(tmp_path):
    pages = [page(("a", 3), ("b", 9), ("c", 2), ("d", 4), 1)]
    dataset = dataset_of(tmp_path, pages, seq_len=30)
    for size, tiles in ((2, [9, 9]), (5, [9, 4, 3, 2, 1])):
        batches = on_ranks(dataset, dataset[0], size, split="contiguous")
        assert [batch["pixel_values"].shape[1] for batch in batches] == tiles
    idle = batches[-1]["media_routes"]["image"]
    assert (idle.rows, sum(idle.send_counts)) == (1, 0)
    with pytest.raises(SettingsError, match="gave 3 rows for 1 placeholder"):
        idle.exchange(torch.zeros(3, 2))


@pytest.mark.parametrize("size", [1, 2])
def test_megatron_gets_shifted_labels_a_mask_and_global_offsets(size, shards):
    dataset = PackedDataset(shards)
    packs = list(dataset)[:3]
    whole = Collator(dataset)(packs)
    padded = whole["cu_seq_lens_q"].tolist()
    following = torch.cat([whole["labels"][0, 1:], torch.tensor([-100])])
    options = {"trainer": "megatron-bridge", "split": "zigzag" if size > 1 else None, "tp_size": 2}
    for rank, batch in enumerate(on_ranks(dataset, packs, size, **options)):
        chunks = [torch.arange(a, b).chunk(2 * size) for a, b in pairwise(padded)]
        index = torch.cat([own[i] for own in chunks for i in (rank, -1 - rank)])
        assert torch.equal(batch["tokens"], whole["input_ids"][:, index])
        assert torch.equal(batch["position_ids"], whole["position_ids"][1:, :, index])
        assert torch.equal(batch["loss_mask"][0], (following[index] != -100).float())
        assert torch.equal(batch["labels"][0], following[index] * batch["loss_mask"][0].long())
        assert batch["num_items_in_batch"] == (following != -100).sum()
        params = batch["packed_seq_params"]
        for side in ("q", "kv"):
            assert params[f"cu_seqlens_{side}"] is params[f"cu_seqlens_{side}_padded"]
            assert params[f"cu_seqlens_{side}_padded"].tolist() == padded
            assert params[f"cu_seqlens_{side}"].dtype == torch.int32
            assert params[f"max_seqlen_{side}"] == whole["max_length_q"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Transformer Engine")
@pytest.mark.parametrize("size", [1, 2])
def test_megatron_cores_own_rope_turns_each_token_by_its_position(size, shards, monkeypatch):
    from megatron.core.models.common.embeddings import rope_utils, rotary_pos_embedding

    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda *a, pin_memory=False, **k: tensor(*a, **k))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self, **_: self)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    dataset = PackedDataset(shards)
    packs = list(dataset)[:3]
    positions = Collator(dataset)(packs)["position_ids"][1:, 0]
    # One pair of channels for each axis. A vector along the first of each pair shows its angle.
    angles = positions.T * 100 ** -(torch.arange(3) / 3)
    expected = torch.cat([angles.cos(), angles.sin()], 1)
    for rank in range(size):
        group = SimpleNamespace(size=lambda: size, rank=lambda rank=rank: rank)
        rope = rotary_pos_embedding.MultimodalRotaryEmbedding(6, 1, False, None, 100, group)
        split = {"split": "zigzag", "sp_size": size, "sp_rank": rank}
        batch = Collator(dataset, trainer="megatron-core", **split)(packs)
        (index,) = batch["token_index"]
        turned = rope_utils._apply_rotary_pos_emb_thd(
            tensor([1.0, 1, 1, 0, 0, 0]).expand(len(index), 1, 6),
            batch["packed_seq_params"]["cu_seqlens_q_padded"],
            rope(batch["position_ids"], [1, 1, 1]),
            cp_group=group,
        )
        torch.testing.assert_close(turned[:, 0], expected[index], rtol=0, atol=1e-4)


def test_megatron_must_say_who_takes_split_mrope_positions(shards):
    with pytest.warns(UserWarning, match='give trainer="megatron-bridge" or "megatron-core"'):
        Collator(PackedDataset(shards), trainer="megatron", split="zigzag", sp_size=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "zigzag", "sp_size": 4}, "pack again with --align 8,"),
        ({"split": "ring", "sp_size": 8}, "pack again with --align 8,"),
        ({"split": "ring", "sp_size": 3}, "--align 3 --seq-len 162"),
        ({"split": "zigzag", "sp_size": 8, "ulysses_size": 2}, "with --align 8,"),
        ({"split": "contiguous", "sp_size": 3}, "--align 3 --seq-len 162"),
        ({"split": "zigzag", "sp_size": 2, "tp_size": 16}, "--align 4 --seq-len 192"),
        ({"trainer": "megatron", "tp_size": 3}, "tp_size=3 needs .* --seq-len 162"),
        ({"trainer": "megatron", "split": "ring", "sp_size": 2}, 'takes split="zigzag"'),
        ({"trainer": "megatron-core", "split": "ring", "sp_size": 2}, 'takes split="zigzag"'),
        ({"trainer": "padded", "split": "ring"}, "takes no split"),
        ({"split": "zigzig"}, "did you mean 'zigzag'"),
        ({"sp_size": 2}, "need a split"),
        ({"split": "ring", "sp_size": 2, "sp_rank": 2}, "sp_rank=2"),
        ({"split": "ring", "sp_size": 4, "ulysses_size": 3}, "must divide"),
        ({"split": "contiguous", "sp_size": 4, "ulysses_size": 2}, "Ulysses alone"),
        ({"mean": "tokens"}, "did you mean 'token'"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_the_fix(options, message, shards):
    with pytest.raises(SettingsError, match=message):
        Collator(PackedDataset(shards), **options)
