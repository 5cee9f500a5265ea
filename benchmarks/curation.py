"""What measuring adds to `encode`, and what grouping ten million signatures takes.

python -m benchmarks.curation overhead|grouping [--data DIR] [--work DIR]
"""

import argparse
import os
import resource
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

# As in a worker. Idle threads spin, which would count as CPU time.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

import numpy as np

from benchmarks.corpora import Corpora
from mmprep.format.item_measures import PICTURE
from mmprep.pack.curate.neighbours import NeighbourSearch, components

_ROUNDS, _BANK, _BATCH = 7, 8192, 4096


def _unmeasured():
    stack = ExitStack()
    for target, stand_in in {
        "mmprep.encode.media.measuring": lambda media: nullcontext([None] * len(media)),
        "mmprep.encode.parts.SampleMeasures.of": lambda *_: None,
        "mmprep.encode.parts.dump_measures": lambda _: b"",
    }.items():
        stack.enter_context(patch(target, stand_in))
    return stack


def overhead(data: Path, work: Path) -> None:
    """CPU time of runs with and without, in turn, in one process that has started up already."""
    from benchmarks.checkpoints import build
    from mmprep.api import ingest
    from mmprep.encode.settings import EncodeSettings
    from mmprep.encode.stage import EncodeStage, load_encoder
    from mmprep.jobs.options import RunOptions
    from mmprep.jobs.run import run_stage

    made, options = Corpora(data, work), RunOptions(workers=1, engine="in-process")
    options = options.replace(overwrite=True, reuse=False)
    clips = sorted(data.glob("llama-factory/*/*.mp4")) + sorted(data.glob("qwen-vl/**/*.mp4"))[:1]
    for title, kind, paths, family, budgets in (
        ("Images, Qwen2.5-VL", "image", made.photos(300), "qwen2_5_vl", {}),
        ("Images, SmolVLM", "image", made.photos(300)[:40], "idefics3", {}),
        ("Clips, 2 frames a second", "video", clips, "qwen2_5_vl", {}),
        ("Clips, 4 frames", "video", clips, "qwen2_5_vl", {"max_frames": 4}),
        ("Speech, WAV", "audio", made.sounds(200, "wav"), "flamingo", {}),
        ("Speech, FLAC", "audio", made.sounds(80, "flac"), "flamingo", {}),
        ("Text", "text", [None] * 2000, "text", {}),
    ):
        if not (model := work / "models" / family).exists():
            build(family, str(model))
        ingest(made.annotate(kind, paths), work / "samples", overwrite=True, quiet=True, workers=1)
        settings = EncodeSettings(model=str(model), **budgets)
        encoder, seconds = load_encoder(settings), []
        for number in range(2 * _ROUNDS):
            stage = EncodeStage(str(work / "samples"), settings, encoder)
            with _unmeasured() if number % 2 else nullcontext():
                start = time.process_time()
                run_stage(stage, str(work / "encoded"), options)
                seconds.append(time.process_time() - start)
        ratios, least = np.divide(seconds[::2], seconds[1::2]) - 1, min(seconds[1::2])
        print(
            f"{title}: {1000 * least / len(paths):.2f} ms a sample, {np.median(ratios):+.1%} in "
            f"the median pair of runs, {min(seconds[::2]) / least - 1:+.1%} between the quickest",
            flush=True,
        )


def _bank(data: Path) -> np.ndarray:
    """Signatures of pieces of real photos, at half their levels. Two of them make an item."""
    from PIL import Image

    from mmprep.media.signatures import picture_signature

    photos = [Image.open(path).convert("RGB") for path in sorted(data.rglob("*.jpg"))]
    photos = [np.asarray(photo.resize((256, 256))) for photo in photos]
    random, rows = np.random.default_rng(0), []
    for _ in range(_BANK):
        photo, (y, x) = photos[random.integers(len(photos))], random.integers(0, 160, 2)
        piece = np.rot90(photo[y : y + 96, x : x + 96], random.integers(4))
        rows.append(np.frombuffer(picture_signature(piece)[0], np.uint8) // 2)
    return np.array(rows)


def grouping(data: Path, count: int) -> None:
    """A tenth of the items are one blank image, and another tenth are near copies of others."""
    bank, random = _bank(data), np.random.default_rng(0)
    noise = random.integers(0, 2, (_BANK, PICTURE), np.uint8)
    codes = random.integers(0, _BANK**2, count, np.int32)
    originals = random.integers(0, count // 10, count // 10) * 10 + 2
    codes[1::10] = codes[originals]

    def read(items):
        for start in range(0, len(items), _BATCH):
            own = items[start : start + _BATCH]
            rows = bank[codes[own] % _BANK] + bank[codes[own] // _BANK]
            rows[own % 10 == 1] += noise[own[own % 10 == 1] % _BANK]
            rows[own % 10 == 0] = 0
            yield rows

    start, wall = time.process_time(), time.monotonic()
    items, durations = np.arange(count, dtype=np.int32), np.full(count, np.nan, np.float32)
    labels = components(count, *NeighbourSearch("image", durations, items, read).among(1)[:2])
    print(
        f"{count:,} signatures: {time.process_time() - start:.0f} CPU s, "
        f"{time.monotonic() - wall:.0f} s, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB at most; "
        f"{np.mean(labels[1::10] == labels[originals]):.3%} of the copies found, "
        f"the blank ones in {len(np.unique(labels[::10]))} group(s)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["overhead", "grouping"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--work", type=Path, default=Path("out/curation"))
    parser.add_argument("--count", type=int, default=10_000_000)
    given = parser.parse_args()
    if given.what == "overhead":
        overhead(given.data.resolve(), given.work.resolve())
    else:
        grouping(given.data, given.count)
