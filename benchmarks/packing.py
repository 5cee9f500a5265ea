"""How full the packs are, and what planning them costs.

    python -m benchmarks.packing [--samples 10000000]

Each corpus is a folder of real index files with drawn lengths. Planning reads nothing else, so the
tars are empty. The plan is that of `mmprep pack`, timed in a process of its own.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from mmprep.format.encoded import index_name
from mmprep.format.manifest import MANIFEST, Counts, EncodeManifest, File, dump_manifest
from mmprep.format.model import ModelInfo
from mmprep.format.tables import dump_table
from mmprep.pack.binpack.best_fit import best_fit
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.pack.stage import PackStage

T = 8192
WINDOW = 1000
PART = 10_000


def mixed(random, count):
    """Lengths and visual tokens: 30% text, 55% one image, 10% several, 5% video."""
    kind = random.choice(4, count, p=[0.3, 0.55, 0.1, 0.05])
    items = np.choose(kind, [0, 1, random.integers(2, 7, count), 1])
    each = np.where(kind == 3, random.integers(1500, 7000, count), random.integers(64, 1280, count))
    visual = np.minimum(items * each, T - 64)
    text = random.lognormal(5.3, 1, count).astype(int) + 20
    return np.minimum(visual + text, T), items, visual


def long_videos(random, count):
    lengths = random.integers(T // 5, T // 2 + 1, count)
    return lengths, np.ones(count, int), lengths - 100


CASES = [
    ("mixed", mixed, {}),
    ("mixed", mixed, {"align": 16}),
    ("mixed", mixed, {"patches_per_pack": 32768, "media_per_pack": 12, "documents_per_pack": 16}),
    ("mixed", mixed, {"validation": 0.01}),
    ("uniform in T/5…T/2", long_videos, {}),
]


def write_corpus(folder, draw, samples):
    """Also gives the fill of best fit over windows of the first 200,000 samples."""
    random, parts, tokens, rows = np.random.default_rng(0), [], 0, 0
    for first in range(0, samples, PART):
        lengths, items, visual = draw(random, min(PART, samples - first))
        if first < 200_000:
            for start in range(0, len(lengths), WINDOW):
                rows += best_fit(lengths[start : start + WINDOW], T).max() + 1
            tokens += lengths.sum()
        heads = 4096 + 8 * lengths
        sizes = heads + 2352 * visual
        offsets = np.append(0, items.cumsum()).astype(np.int32)
        refs = np.frombuffer(random.bytes(16 * offsets[-1]).hex().encode(), "S32")
        columns = {
            "source": ["data.jsonl"] * len(lengths),
            "record": first + np.arange(len(lengths)),
            "group": pa.nulls(len(lengths), pa.string()),
            "length": lengths.astype(np.int32),
            "targets": ((lengths - visual) // 2).astype(np.int32),
            "media_items": items.astype(np.int32),
            "vision_patches": 4 * visual,
            "media_refs": pa.ListArray.from_arrays(offsets, pa.array(refs).cast(pa.string())),
            "offset": sizes.cumsum() - sizes,
            "head_size": heads,
            "size": sizes,
        }
        parts.append(File(f"part-{len(parts):06d}.tar", 0, 0, len(lengths)))
        (folder / parts[-1].name).touch()
        (folder / index_name(parts[-1].name)).write_bytes(dump_table(pa.table(columns)))
    manifest = EncodeManifest(
        version="",
        settings={},
        inputs={},
        reasons={},
        notes={},
        indexes=[],
        counts=Counts(samples, samples, 0),
        parts=parts,
        model=ModelInfo("drawn", "", "", "", "", 0, 0, False, {}, {}),
    )
    (folder / MANIFEST).write_bytes(dump_manifest(manifest))
    return tokens / rows / T


def plan(folder, settings):
    wall, cpu = time.perf_counter(), time.process_time()
    facts = PackStage([Input.open(folder)], PackSettings(seq_len=T, **settings)).plan().facts
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    fill, bound = facts["figures"]["fill"], facts["figures"]["fill_bound"]
    print(f"{fill:.2%} | {bound:.2%} | {wall:.1f} | {cpu:.1f} | {peak:.0f}")


def main():
    parser = argparse.ArgumentParser(description="Measure the fill and the cost of planning.")
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--plan", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.plan:
        return plan(arguments.plan[0], json.loads(arguments.plan[1]))
    print(f"{arguments.samples:,} samples, T = {T}\n")
    print("| Lengths | Settings | Windows | Fill | Bound | Wall s | CPU s | Peak MB |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        windows = {}
        for name, draw, settings in CASES:
            folder = Path(scratch) / draw.__name__
            if name not in windows:
                folder.mkdir()
                windows[name] = f"{write_corpus(folder, draw, arguments.samples):.2%}"
            line = [
                sys.executable,
                "-m",
                "benchmarks.packing",
                "--plan",
                folder,
                json.dumps(settings),
            ]
            result = subprocess.check_output(line, text=True).strip()
            flags = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in settings.items())
            print(f"| {name} | {flags} | {'' if flags else windows[name]} | {result} |", flush=True)
    return None


if __name__ == "__main__":
    main()
