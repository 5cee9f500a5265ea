"""An update beside a cold run, the space of shared images, and linked packs beside copies."""

import json
import shutil
import time
from pathlib import Path

from benchmarks.bench import Bench, row
from benchmarks.encode import QWEN
from benchmarks.measure import Cost, measure, size_of


def _run(bench: Bench, records: Path, *flags: str) -> Cost:
    """Of the three stages, with linked packs."""
    settings = {"model": str(bench.model(QWEN)), "seq_len": 8192, "media": "link"}
    datasets = {"photos": {"files": str(records)}}
    recipe = bench.work / "recipe.yaml"
    recipe.write_text(json.dumps(settings | {"output": str(bench.out), "datasets": datasets}))
    return measure("-m", "mmprep", "run", recipe, "--overwrite", *flags)


def update(bench: Bench) -> None:
    """Of the changes, a quarter each are new records, removed ones, answers and image files."""
    count = bench.count(20_000)
    changes, photos = max(count // 400, 1), bench.corpora.photos(count + count // 200 + 2)
    folder = bench.work / "changing"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    paths = [Path(shutil.copy(photo, folder)) for photo in photos[: count + changes]]
    lines = bench.corpora.annotate("image", paths).read_text().splitlines(keepends=True)
    records, kept = folder / "train.jsonl", lines[:count]

    def cold(lines: list[str]) -> Cost:
        shutil.rmtree(bench.out, ignore_errors=True)
        records.write_text("".join(lines))
        return _run(bench, records)

    start = min(cold(kept[:10]), cold(kept[:10])).seconds
    whole, idle = cold(kept), _run(bench, records)
    for number, place in enumerate(range(0, count, count // changes)[:changes]):
        shutil.copy(photos[-1 - number], paths[place])
        record = json.loads(kept[place + 1])
        record["messages"][-1]["content"] = "A mended answer."
        kept[place + 1], kept[place + 2] = json.dumps(record) + "\n", ""
        kept[place + 3] += lines[count + number]
    records.write_text("".join(kept))
    warm = _run(bench, records)
    more = (
        f"start-up of {start:.1f} s taken off; {idle.seconds:.1f} s with nothing changed; parent "
        f"{whole.parent_megabytes:.0f} MB cold, {warm.parent_megabytes:.0f} MB updating"
    )
    row("`run`, 1% changed", count, "A cold run", whole.seconds - start, warm.seconds - start, more)
    shutil.rmtree(folder)


def sharing(bench: Bench) -> None:
    import torch

    from mmprep import PackedDataset

    torch.set_num_threads(1)
    photos = bench.corpora.photos(bench.count(2000))
    five = bench.encode(bench.corpus("image", photos * 5), QWEN)
    one = bench.encode(bench.corpus("image", photos), QWEN)
    more = f"{five[1] / one[1]:.2f} times the space"
    title = "Five questions an image"
    row(title, 5 * len(photos), "One question", one[0].seconds, five[0].seconds, more)

    shards, seconds = {media: bench.work / media for media in ("copy", "link")}, {}
    for media, folder in shards.items():
        line = "pack", bench.out, "-o", folder, "--seq-len", 8192, "--media", media, "--overwrite"
        measure("-m", "mmprep", *line)
    for media, folder in [*shards.items()] * 4:
        dataset, started = PackedDataset(folder), time.perf_counter()
        for _ in dataset:
            pass
        seconds[media] = min(seconds.get(media, 1e9), time.perf_counter() - started)
    more = f"{size_of(shards['link']) / size_of(shards['copy']):.1%} of the space"
    row("Loading linked packs", len(photos), "Copied ones", seconds["copy"], seconds["link"], more)
    for folder in shards.values():
        shutil.rmtree(folder)
