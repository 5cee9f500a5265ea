"""Each stage's time and memory as the samples grow tenfold: `python -m benchmarks.scale [SAMPLES]`.

The samples are short, and one in a hundred has a small image, so that what is measured is the cost
of keeping account of them. A run of a few samples gives the start-up, which is taken off.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.measure import Cost, measure

MODEL = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--preset", "nemo-qwen2-vl"]
FEW = 100


def forget(folder: Path) -> None:
    """Drop its files from the page cache, which no large corpus fits into."""
    for path in [*folder.rglob("*.tar"), *folder.rglob("*.bin")]:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_records(folder: Path, samples: int) -> Path:
    Image.effect_noise((56, 56), 50).save(folder / "a.jpg")
    with open(folder / "train.jsonl", "w") as file:
        for number in range(samples):
            record = {
                "question": f"What follows {number}?",
                "answer": "One more. " * (number % 9 + 1),
            }
            file.write(json.dumps(record | ({} if number % 100 else {"image": "a.jpg"})) + "\n")
    return folder / "train.jsonl"


def run_stages(folder: Path, samples: int) -> dict[str, tuple[Cost, int]]:
    """By stage, its cost and the bytes that it wrote."""
    lines = {
        "ingest": [write_records(folder, samples)],
        "encode": [folder / "ingest", *MODEL],
        "pack": [folder / "encode", "--seq-len", 8192, "--shard-mb", 8],
    }
    results = {}
    for stage, line in lines.items():
        forget(folder)
        cost = measure("-m", "mmprep", stage, *line, "-o", folder / stage)
        manifest = json.loads((folder / stage / "manifest.json").read_text())
        assert manifest["counts"]["kept"] == samples
        results[stage] = cost, sum(f["size"] for f in manifest["parts"] + manifest["indexes"])
    return results


def main(most: int) -> None:
    runs = {}
    for samples in (FEW, most // 10, most):
        with tempfile.TemporaryDirectory() as folder:
            runs[samples] = run_stages(Path(folder), samples)
    print("| Stage | Samples | µs a sample | CPU µs | Bytes a sample | Parent, MB | All, MB |")
    print("|---|---|---|---|---|---|---|")
    for stage, (start, _) in runs.pop(FEW).items():
        for samples, results in runs.items():
            cost, size = results[stage]
            wall, cpu = cost.seconds - start.seconds, cost.cpu_seconds - start.cpu_seconds
            print(
                f"| {stage} | {samples:,} | {1e6 * wall / samples:.1f} | "
                f"{1e6 * cpu / samples:.1f} | {size / samples:,.0f} | "
                f"{cost.parent_megabytes:,.0f} | {cost.megabytes:,.0f} |"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
