import subprocess
import sys
from dataclasses import is_dataclass
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from mmprep import Collator, PackedDataset, batch_loss
from mmprep.errors import SettingsError
from mmprep.format.layouts.base import from_host
from tests.support.drawn import IMAGE, random_pages, write_encoded
from tests.support.pipeline import chat, encoded, pack

MODES = [
    {},
    {"dummy_media": True, "mean": "sample"},
    {"trainer": "padded"},
    {"trainer": "megatron"},
    {"trainer": "megatron", "split": "zigzag", "sp_size": 2, "sp_rank": 1},
    {"split": "ring", "sp_size": 4, "sp_rank": 3, "ulysses_size": 2},
    {"split": "llama3", "sp_size": 2},
]


def test_documents_are_isolated_for_every_kind_of_attention(shards):
    dataset = PackedDataset(shards)
    batch = Collator(dataset)(dataset[0])
    restarts = (batch["position_ids"][0, 0] == 0).nonzero().flatten().tolist()
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [*restarts, 160]
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    assert batch["max_length_q"] == batch["max_length_k"] == batch["cu_seq_lens_q"].diff().max()
    assert batch["position_ids"].shape == (4, 1, 160)
    assert batch["use_cache"] is False
    assert "attention_mask" not in batch


@torch.no_grad()
def test_a_list_of_packs_is_one_long_row(shards, standin):
    dataset, model = PackedDataset(shards), standin("qwen2_5_vl").model
    collate = Collator(dataset)
    packs = next(iter(DataLoader(dataset, batch_size=5, collate_fn=list)))
    separate = torch.cat([model(**collate(one)).logits for one in packs], dim=1)
    joined = collate(packs)
    assert joined["cu_seq_lens_q"][-1] == 5 * 160
    assert (model(**joined).logits - separate).abs().max() < 1e-4


def test_a_narrow_type_is_the_rounded_float32_result(shards):
    dataset = PackedDataset(shards)
    wide = Collator(dataset)(list(dataset))
    narrow = Collator(dataset, dtype=torch.bfloat16)(list(dataset))
    assert torch.equal(narrow["pixel_values"], wide["pixel_values"].bfloat16())
    assert narrow["input_ids"].dtype == narrow["image_grid_thw"].dtype == torch.int64


def tensors(value):
    """All those within a batch."""
    if torch.is_tensor(value):
        return [value]
    inner = vars(value) if is_dataclass(value) else value
    return [t for v in inner.values() for t in tensors(v)] if isinstance(inner, dict) else []


@pytest.mark.parametrize("options", MODES)
def test_all_work_happens_on_the_device_and_none_reads_it_back(options, mixed_shards):
    """The meta device holds no values, so any synchronisation with it raises."""
    dataset = PackedDataset(mixed_shards)
    collate = Collator(dataset, device="meta", **options)
    for packs in (*dataset, list(dataset)):
        assert {value.device.type for value in tensors(collate(packs))} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", MODES)
def test_cuda_gives_what_the_cpu_gives_without_synchronising(options, mixed_shards):
    dataset = PackedDataset(mixed_shards)
    for one in DataLoader(dataset, batch_size=None, pin_memory=True):
        assert one.buffer.is_pinned()
        torch.cuda.set_sync_debug_mode("error")
        try:
            on_gpu = tensors(Collator(dataset, device="cuda", **options)(one))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(value.is_cuda for value in on_gpu)
        on_cpu = tensors(Collator(dataset, **options)(one))
        torch.testing.assert_close(on_gpu, on_cpu, check_device=False, rtol=0, atol=1e-5)


@torch.no_grad()
def test_padded_rows_dummies_and_both_means_agree_with_the_plain_row(mixed_shards, standin):
    dataset, model = PackedDataset(mixed_shards), standin("qwen2_5_vl").model
    text = next(one for one in dataset if not one.record.meta.media)
    for packs in ([text], list(dataset)[:3]):
        batch = Collator(dataset)(packs)
        output, labels = model(**batch), batch["labels"][0]
        each = [
            cross_entropy(output.logits[0, a : b - 1], labels[a + 1 : b])
            for a, b in pairwise(batch["cu_seq_lens_q"].tolist())
        ]
        assert Collator(dataset).count(packs) == (labels != -100).sum()
        assert Collator(dataset, mean="sample").count(packs) == len(each)
        for options in ({"trainer": "padded"}, {"dummy_media": True}):
            other = Collator(dataset, **options)(packs)
            torch.testing.assert_close(model(**other).loss, output.loss)
            other = Collator(dataset, mean="sample", **options)(packs)
            loss = batch_loss(model(**other).logits, other)
            torch.testing.assert_close(loss, torch.stack(each).mean())
        assert {"pixel_values", "pixel_values_videos"} <= other.keys()
        assert other["input_ids"].shape[1] % 8 == 0
    rows = Collator(dataset, trainer="padded")(text)["attention_mask"].sum(1)
    assert rows.tolist() == text.tokens("seqlens").tolist()


@torch.no_grad()
def test_qwen2_audio_takes_the_dummy_sound(standin, tmp_path):
    checkpoint = standin("qwen2_audio")
    pack(encoded(tmp_path, [chat("Hi", "Hello.")], checkpoint.path), tmp_path / "out", seq_len=64)
    dataset = PackedDataset(tmp_path / "out")
    plain, filled = (Collator(dataset, dummy_media=flag)(dataset[0]) for flag in (False, True))
    assert filled.keys() - plain.keys() == {"input_features", "feature_attention_mask"}
    torch.testing.assert_close(checkpoint.model(**filled).loss, checkpoint.model(**plain).loss)


def test_wrong_arguments_are_refused(shards):
    with pytest.raises(SettingsError, match="unknown trainer 'HF'"):
        Collator(PackedDataset(shards), trainer="HF")
    with pytest.raises(SettingsError, match="floating-point"):
        Collator(PackedDataset(shards), dtype=torch.int64)
    with pytest.raises(SettingsError, match="collate_fn=list"):
        Collator(PackedDataset(shards))({"input_ids": []})


@pytest.mark.slow
def test_streaming_needs_neither_transformers_nor_decoders(shards):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['transformers', 'tokenizers', 'av', "
        "'pyarrow', 'PIL']))\n"
        "from mmprep import Collator, PackedDataset\n"
        "dataset = PackedDataset('.'); print(Collator(dataset)(dataset[0])['labels'].shape[1])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=shards).strip() == b"160"


def test_small_tables_are_pinned_before_they_are_copied_to_a_gpu(monkeypatch):
    steps = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: steps.append("pin") or self)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, **how: steps.append(how))
    from_host([1, 2], torch.int64, torch.device("cuda"))
    assert steps == ["pin", {"non_blocking": True}]


@pytest.mark.parametrize("trainer", ["hf", "padded", "megatron"])
def test_expanding_collapsed_placeholders_gives_the_row_back(trainer, tmp_path):
    pages = write_encoded(tmp_path, random_pages(np.random.default_rng(0), 20, longest=9))
    pack(pages, tmp_path / "shards", seq_len=32, align=4)
    dataset, name = PackedDataset(tmp_path / "shards"), "tokens" * (trainer == "megatron")
    options = {"trainer": trainer, "dummy_media": True, "mean": "sample"}
    for packs in (*dataset, list(dataset)):
        whole, short = (Collator(dataset, collapse=on, **options)(packs) for on in (False, True))
        real = [b.get("attention_mask", b["position_ids"] >= 0).bool() for b in (whole, short)]
        ids = short[name or "input_ids"][real[1]]
        assert not ((ids[1:] == IMAGE) & (ids[:-1] == IMAGE)).any()
        counts = torch.ones_like(ids).masked_scatter(ids == IMAGE, short["placeholder_lengths"])
        assert torch.equal(ids.repeat_interleave(counts), whole[name or "input_ids"][real[0]])
        for key in ("labels", "loss_mask") if name else ("shift_labels", "loss_weights"):
            # A placeholder predicts what the last of its run did.
            assert torch.equal(short[key][real[1]], whole[key][real[0]][counts.cumsum(0) - 1])
        if trainer == "hf":
            counted = [n for size in short["cu_seq_lens_q"].diff() for n in range(size)]
            assert short["position_ids"][0].tolist() == counted
            ends = counts.cumsum(0)[short["cu_seq_lens_q"][1:] - 1]
            assert ends.tolist() == whole["cu_seq_lens_q"][1:].tolist()
        if name:
            assert str(short["packed_seq_params"]) == str(whole["packed_seq_params"])


def test_what_cannot_be_collapsed_or_divided_is_refused(corpus, shards, tmp_path):
    dataset = PackedDataset(shards)
    with pytest.raises(SettingsError, match="positions each placeholder"):
        Collator(dataset, collapse=True)
    with pytest.raises(SettingsError, match="remove split, or collapse"):
        Collator(dataset, collapse=True, split="ring", sp_size=2)
    with pytest.raises(SettingsError, match="remove tp_size"):
        Collator(dataset, trainer="padded", tp_size=2)
    pack(corpus, tmp_path, seq_len=160)
    with pytest.raises(SettingsError, match="another --align"):
        Collator(dataset, split="zigzag", sp_size=2)(list(PackedDataset(tmp_path)))
