"""How full and how fair the packs are, what planning them costs, and how long ranks wait.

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
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa

from mmprep.format.encoded import index_name
from mmprep.format.manifest import MANIFEST, Counts, EncodeManifest, File, dump_manifest
from mmprep.format.model import ModelInfo
from mmprep.format.tables import dump_table
from mmprep.format.work import USUAL_SIZES
from mmprep.pack.binpack.best_fit import best_fit
from mmprep.pack.catalogue import Catalogue
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.pack.stage import PackStage
from mmprep.stream.balance import BalancedOrder, slowest, steps_to_sort
from mmprep.stream.order import EpochOrder

T = 8192
WINDOW = 1000
PART = 30_000
PACKS = 200_000
"""Those whose spread and waiting are measured."""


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


def short(random, count):
    """40% are captions of one small image."""
    items = (random.random(count) < 0.4).astype(int)
    text = np.where(items, random.integers(20, 60, count), random.lognormal(4.8, 0.7, count) + 20)
    return np.minimum(81 * items + text.astype(int), T), items, 81 * items


def in_random_order(lengths):
    """Each sample's row, if a row is closed once the next sample does not fit."""
    rows, row, used = [], 0, 0
    for length in lengths.tolist():
        row, used = (row + 1, length) if used + length > T else (row, used + length)
        rows.append(row)
    return np.array(rows)


def shares(row_of, lengths, sources):
    """Of each source in each row's tokens."""
    tokens = np.stack([np.bincount(row_of, lengths * (sources == s)) for s in np.unique(sources)])
    return tokens / tokens.sum(axis=0)


def spreads(row_of, lengths, sources, visual):
    """The standard deviation across rows of each source's share, the documents and the patches."""
    others = np.bincount(row_of).std(), np.bincount(row_of, visual).std()
    return np.append(shares(row_of, lengths, sources).std(axis=1), others)


CASES = [
    ("mixed", mixed, {}),
    ("mixed", mixed, {"align": 16}),
    ("mixed", mixed, {"patches_per_pack": 32768, "media_per_pack": 12, "documents_per_pack": 16}),
    ("mixed", mixed, {"validation": 0.01}),
    ("short", short, {}),
    ("uniform in T/5…T/2", long_videos, {}),
]


def source_of(lengths, items):
    """Text, one item and several; or else the shorter and the longer half."""
    return np.minimum(items, 2) if items.min() < items.max() else (lengths > 0.35 * T).astype(int)


def write_corpus(folder, draw, samples):
    """An encoded folder for each source. Also gives the fill of best fit over windows."""
    random, parts, tokens, rows = np.random.default_rng(0), defaultdict(list), 0, 0
    for first in range(0, samples, PART):
        lengths, items, _ = drawn = np.stack(draw(random, min(PART, samples - first)))
        if first < 200_000:
            for start in range(0, len(lengths), WINDOW):
                rows += best_fit(lengths[start : start + WINDOW], T).max() + 1
            tokens += lengths.sum()
        sources = source_of(lengths, items)
        for source in np.unique(sources):
            own = drawn[:, sources == source]
            parts[source].append(File(f"part-{len(parts[source]):06d}.tar", 0, 0, own.shape[1]))
            write_part(folder / str(source), parts[source][-1].name, first, *own, random)
    for source, files in parts.items():
        count = sum(file.count for file in files)
        manifest = EncodeManifest(
            version="",
            settings={},
            inputs={},
            reasons={},
            notes={},
            indexes=[],
            counts=Counts(count, count, 0),
            parts=files,
            model=ModelInfo("drawn", "", "", "", "", 0, 0, False, {}, {}),
        )
        (folder / str(source) / MANIFEST).write_bytes(dump_manifest(manifest))
    return tokens / rows / T


def write_part(folder, name, first, lengths, items, visual, random):
    heads = 4096 + 8 * lengths
    sizes = heads + 2352 * visual
    offsets = np.append(0, items.cumsum()).astype(np.int32)
    refs = np.frombuffer(random.bytes(16 * offsets[-1]).hex().encode(), "S32")
    columns = {
        "source": [f"{folder.name}.jsonl"] * len(lengths),
        "record": first + np.arange(len(lengths)),
        "group": pa.nulls(len(lengths), pa.string()),
        "length": lengths.astype(np.int32),
        "targets": ((lengths - visual) // 2).astype(np.int32),
        "media_items": items.astype(np.int32),
        "media_cost": 4 * visual,
        "vision_patches": 4 * visual,
        "media_refs": pa.ListArray.from_arrays(offsets, pa.array(refs).cast(pa.string())),
        "offset": sizes.cumsum() - sizes,
        "head_size": heads,
        "size": sizes,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).touch()
    (folder / index_name(name)).write_bytes(dump_table(pa.table(columns)))


def plan(folder, settings, report):
    """Prints the cells of one line of a table."""
    cpu = time.process_time()
    inputs = [Input.open(str(path)) for path in sorted(Path(folder).iterdir())]
    planned = PackStage(inputs, PackSettings(seq_len=T, **settings)).plan()
    cpu = time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    catalogue = Catalogue(inputs, PackSettings(seq_len=T))
    shards = planned.parts[: np.cumsum([s.count for s in planned.parts]).searchsorted(PACKS) + 1]
    documents = np.concatenate([shard.documents for shard in shards])
    sizes = np.concatenate([np.diff(shard.bounds) for shard in shards])
    row_of, sources = np.arange(len(sizes)).repeat(sizes), catalogue.owners[catalogue.places["tar"]]
    columns = catalogue.columns["length"], sources, catalogue.columns["media_cost"]
    packed = [column[documents] for column in columns]
    if report == "waiting":
        items = catalogue.columns["media_items"][documents]
        return waiting([shard.count for shard in shards], row_of, *packed, items)
    order = np.random.default_rng(0).permutation(documents)
    shuffled = [column[order] for column in columns]
    ratios = spreads(row_of, *packed) / spreads(in_random_order(shuffled[0]), *shuffled)
    figures = planned.facts["figures"]
    return print(
        f"{figures['fill']:.2%} | {figures['fill_bound']:.2%} | {ratios[:-2].max():.2f} | "
        f"{ratios[-2]:.2f} | {ratios[-1]:.2f} | {cpu:.1f} | {peak:.0f}"
    )


def waiting(counts, row_of, lengths, sources, patches, items):
    """For a 7B decoder and SigLIP, as `pack` counts their work."""
    decoder, tower = USUAL_SIZES.decoder, USUAL_SIZES.encoders["image"]
    lengths, pieces = lengths.astype(float), np.maximum(items, patches // 5120).clip(1)
    work = decoder.pair * lengths**2 / 2 + tower.position * patches.astype(float)
    work += tower.pair * patches.astype(float) ** 2 / pieces
    costs = (np.bincount(row_of, work) + float(decoder.position) * T).astype(np.float32)
    by_shard, firsts = np.split(costs, np.cumsum(counts)[:-1]), np.cumsum([0, *counts])
    mixture, documents = shares(row_of, lengths, sources), np.bincount(row_of)

    def packs(order):
        return np.array([firsts[s] + n for s, n in map(order.__getitem__, range(len(costs)))])

    def varying(order, size):
        """Of a source's share from step to step, for the one that varies most."""
        steps = mixture[:, order[: len(order) // size * size]].reshape(len(mixture), -1, size)
        return steps.mean(axis=2).std(axis=1).max()

    plain = packs(EpochOrder(counts, 0, 0))
    for size in (8, 64, 512):
        steps = steps_to_sort(by_shard, size)
        balanced = packs(BalancedOrder(by_shard, 0, 0, size, steps))
        tenths = np.array_split(balanced, 10)
        drift = np.ptp([mixture[:, some].mean(axis=1) for some in tenths], axis=0).max()
        length = np.ptp([documents[some].mean() for some in tenths]) / documents.mean()
        spread = (f"{varying(o, n):.1%}" for n in (size, 4 * size) for o in (plain, balanced))
        slow = (f"{slowest(costs[order], size):.3f}" for order in (plain, balanced))
        print(" | ".join([str(size), *slow, str(steps), *spread, f"{drift:.1%}", f"{length:.1%}"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--plan", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.plan:
        return plan(arguments.plan[0], json.loads(arguments.plan[1]), arguments.plan[2])

    def lines(draw, settings, report):
        line = "-m", "benchmarks.packing", "--plan", f"{scratch}/{draw.__name__}"
        command = [sys.executable, *line, json.dumps(settings), report]
        return subprocess.check_output(command, text=True).splitlines()

    print(f"{arguments.samples:,} samples, T = {T}\n")
    print("| Lengths | Settings | Windows | Fill | Bound | Shares | Documents | Patches | s | MB |")
    print("|---" * 10 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        windows = {}
        for name, draw, given in CASES:
            if name not in windows:
                fill = write_corpus(Path(scratch, draw.__name__), draw, arguments.samples)
                windows[name] = f"{fill:.2%}"
            for settings in (given, given | {"fair": False}):
                flags = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in settings.items())
                flags = flags.replace("--fair False", "--no-fair")
                (result,) = lines(draw, settings, "fill")
                print(
                    f"| {name} | {flags} | {windows[name] * (not flags)} | {result} |", flush=True
                )
        print(
            "\n| Lengths | Ranks | Slowest | Balanced | Steps sorted | A step's mixture | Balanced "
            "| Four steps' | Balanced | Drift of shares | Of lengths |\n" + "|---" * 11 + "|"
        )
        for name, draw in {name: draw for name, draw, _ in CASES}.items():
            for line in lines(draw, {}, "waiting"):
                print(f"| {name} | {line} |", flush=True)
    return None


if __name__ == "__main__":
    main()
