"""The Lightning data module: its order over epochs, resuming, and the example's gradients."""

import runpy

import pytest
import torch

from mmprep import PackedDataset
from mmprep.errors import SettingsError
from tests.support.pipeline import encoded, pack
from tests.support.post_training import completions, for_datasets
from tests.support.processes import EXAMPLES, torchrun
from tests.support.ranks import errors, gradients, load

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]


def fit(shards, folder, resume=None, saving=None, **options):
    """The first ids of each step, and of each step of validation."""
    import lightning

    from mmprep.trainers.lightning import PackedDataModule

    seen, validated = [], []

    class Watch(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, _):
            seen.append((self.current_epoch, batch["input_ids"].tolist()))
            return self.weight * 1

        def validation_step(self, batch, _):
            validated.append(batch["num_items_in_batch"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    keep = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, **saving or {}
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=[keep],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(Watch(), PackedDataModule(shards, **{"batch_size": 2, **options}), ckpt_path=resume)
    return seen, validated


@pytest.mark.parametrize(
    "saving", [{"every_n_train_steps": 1}, {}, {"save_on_train_epoch_end": False}]
)
@pytest.mark.parametrize("validation", [0, 0.25])
def test_every_checkpoint_resumes_with_the_remaining_packs(saving, validation, mixed, tmp_path):
    manifest = pack(
        mixed, shards := tmp_path / "shards", seq_len=128, validation=validation, seed=8
    )
    whole, validated = fit(shards, tmp_path / "whole", saving=saving, seed=3)
    dataset, expected = PackedDataset(shards, seed=3), []
    for epoch in range(3):
        dataset.set_epoch(epoch)
        ids = torch.stack([pack.tokens("input_ids") for pack in dataset])
        expected += [(epoch, step.reshape(1, -1).tolist()) for step in ids.split(2)]
    assert whole == expected
    assert sum(validated) == (3 * manifest.validation.targets if validation else 0)
    checkpoints = list((tmp_path / "whole").glob("*.ckpt"))
    assert len(checkpoints) >= 3 or not validation
    for path in checkpoints:
        rest, _ = fit(shards, tmp_path / "rest", path, saving, seed=3)
        assert rest == whole[int(path.stem.removeprefix("step=")) :], path.name


def test_a_checkpoint_is_refused_where_its_steps_would_mean_other_packs(mixed_shards, tmp_path):
    fit(mixed_shards, tmp_path, saving={"every_n_train_steps": 1}, num_workers=1)
    for message, options in {
        "seed 0, not 1": {"seed": 1},
        "step 2, not 3": {"batch_size": 3},
        "balance 1, not 2": {"balance": 2},
    }.items():
        with pytest.raises(SettingsError, match=message):
            fit(mixed_shards, tmp_path, tmp_path / "step=1.ckpt", **options)


def test_two_ranks_get_the_gradient_of_the_padded_records(standin, tmp_path):
    import trl

    own, records = standin("qwen2_5_vl"), completions(tmp_path)
    samples = encoded(tmp_path, records, own.path, targets="with-newline")
    assert pack(samples, tmp_path / "shards", seq_len=160).packs == 2
    torchrun(2, "-m", "tests.support.lightning_run", tmp_path / "shards", tmp_path)
    collate = trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(
        own.processor, completion_only_loss=True
    )
    model = load(PackedDataset(tmp_path / "shards"))
    loss = model(**collate(list(for_datasets(records)))).loss
    loss.backward()
    found = errors(*torch.load(tmp_path / "found.pt"), (loss.item(), gradients(model)))
    assert found["loss"] < 1e-5
    assert found["gradient"] < 1e-4


def test_the_example_goes_on_where_it_stopped(mixed_shards, tmp_path):
    main = runpy.run_path(str(EXAMPLES / "lightning_fit.py"))["main"]
    flags, steps = [str(mixed_shards), "--output", str(tmp_path)], len(PackedDataset(mixed_shards))
    first = main(*flags, "--lr", "0.01")
    second = main(*flags, "--lr", "0.01", "--epochs", "2")
    assert (first.global_step, second.global_step) == (steps, 2 * steps)
    assert second.callback_metrics["val_loss"] < first.callback_metrics["val_loss"]
