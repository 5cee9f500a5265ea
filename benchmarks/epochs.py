"""One epoch of batches: `python -m benchmarks.epochs swift|mmprep MODEL DATA OUTPUT WORKERS`.

Both end in the model's pixels on the CPU, and print their images and the seconds of the loop alone.
"""

import os
import sys
import time

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}

from torch.utils.data import DataLoader


def swift(model: str, records: str, out: str, workers: int):
    """As `swift sft` does by default: it decodes each image once an epoch, and packs nothing."""
    os.environ |= {"MODELSCOPE_CACHE": out, "HF_DATASETS_CACHE": out}
    os.environ["MAX_PIXELS"] = str(1280 * 28 * 28)  # The checkpoint's own.
    from swift.pipelines import SwiftSft
    from swift.template.templates.qwen import Qwen2VLTemplate

    flags = """--model_type qwen2_5_vl --template qwen2_5_vl --use_hf true --check_model false
    --report_to none --use_cpu true --torch_dtype float32 --bf16 false --fp16 false
    --max_length 4096 --strict true""".split()  # noqa: SIM905
    given = "--model", model, "--dataset", records, "--output_dir", out
    sft = SwiftSft([*flags, *given, "--dataset_num_proc", str(workers)])
    Qwen2VLTemplate.image_token_id = sft.model.config.image_token_id  # A stand-in has its own.
    dataset, _ = sft._prepare_dataset()
    return DataLoader(dataset, 6, True, num_workers=workers, collate_fn=sft.template.data_collator)


def mmprep(model: str, shards: str, out: str, workers: int):
    """The collator is meant for the GPU. Here it runs on the CPU, in the main process."""
    from mmprep import Collator, PackedDataset

    dataset = PackedDataset(shards)
    return map(Collator(dataset), DataLoader(dataset, None, num_workers=workers))


if __name__ == "__main__":
    tool, model, data, output, workers = sys.argv[1:]
    loader = {"swift": swift, "mmprep": mmprep}[tool](model, data, output, int(workers))
    started = time.perf_counter()
    images = sum(len(batch["image_grid_thw"]) for batch in loader)
    print(images, time.perf_counter() - started)
