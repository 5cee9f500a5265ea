"""Fine-tune with Lightning on packs. The same command resumes from the last checkpoint.

    python examples/lightning_fit.py SHARDS --output run --epochs 2 --devices 2

It needs `pip install 'mmprep[lightning]'`, and trains the vision-language model that the shards
were encoded for.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForImageTextToText

from mmprep import PackedDataset, batch_loss
from mmprep.trainers.lightning import PackedDataModule


class FineTuning(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module, rate: float) -> None:
        super().__init__()
        self.model, self.rate = model.train(), rate

    def summed_loss(self, batch: dict) -> torch.Tensor:
        if "labels" in batch:
            return self.model(**batch | {"num_items_in_batch": 1}).loss
        return batch_loss(self.model(**batch).logits, batch, 1)  # The shards have loss weights.

    def training_step(self, batch: dict, _: int) -> torch.Tensor:
        """The mean over the targets of all ranks, once DDP has averaged the gradients."""
        targets = torch.tensor(float(batch["num_items_in_batch"]), device=self.device)
        loss = self.summed_loss(batch) / self.trainer.strategy.reduce(targets, reduce_op="mean")
        self.log("loss", loss, prog_bar=True, sync_dist=True, batch_size=1)
        return loss

    def validation_step(self, batch: dict, _: int) -> None:
        targets = batch["num_items_in_batch"]
        loss = self.summed_loss(batch) / max(targets, 1)
        self.log("val_loss", loss, prog_bar=True, sync_dist=True, batch_size=targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate)


def main(*flags: str) -> lightning.Trainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("--output", type=Path, default=Path("run"))
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--save-every", type=int, default=500)
    args = parser.parse_args(flags or None)

    dataset = PackedDataset(args.shards)
    model = AutoModelForImageTextToText.from_pretrained(
        dataset.manifest.model.name, dtype=torch.float32
    )
    dataset.check(model)
    saving = ModelCheckpoint(
        args.output, "last", every_n_train_steps=args.save_every, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        max_epochs=args.epochs, devices=args.devices, callbacks=[saving], logger=False
    )
    last = args.output / "last.ckpt"
    data = PackedDataModule(args.shards, num_workers=1)
    trainer.fit(FineTuning(model, args.lr), data, ckpt_path=last if last.exists() else None)
    trainer.save_checkpoint(last)
    return trainer


if __name__ == "__main__":
    main()
