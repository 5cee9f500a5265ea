"""A LoRA step of SmolVLM-256M from features and from pixels, and timed passes beside their costs.

    python -m benchmarks.frozen PHOTO [DEVICE]

Times are the process's CPU seconds, or on a GPU the wall's.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from mmprep import Collator, PackedDataset, api
from mmprep.format.shards import COST

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUIET = {"quiet": True, "engine": "in-process"}


def prepared(folder: Path, records: list[dict], **settings: object) -> Path:
    folder.mkdir()
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    api.ingest(folder / "data.jsonl", folder / "samples", **QUIET)
    api.encode(folder / "samples", folder / "encoded", model=MODEL, **settings, **QUIET)
    return folder / "encoded"


def packed(encoded: Path, seq_len: int, **settings: object) -> PackedDataset:
    api.pack(
        encoded, shards := encoded.with_suffix(".shards"), seq_len=seq_len, **settings, **QUIET
    )
    return PackedDataset(shards)


def now(device: str) -> float:
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def main(photo: str, device: str = "cpu") -> None:
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    adapters = r".*text_model.*\.[qv]_proj"
    model = get_peft_model(model, LoraConfig(target_modules=adapters, init_lora_weights=False))
    model.to(device)

    def step(dataset: PackedDataset) -> tuple[float, float, torch.Tensor]:
        dataset.check(model)
        model.zero_grad()
        started = now(device)
        (loss := model(**Collator(dataset, device=device)(dataset[0])).loss).backward()
        seconds = now(device) - started
        grads = [weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]
        return seconds, loss.item(), torch.cat(grads)

    with tempfile.TemporaryDirectory() as scratch:
        asked = {
            "image": str(Path(photo).resolve()),
            "question": "What is this?",
            "answer": "A photo.",
        }
        encoded = prepared(Path(scratch, "step"), [asked])
        seq_len = api.pack(encoded, Path(scratch, "rows"), seq_len=4096, **QUIET).tokens
        step(packed(prepared(Path(scratch, "warm"), [asked], max_tiles=1), 128))
        seconds, loss, grads = step(pixels := packed(encoded, seq_len))
        size = pixels.manifest.parts[0].size
        print(f"{seq_len} tokens. From pixels: {seconds:.1f} s, {size / 1e6:.1f} MB")
        for dtype in ("float32", "bfloat16"):
            folder = Path(scratch, dtype)
            api.precompute(encoded, folder, features=True, dtype=dtype, device=device, quiet=True)
            ours, our_loss, our_grads = step(dataset := packed(folder, seq_len))
            print(
                f"From {dtype} features: {ours:.1f} s, {seconds / ours:.1f} times as fast, "
                f"{dataset.manifest.parts[0].size / 1e6:.1f} MB; relative error of the loss "
                f"{abs(our_loss / loss - 1):.1e}, of the gradients "
                f"{(our_grads - grads).norm() / grads.norm():.1e}"
            )

        text = {"question": "What?", "answer": "A word. " * 100}
        records = [text, *({**asked, "image": [asked["image"]] * n} for n in (1, 2, 4))]
        rows = packed(prepared(Path(scratch, "costs"), records, max_tiles=1), 512, layout="rows")
        costs = np.concatenate(
            [np.fromfile(p, COST) for p in sorted(Path(rows.folder).glob("*.cost"))]
        )
        timed, collate = np.zeros(len(rows)), Collator(rows, trainer="padded", device=device)
        for row in rows:
            started = now(device)
            with torch.no_grad():
                model(**collate(row))
            timed[int(row.record.key)] = now(device) - started
        order = costs.argsort()
        print(
            "Forward passes, as shares of the dearest. Counted:",
            (costs / costs.max())[order].round(2),
        )
        print("Timed:", (timed / timed.max())[order].round(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
