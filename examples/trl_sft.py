"""Fine-tune with TRL's SFT trainer on packs.

    python examples/trl_sft.py SHARDS --output_dir run
    torchrun --nproc-per-node 2 examples/trl_sft.py SHARDS --output_dir run --use_peft \\
        --lora_target_modules q_proj v_proj

It needs `pip install 'mmprep[trl]'`, and trains the model that the shards were encoded for.
Further flags are those of `SFTConfig`, and those of `ModelConfig` for LoRA.
"""

import sys

from trl import ModelConfig, SFTConfig, TrlParser, get_peft_config

from mmprep import PackedDataset
from mmprep.trainers.trl import PackedSFTTrainer


def main(shards: str, *flags: str) -> PackedSFTTrainer:
    defaults = ["--per_device_train_batch_size", "1", "--per_device_eval_batch_size", "1"]
    parser = TrlParser((SFTConfig, ModelConfig))
    args, options = parser.parse_args_into_dataclasses([*defaults, *flags])
    dataset, held_out = PackedDataset(shards, seed=args.seed), None
    if dataset.manifest.validation:
        held_out = PackedDataset(shards, subset="validation").by_source()
    trainer = PackedSFTTrainer(
        options.model_name_or_path or dataset.manifest.model.name,
        args=args,
        train_dataset=dataset,
        eval_dataset=held_out,
        peft_config=get_peft_config(options),
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    if held_out:
        trainer.log_metrics("eval", trainer.evaluate())
    return trainer


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
