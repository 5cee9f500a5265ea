"""`encode` beside the pipelines that people use, and beside the libraries' own limit."""

from benchmarks.bench import Bench, Corpus, row

QWEN, SMOLVLM, FLAMINGO = "qwen2_5_vl", "idefics3", "flamingo"
PEERS = {
    "image": "The processor under `datasets.map`",
    "video": "qwen-vl-utils with decord, then the processor",
    "audio": "librosa, then the processor",
    "text": "`apply_chat_template` with masks, under `datasets.map`",
}
VIDEOS = {
    "clips, 2 frames a second": (lambda made, count: made.clips(count(300)), {}),
    "clips, 4 frames": (lambda made, count: made.clips(count(400)), {"max_frames": 4}),
    "2-minute files, 1 frame a second": (lambda made, count: made.films(count(40), 2), {"fps": 1}),
    "2-minute files, 16 frames": (lambda made, count: made.films(count(80), 2), {"max_frames": 16}),
}


def compare(
    bench: Bench, title: str, corpus: Corpus, family: str, bare: str = "", **budgets
) -> float:
    """With the usual pipeline, or with the named loop of `benchmarks.bare`. Gives its seconds."""
    count, (ours, size) = len(corpus.paths), bench.encode(corpus, family, **budgets)
    theirs, saved = bench.bare(corpus, bare) if bare else bench.peer(corpus, family, **budgets)
    more = (
        f"{size / count / 1e6:.3g} MB a sample against {saved / count / 1e6:.3g}; "
        f"{ours.cpu_seconds:.0f} CPU seconds against {theirs.cpu_seconds:.0f}; "
        f"{ours.worker_megabytes:.0f} MB a worker"
    )
    beside = "A bare loop" if bare else PEERS[corpus.kind]
    row(title, count, beside, theirs.seconds, ours.seconds, more)
    return theirs.seconds


def images(bench: Bench) -> None:
    """The processor's output is too large for a corpus on which the bare loop is steady."""
    for title, family, bare, few, many in (
        ("Images, Qwen2.5-VL", QWEN, "patches", 6000, 24_000),
        ("Images, SmolVLM", SMOLVLM, "tiles", 1000, 2400),
    ):
        for count, loop in ((few, ""), (many, bare)):
            corpus = bench.corpus("image", bench.corpora.photos(bench.count(count)))
            compare(bench, title, corpus, family, loop)


def models(bench: Bench) -> None:
    """The generic family, and newer fast paths. An argument takes Qwen2.5-VL off its own."""
    corpus = bench.corpus("image", bench.corpora.photos(bench.count(3000)))
    title = "Images, Qwen2.5-VL by its own processor"
    compare(bench, title, corpus, QWEN, processor_arg="do_resize=true")
    compare(bench, "Images, Pixtral by its own processor", corpus, "pixtral")
    corpus = bench.corpus("image", bench.corpora.photos(bench.count(750)))
    for title, family in (("Gemma 3", "gemma3"), ("Gemma 4", "gemma4")):
        compare(bench, f"Images, {title}", corpus, family)


def videos(bench: Bench) -> None:
    for title, (make, budgets) in VIDEOS.items():
        corpus = bench.corpus("video", make(bench.corpora, bench.count))
        theirs = compare(bench, f"Video: {title}", corpus, QWEN, **budgets)
    ours = bench.encode(corpus, QWEN, **budgets, snap_frames=4)[0].seconds
    row(f"Video: {title}, `--snap-frames 4`", len(corpus.paths), PEERS["video"], theirs, ours)


def sounds(bench: Bench) -> None:
    for kind, count in (("wav", 10_000), ("flac", 4000), ("mp3", 3000)):
        corpus = bench.corpus("audio", bench.corpora.sounds(bench.count(count), kind))
        compare(bench, f"Audio, {kind.upper()}", corpus, FLAMINGO, "" if kind == "wav" else "mel")


def text(bench: Bench) -> None:
    compare(bench, "Text", bench.corpus("text", [None] * bench.count(60_000)), "text")


def workers(bench: Bench) -> None:
    corpus = bench.corpus("video", bench.corpora.clips(bench.count(600)))
    one, two = (bench.encode(corpus, QWEN, workers=n, max_frames=4)[0].seconds for n in (1, 2))
    row("Two workers, on clips", len(corpus.paths), "One worker", one, two)
