"""`pack` beside `cp`, the start-up of small jobs, and what samples take on disk and in memory."""

import shutil
from statistics import median

from benchmarks.bench import Bench, row
from benchmarks.encode import FLAMINGO, QWEN, SMOLVLM
from benchmarks.measure import measure

ROUNDS = 5


def pack(bench: Bench) -> None:
    corpus = bench.corpus("image", bench.corpora.photos(bench.count(6000)))
    size, encoded = bench.encode(corpus, QWEN)[1], bench.work / "encoded"
    shutil.rmtree(encoded, ignore_errors=True)
    files = list(bench.out.rename(encoded).rglob("*.*"))
    line, ours, theirs = ("pack", encoded, "-o", bench.out, "--seq-len", 8192), [], []
    for _ in range(3):
        ours.append(bench.timed(files, "-m", "mmprep", *line)[0].seconds)
        copy = "-r", "--reflink=never", encoded, bench.out
        theirs.append(bench.timed(files, *copy, program="cp")[0].seconds)
    row("Pack", len(corpus.paths), "`cp`", median(theirs), median(ours), f"{size / 1e9:.1f} GB")
    shutil.rmtree(encoded)


def small(bench: Bench) -> None:
    texts = bench.work / "texts"
    shutil.rmtree(texts, ignore_errors=True)
    bench.corpus("text", [None] * 10).samples.rename(texts)
    bench.show("text")
    corpus = bench.corpus("image", bench.corpora.photos(10))
    bench.encode(corpus, QWEN)
    folder = bench.work / "small"
    again = "-o", folder
    for title, line in {
        "`--help`": ["--help"],
        "`ingest` of ten samples": ["ingest", corpus.records, *again],
        "`pack` of ten samples": ["pack", bench.out, "--seq-len", 2048, *again],
        "`encode` of ten samples": ["encode", corpus.samples, "--model", bench.model(QWEN), *again],
        "`encode` of ten texts": ["encode", texts, "--model", bench.model("text"), *again],
    }.items():
        rounds = []
        for _ in range(ROUNDS):
            rounds.append(measure("-m", "mmprep", *line).seconds)
            shutil.rmtree(folder, ignore_errors=True)
        print(f"| {title} | | | | {median(rounds):.2f} | | |", flush=True)


def sizes(bench: Bench) -> None:
    made = bench.corpora
    for title, kind, paths, family in (
        ("Images, Qwen2.5-VL", "image", made.photos(200), QWEN),
        ("Images, SmolVLM", "image", made.photos(50), SMOLVLM),
        ("Video clips", "video", made.clips(20), QWEN),
        ("Audio, WAV", "audio", made.sounds(200, "wav"), FLAMINGO),
        ("Audio, MP3", "audio", made.sounds(100, "mp3"), FLAMINGO),
    ):
        corpus = bench.corpus(kind, paths)
        stores = {own: bench.encode(corpus, family, store=own)[1] for own in ("decoded", "compact")}
        each = ", ".join(f"{size / len(paths) / 1e6:.3g} {own}" for own, size in stores.items())
        print(f"| {title} | {len(paths)} | | | | | MB a sample: {each} |", flush=True)


def hour(bench: Bench) -> None:
    cost, size = bench.encode(bench.corpus("video", bench.corpora.films(1, 60)), QWEN)
    more = f"{size / 1e6:.0f} MB stored; {cost.worker_megabytes:.0f} MB in its worker"
    print(f"| An hour of video, 768 frames | 1 | | | {cost.seconds:.1f} | | {more} |", flush=True)
