"""DPO with TRL on packed pairs, with LoRA. It prints the loss and the margin of each step.

    python examples/make_demo_data.py data
    mmprep ingest data/pairs.jsonl -o pairs/samples
    mmprep encode pairs/samples -o pairs/encoded --model HuggingFaceTB/SmolVLM-256M-Instruct \\
        --max-tiles 1
    mmprep pack pairs/encoded -o pairs/shards --seq-len 384
    python examples/dpo.py pairs/shards --output_dir run --max_steps 8 --learning_rate 2e-4

It needs `pip install peft 'mmprep[trl]'`. Further flags are those of `DPOConfig`, such as
`--use_cpu --bf16 false`. The same command resumes from the last checkpoint.
"""

import sys
from pathlib import Path

from peft import LoraConfig
from trl import DPOConfig, TrlParser

from mmprep import PackedDataset
from mmprep.trainers.trl import PackedDPOTrainer

DECODER_LAYERS = r".*(text_model|language_model)\..*_proj"


def main(shards: str, *flags: str) -> PackedDPOTrainer:
    defaults = "--per_device_train_batch_size 1 --per_device_eval_batch_size 1 --logging_steps 1"
    (args,) = TrlParser(DPOConfig).parse_args_into_dataclasses([*defaults.split(), *flags])
    dataset, held_out = PackedDataset(shards, seed=args.seed), None
    if dataset.manifest.validation:
        held_out = PackedDataset(shards, subset="validation")
    trainer = PackedDPOTrainer(
        dataset.manifest.model.name,  # With LoRA, the reference is the model without its adapters.
        args=args,
        train_dataset=dataset,
        eval_dataset=held_out,
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=DECODER_LAYERS),
    )
    trainer.train(resume_from_checkpoint=any(Path(args.output_dir).glob("checkpoint-*")))
    trainer.save_model()
    if held_out:
        trainer.log_metrics("eval", trainer.evaluate())
    return trainer


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
