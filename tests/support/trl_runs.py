"""One step of TRL's own trainers on padded records, and of ours on their packs.

Under torchrun, `-m tests.support.trl_runs MODEL SHARDS FOLDER` saves ours for DPO into the folder.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import trl
from transformers import AutoModelForImageTextToText, AutoProcessor

from mmprep import PackedDataset
from mmprep.trainers.trl import PackedDPOTrainer, PackedSFTTrainer
from tests.support.post_training import ONE_STEP, disturbed, for_datasets

PLAIN = ONE_STEP | {"bf16": False, "gradient_checkpointing": False}


def trainer_for(path, data, folder, pairs=False, peft_config=None, **settings):
    """`data` is a folder of shards, of which a step takes each pack by itself, or else records."""
    reference = AutoModelForImageTextToText.from_pretrained(path)
    model, packed = disturbed(reference), not isinstance(data, list)
    if packed:
        dataset = PackedDataset(data)
        batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(dataset)}
        batch["per_device_eval_batch_size"] = 1
    else:
        dataset = for_datasets(data)
        batch = {"per_device_train_batch_size": len(data), "remove_unused_columns": False}
        batch["pad_to_multiple_of"] = None
    config = (trl.DPOConfig if pairs else trl.SFTConfig)(str(folder), **PLAIN | batch | settings)
    kinds = (PackedSFTTrainer, PackedDPOTrainer) if packed else (trl.SFTTrainer, trl.DPOTrainer)
    return kinds[pairs](
        model,
        args=config,
        train_dataset=dataset,
        processing_class=AutoProcessor.from_pretrained(path),
        peft_config=peft_config,
        **{"ref_model": reference} if pairs and not peft_config else {},
    )


if __name__ == "__main__":
    from tests.support.post_training import one_step

    path, shards, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    trainer = trainer_for(path, shards, folder, pairs=True, ddp_backend="gloo")
    loss, grads, _ = one_step(trainer)
    evaluated = trainer.evaluate(PackedDataset(shards))["eval_loss"]
    if dist.get_rank() == 0:
        torch.save((loss, grads, evaluated), folder / "found.pt")
    dist.destroy_process_group()
