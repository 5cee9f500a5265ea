"""The transformers Trainer, under torchrun with two processes."""

import inspect
import json
import re
import runpy
import sys
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainingArguments

from mmprep import PackedDataset, PackedTrainer
from mmprep.errors import SettingsError
from mmprep.pack.mixture import Input
from tests.support.media import write_image
from tests.support.pipeline import chat, encoded, pack
from tests.support.processes import EXAMPLES, torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def uneven(mixed):
    """Too few packs for the last step."""
    assert pack(mixed, mixed.parent / "uneven", seq_len=144, validation=0.25, seed=8).packs == 7
    return mixed.parent / "uneven"


@pytest.fixture(scope="module")
def found(uneven, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    torchrun(2, "-m", "tests.support.trainer_runs", uneven, folder)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.long
def test_a_stopped_run_resumes_with_the_remaining_packs_once(found, uneven):
    dataset, order = PackedDataset(uneven, seed=42), []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        order.append([pack.record.meta.documents[0].id for pack in dataset])
    for rank, (whole, first, rest) in enumerate(found["seen"]):
        assert first
        assert rest
        assert first + rest == whole == order[0][rank::2] + order[1][rank::2]
    assert found["drift"] < 1e-6


@pytest.mark.long
def test_accumulated_steps_give_the_gradient_of_one_batch(found):
    assert found["step"]["loss"] < 1e-5
    assert found["step"]["gradient"] < 1e-4


@pytest.mark.parametrize("subset", ["train", "validation"])
@pytest.mark.long
def test_evaluation_gives_the_mean_over_all_targets(subset, found):
    loss, expected = found[subset]
    assert loss == pytest.approx(expected, rel=1e-5)


def test_a_dataset_that_is_dealt_out_already_is_refused(shards, standin, tmp_path):
    args = TrainingArguments(str(tmp_path), use_cpu=True, report_to="none")
    dataset, model = PackedDataset(shards, world_size=2), deepcopy(standin("qwen2_5_vl").model)
    with pytest.raises(SettingsError, match="without rank or world_size"):
        PackedTrainer(model, args, train_dataset=dataset).get_train_dataloader()


@pytest.fixture
def trainer_of(uneven, standin, tmp_path):
    model = deepcopy(standin("qwen2_5_vl").model)

    def make(dataset=None, **arguments):
        arguments = {"per_device_train_batch_size": 1, "max_steps": 1, **arguments}
        args = TrainingArguments(str(tmp_path), use_cpu=True, report_to="none", **arguments)
        held_out = PackedDataset(uneven, subset="validation")
        dataset = dataset or PackedDataset(uneven)
        return PackedTrainer(model, args, train_dataset=dataset, eval_dataset=held_out)

    return make


def test_a_checkpoint_is_refused_where_its_steps_would_mean_other_packs(trainer_of, uneven, shards):
    trainer_of().train()
    changed = {
        "packs per step 1, not 2": trainer_of(gradient_accumulation_steps=2),
        "seed 0, not 1": trainer_of(PackedDataset(uneven, seed=1)),
        "subset train, not train .once.": trainer_of(PackedDataset(uneven, once=True)),
        "trained with shards": trainer_of(PackedDataset(shards)),
    }
    for message, trainer in changed.items():
        with pytest.raises(SettingsError, match=message):
            trainer.train(resume_from_checkpoint=True)
    with pytest.raises(SettingsError, match="remove media=False"):
        trainer_of(PackedDataset(uneven, media=False)).train()


def test_evaluation_reads_all_of_the_dataset_that_it_is_given(trainer_of, uneven):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = trainer_of(per_device_eval_batch_size=4, dataloader_drop_last=True, **workers)
    trainer.get_eval_dataloader()
    batches = trainer.get_eval_dataloader(dataset := PackedDataset(uneven))
    assert sum((batch["labels"] != -100).sum() for batch in batches) == dataset.manifest.targets


def test_a_batch_survives_the_pin_memory_of_older_torch(trainer_of):
    """Before 2.10, it made a list of each tuple."""
    trainer = trainer_of()
    batch = next(iter(trainer.get_train_dataloader()))
    pinned = {name: list(v) if isinstance(v, tuple) else v for name, v in batch.items()}
    assert "position_ids" in trainer._prepare_inputs(pinned)


def test_another_tokenizer_of_the_same_size_is_refused(shards, standin, tmp_path):
    own, args = standin("qwen2_5_vl"), TrainingArguments(str(tmp_path), use_cpu=True)
    ids = own.tokenizer.get_vocab()
    swapped = SimpleNamespace(get_vocab=lambda: ids | {"a": ids["b"], "b": ids["a"]})
    given = {"model": deepcopy(own.model), "args": args, "train_dataset": PackedDataset(shards)}
    PackedTrainer(**given, processing_class=own.processor.image_processor)
    with pytest.raises(SettingsError, match="this tokenizer"):
        PackedTrainer(**given, processing_class=swapped)


def test_without_accelerate_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(ImportError, match=r"mmprep\[trainer\]"):
        runpy.run_path(inspect.getfile(PackedTrainer))


@pytest.mark.long
def test_the_example_tunes_adapters_alone_and_answers_for_each_source(standin, tmp_path, capsys):
    own, image = standin("idefics3"), write_image(tmp_path / "a.png", 60, 60)
    records = [chat([("image", image), "Colour?"], "<red>.", id="x"), chat("2+2?", "4", id="y")]
    samples = encoded(tmp_path, records, own.path, max_tiles=1, add_token=["<red>"])
    inputs = [samples, Input.open(str(samples), name="again", held_out=True)]
    pack(inputs, tmp_path / "shards", seq_len=112, overlap="keep")
    flags = "--use_cpu --max_steps 3 --learning_rate 0.01 --eval_on_start --max_new_tokens 2"
    main = runpy.run_path(str(EXAMPLES / "finetune.py"))["main"]
    trainer = main(str(tmp_path / "shards"), "--output_dir", str(tmp_path / "run"), *flags.split())
    log = trainer.state.log_history
    before, after = (entry["eval_again_loss"] for entry in log if "eval_again_loss" in entry)
    assert after < before - 0.1
    assert re.search(r"again x: .*, expected '<red>\.'", capsys.readouterr().out)
    assert (tmp_path / "run" / "adapter_model.safetensors").exists()
    tuned = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    rows = {name.split(".token_adapter")[0].split(".")[-1] for name in tuned if "lora" not in name}
    assert rows == {"embed_tokens", "lm_head"}
    merged = trainer.model.merge_and_unload()
    assert torch.equal(merged.lm_head.weight[:-1], own.model.lm_head.weight)
