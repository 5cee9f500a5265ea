"""`SplitModel` in one process. test_parallel.py has the real process groups."""

import copy

import pytest
import torch
import transformers

from mmprep import Collator, PackedDataset, SplitModel
from mmprep.errors import SettingsError
from tests.support.drawn import page, write_encoded
from tests.support.pipeline import pack

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.5}
ENDINGS = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.3},
}


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    """Of 19 targets, with ids below 50: for the stock model, and for `SplitModel`."""
    folder = tmp_path_factory.mktemp("words")
    pack(write_encoded(folder / "in", [page(12), page(7)]), folder / "out", seq_len=32)
    dataset = PackedDataset(folder / "out")
    whole, split = (Collator(dataset, split=s)(dataset[0]) for s in (None, "contiguous"))
    split["media_routes"], _ = {}, split.pop("pixel_values")
    for batch, labels in ((whole, "labels"), (split, "shift_labels")):
        batch["input_ids"] %= 50
        batch[labels] = batch[labels].where(batch[labels] < 0, batch[labels] % 50)
    return whole, split


def small(model_type):
    torch.manual_seed(0)
    ids = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **SMALL, **ids, **ENDINGS[model_type])
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("model_type", ENDINGS)
@pytest.mark.parametrize("chunks", [4, 40])
def test_the_chunked_loss_is_the_models_own(model_type, chunks, batches):
    (whole, split), model, rows = batches, small(model_type), []
    expected = model(**whole).loss
    model.lm_head.register_forward_hook(lambda _, __, out: rows.append(out.numel() // 50))
    found = SplitModel(model, loss_chunks=chunks)(**split)
    torch.testing.assert_close(found.loss, expected)
    gradients = [torch.autograd.grad(loss, model.parameters()) for loss in (found.loss, expected)]
    torch.testing.assert_close(*gradients)
    assert max(rows) == -(-19 // chunks)
    assert torch.equal(found.token_losses > 0, split["shift_labels"] >= 0)


def test_logits_that_are_changed_in_another_way_are_refused(batches):
    def forbid_a_token(_, __, output):
        output.logits[..., 7] = -1e9

    (model := small("llama")).register_forward_hook(forbid_a_token)
    with pytest.raises(SettingsError, match="remove loss_chunks"):
        SplitModel(model, loss_chunks=2)(**batches[1])


def test_a_model_that_would_swallow_the_features_is_refused(shards, standin, monkeypatch):
    """As all do before transformers 5.18."""
    model, dataset = copy.deepcopy(standin("qwen2_5_vl").model), PackedDataset(shards)
    for kind in (type(model), type(model.model)):
        monkeypatch.setattr(kind, "forward", lambda self, input_ids=None, **kwargs: None)
    with pytest.raises(SettingsError, match=r"transformers 5\.18"):
        SplitModel(model)(**Collator(dataset, split="contiguous")(dataset[0]))


def test_wrong_arguments_are_refused():
    with pytest.raises(SettingsError, match="did you mean 'ring-flash-attn'"):
        SplitModel(small("llama"), kernel="ring_flash_attn")
    with pytest.raises(SettingsError, match="at least 1"):
        SplitModel(small("llama"), loss_chunks=0)
