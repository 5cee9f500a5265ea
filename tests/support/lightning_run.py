"""Under torchrun: `-m tests.support.lightning_run SHARDS FOLDER` saves one step of the example."""

import runpy
import sys
from pathlib import Path

import lightning
import torch

from mmprep import PackedDataset
from mmprep.trainers.lightning import PackedDataModule
from tests.support.processes import EXAMPLES
from tests.support.ranks import load

if __name__ == "__main__":
    shards, folder, grads = sys.argv[1], Path(sys.argv[2]), []

    class Keep(lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            grads.extend(weight.grad.clone() for weight in module.parameters())

    tuning = runpy.run_path(str(EXAMPLES / "lightning_fit.py"))["FineTuning"]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_steps=1, callbacks=[Keep()], **quiet
    )
    trainer.fit(tuning(load(PackedDataset(shards)), 0), PackedDataModule(shards))
    if trainer.is_global_zero:
        torch.save((trainer.callback_metrics["loss"].item(), grads), folder / "found.pt")
