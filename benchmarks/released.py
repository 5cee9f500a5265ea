"""Beside the first release: the compact store, and short text."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

from benchmarks.bench import Bench, row
from benchmarks.encode import QWEN
from benchmarks.measure import measure, size_of
from benchmarks.scale import MODEL, write_records

RELEASE = "2f39ccc"
BESIDE = "The first release"


def _commands(bench: Bench) -> list[tuple[object, ...]]:
    """How the release's command begins, and how this one's does."""
    if not (folder := bench.work / RELEASE).exists():
        line = "git", "archive", RELEASE, "mmprep"
        archive = subprocess.run(
            line, cwd=Path(__file__).parents[1], check=True, capture_output=True
        )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        measure("-m", "compileall", "-q", folder)
    run = f"import sys; sys.path[0] = {str(folder)!r}; from mmprep.cli.app import main; main()"
    return [("-c", run), ("-m", "mmprep")]


def compact(bench: Bench) -> None:
    corpus = bench.corpus("image", bench.corpora.photos(bench.count(12_000)))
    bench.show(QWEN, store="compact")
    flags = "-o", bench.out, "--model", bench.model(QWEN), "--store", "compact", "--strict"
    seconds = []
    for command in _commands(bench):
        samples = bench.work / "compact-samples"
        measure(*command, "ingest", corpus.records, "-o", samples)
        seconds.append(bench.timed(corpus.paths, *command, "encode", samples, *flags)[0].seconds)
        shutil.rmtree(samples)
    row("Images into the compact store", len(corpus.paths), BESIDE, *seconds)


def short(bench: Bench) -> None:
    """Each packs what it has encoded itself."""
    folder, count, seconds, sizes = bench.work / "short", bench.count(300_000), [], []
    for command in _commands(bench):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        measure(*command, "ingest", write_records(folder, count), "-o", folder / "samples")
        measure(*command, "encode", folder / "samples", *MODEL, "-o", encoded := folder / "encoded")
        line = "pack", encoded, "-o", bench.out, "--seq-len", 8192, "--shard-mb", 64
        files = list(encoded.rglob("*.*"))
        seconds.append(sorted(bench.timed(files, *command, *line)[0].seconds for _ in range(3))[1])
        sizes.append(size_of(encoded) / count)
    more = "{:,.0f} encoded bytes a sample against {:,.0f}".format(*sizes[::-1])
    row("`pack` of short text", count, BESIDE, *seconds, more)
    shutil.rmtree(folder)
