"""Which batch a model gets, and which are refused."""

import json
import shutil
import warnings
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers as tf

from mmprep import Collator, PackedDataset, PackedTrainer, batch_loss
from mmprep.errors import SettingsError
from mmprep.models.isolation import batching_for
from mmprep.models.tried import tried
from tests.support import tiny
from tests.support.pipeline import chat, encoded, pack
from tests.support.sweep import Sweep, quiet_collator

pytestmark = pytest.mark.slow


def test_a_recurrent_model_gets_padded_rows_and_is_told_once(swept):
    (dataset,) = swept("lfm2").datasets
    with pytest.warns(
        UserWarning, match="padded rows.*carry one document.*model=.*causal-conv1d"
    ) as told:
        collate = Collator(dataset)
        batches = [collate(dataset[0]) for _ in range(2)]
    assert len(told) == 1 and not collate.packed
    assert batches[0]["attention_mask"].shape[0] == 2
    assert swept("lfm2").error() < 1e-3


def test_shards_that_do_not_say_are_batched_by_their_type(swept, tmp_path):
    shards = shutil.copytree(swept("lfm2").datasets[0].folder, tmp_path / "shards")
    manifest = json.loads((shards / "manifest.json").read_text())
    assert manifest["requires"] == ["batching"]
    del manifest["model"]["batching"], manifest["requires"]
    (shards / "manifest.json").write_text(json.dumps(manifest))
    assert not quiet_collator(PackedDataset(shards)).packed


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lfm2", {"split": "ring", "sp_size": 2}, "needs padded rows"),
        ("lfm2", {"tp_size": 2}, "needs padded rows"),
        ("gemma3", {"split": "zigzag", "sp_size": 2}, "attend to later ones"),
        ("paligemma", {"trainer": "megatron"}, "attend to later ones"),
        ("florence2", {"trainer": "megatron"}, "its decoder attends to all"),
    ],
)
def test_a_split_or_trainer_that_cannot_serve_the_model_is_refused(name, options, message, swept):
    with pytest.raises(SettingsError, match=message):
        Collator(swept(name).datasets[0], **options)


def test_check_refuses_a_kernel_that_takes_no_mask(swept):
    model = deepcopy(swept("gemma3").model)
    model.config.text_config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(SettingsError, match="flash_attention_2 cannot"):
        swept("gemma3").datasets[0].check(model)


def test_masks_follow_the_checkpoint_off_the_fast_path_too(swept, tmp_path):
    path = shutil.copytree(swept("gemma3").info.name, tmp_path / "model")
    config = json.loads((path / "config.json").read_text())
    config["text_config"]["sliding_window"] = 5
    (path / "config.json").write_text(json.dumps(config))
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 100}
    sweep = Sweep(path, tiny.load_model(path), tmp_path / "work", processor_arg=crops)
    sweep.oracle.options = crops
    assert (sweep.info.family, quiet_collator(sweep.datasets[0]).packed) == ("generic", True)
    assert max(len(item.spans) for items in sweep.items.values() for item in items) > 1
    assert sweep.error() < 1e-3


def test_masks_serve_eager_attention_too(swept):
    sweep = swept("gemma3")
    eager = deepcopy(sweep.model)
    eager.set_attn_implementation("eager")
    batch, _ = next(sweep.batches())
    torch.testing.assert_close(
        eager(**batch).logits, sweep.model(**batch).logits, rtol=0, atol=1e-4
    )


def test_shards_of_a_bare_tokenizer_are_not_packed_for_a_model_that_would_mix_them(swept, tmp_path):
    sweep = swept("lfm2")
    sweep.oracle.tokenizer.save_pretrained(tmp_path / "tokenizer")
    folder = encoded(tmp_path, [chat("q", "a"), chat("r", "b")], str(tmp_path / "tokenizer"))
    pack(folder, tmp_path / "shards", seq_len=128)
    dataset = PackedDataset(tmp_path / "shards")
    with pytest.raises(SettingsError, match=r"would be packed.*Give the collator model="):
        dataset.check(sweep.model)
    dataset.check(sweep.model, packed=False)
    assert Collator(dataset).packed and not quiet_collator(dataset, model=sweep.model).packed


@pytest.mark.parametrize(("name", "packs"), [("llava_next", True), ("bloom", False)])
def test_a_type_never_seen_is_padded_until_it_passes_a_trial(
    name, packs, swept, tmp_path, monkeypatch
):
    known = swept(name)
    monkeypatch.setenv("MMPREP_CACHE", "")
    monkeypatch.delitem(tried(), name)
    sweep = Sweep(known.info.name, known.model, tmp_path)
    with pytest.warns(UserWarning, match="not been shown.*model="):
        assert not Collator(sweep.datasets[0]).packed
    assert quiet_collator(sweep.datasets[0], model=known.model).packed == packs
    assert sweep.error() < 1e-3 and sweep.error(model=known.model) < 1e-3
    assert not known.model.training


def test_a_trial_finds_image_blocks_that_are_taken_from_another_document(
    swept, tmp_path, monkeypatch
):
    known = swept("gemma3")
    monkeypatch.setenv("MMPREP_CACHE", "")
    monkeypatch.delitem(tried(), "gemma3")
    monkeypatch.setattr("mmprep.models.detect.all_families", list)
    sweep = Sweep(known.info.name, known.model, tmp_path)
    assert not quiet_collator(sweep.datasets[0], model=known.model).packed


def test_kernels_that_go_by_seq_idx_allow_packing(swept, monkeypatch):
    """With a stand-in for causal-conv1d, which needs a GPU."""
    from transformers.models.lfm2 import modeling_lfm2

    def convolve(conv, states, cache, layer, seq_idx=None, **_):
        lengths = [states.shape[-1]] if seq_idx is None else seq_idx[0].bincount().tolist()
        return torch.cat(
            [conv(piece)[..., : piece.shape[-1]] for piece in states.split(lengths, -1)], -1
        )

    sweep = swept("lfm2")
    assert not quiet_collator(sweep.datasets[0], model=sweep.model).packed
    sweep.error()  # With the model's own convolution, for each document alone.
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_forward", convolve)
    assert Collator(sweep.datasets[0], model=sweep.model).packed
    assert sweep.error(model=sweep.model) < 1e-3


def test_the_decoder_within_a_type_decides_too():
    def obstacle(decoder):
        return batching_for(tf.LlavaConfig(text_config={"model_type": decoder})).obstacle

    assert [obstacle(name) for name in ("qwen2", "lfm2", "bloom")] == [None, "recurrent", "leaks"]


def test_llama_4_is_packed_only_in_rows_that_it_does_not_rescale(tmp_path):
    tiny.build("llama4_text", path := tmp_path / "model")
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"floor_scale": 64, "attn_scale": 1.0}))
    sweep = Sweep(path, tiny.load_model(path), tmp_path / "work")
    with pytest.warns(UserWarning, match="at most 63 tokens can be packed"):
        assert not Collator(sweep.datasets[0]).packed
    unlimited = batching_for(tf.LlamaConfig())
    assert sweep.error() < 1e-3 < sweep.error(unlimited)
    pack(sweep.folder, tmp_path / "short", seq_len=63)
    dataset = PackedDataset(tmp_path / "short")
    with pytest.raises(SettingsError, match="fewer packs at a time"):
        Collator(dataset)(list(dataset))


@pytest.mark.parametrize("name", ["lfm2_vl", "florence2", "gemma3"])
def test_the_trainer_and_batch_loss_give_the_mean_of_the_models_own_losses(name, swept, tmp_path):
    sweep, (dataset,) = swept(name), swept(name).datasets
    losses, counts = [], []
    for batch, documents in sweep.batches():
        for key, place in documents:
            inputs = {"labels": batch["labels"][place][None]} | sweep.inputs(key, batch, place)
            logits, labels = sweep.oracle.logits(inputs)[0], inputs["labels"][0]
            logits, labels = (logits, labels) if name == "florence2" else (logits[:-1], labels[1:])
            losses.append(torch.nn.functional.cross_entropy(logits, labels).item())
            counts.append(int((labels != -100).sum()))
    args = tf.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none", disable_tqdm=True)
    with warnings.catch_warnings(action="ignore"):
        found = PackedTrainer(deepcopy(sweep.model), args).evaluate(dataset)["eval_loss"]
    assert found == pytest.approx(np.dot(losses, counts) / sum(counts), rel=1e-4)
    batch = quiet_collator(dataset, mean="sample")(list(dataset))
    inputs = {
        k: v
        for k, v in batch.items()
        if k not in ("shift_labels", "loss_weights", "num_items_in_batch")
    }
    assert batch_loss(sweep.oracle.logits(inputs), batch).item() == pytest.approx(
        sum(losses) / len(losses), rel=1e-4
    )


def test_longrope_is_packed_only_while_no_neighbour_can_change_its_frequencies(tmp_path):
    tiny.build("llama", path := tmp_path / "model")
    config = json.loads((path / "config.json").read_text())
    factors = {"short_factor": [1.0], "long_factor": [8.0]}
    rope = {name: factor * (config["head_dim"] // 2) for name, factor in factors.items()}
    rope |= {"rope_type": "longrope", "original_max_position_embeddings": 64, "factor": 2.0}
    config["rope_parameters"] |= rope
    (path / "config.json").write_text(json.dumps(config))
    folder = encoded(tmp_path, [chat("q", "a"), chat("r", "b")], str(path))
    for length in (64, 65):
        pack(folder, tmp_path / str(length), seq_len=length)
    assert Collator(PackedDataset(tmp_path / "64")).packed
    with pytest.warns(UserWarning, match="--seq-len of at most 64"):
        assert not Collator(PackedDataset(tmp_path / "65")).packed
