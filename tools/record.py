"""`record.py RESULTS CASE...`: digests of every file and batch, and what the commands print.

It uses only the released surface, so that it runs with any commit's `mmprep`.
"""

import contextlib
import hashlib
import io
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from mmprep import Collator, PackedDataset, api, prompt_batches
from mmprep.cli.app import main
from mmprep.errors import RunError, SettingsError

OUT = Path("run")
COLLATORS = [
    {},
    {"trainer": "padded", "mean": "sample"},
    {"trainer": "megatron", "dtype": torch.bfloat16},
    {"dummy_media": True},
    {"collapse": True, "dummy_media": True},
    {"media_transform": {"image": lambda pixels: pixels.roll(int(torch.randint(9, ())), -1)}},
    {"media_transform": {"audio": lambda mel: mel * torch.rand(())}},
    *({"split": "zigzag", "sp_size": 2, "sp_rank": rank} for rank in range(2)),
]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def described(value: object) -> object:
    if isinstance(value, torch.Tensor):
        data = (value.float() if value.dtype == torch.bfloat16 else value).numpy().tobytes()
        return f"{value.dtype}{list(value.shape)} {digest(data)}"
    if isinstance(value, dict):
        return {name: described(item) for name, item in sorted(value.items())}
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    return described(vars(value)) if hasattr(value, "__dict__") else value


def unless_refused(what: str, lines: Callable[[], Iterator[object]]) -> Iterator[str]:
    try:
        yield from (f"{what}: {line}" for line in lines())
    except (SettingsError, RunError) as error:
        yield f"{what} is refused: {error}"


def command(*arguments: object) -> Iterator[str]:
    sys.argv, printed = ["mmprep", *map(str, arguments)], io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            main()
        except SystemExit as exit:
            print("status", exit.code)
    yield from (line for line in printed.getvalue().splitlines() if "/s, " not in line)


def batches(dataset: PackedDataset) -> Iterator[str]:
    packs = list(dataset)
    for number, options in enumerate(COLLATORS):

        def each(options: dict = options) -> Iterator[object]:
            collate = Collator(dataset, **options)
            return (described(collate(some)) for some in [*packs, packs[:2]])

        yield from unless_refused(f"collator {number}", each)
    yield from unless_refused("prompts", lambda: map(described, prompt_batches(dataset, 3)))


def pairs(settings: dict) -> Iterator[str]:
    api.encode(OUT / "pairs", OUT / "encoded-pairs", **settings)
    api.pack(OUT / "encoded-pairs", OUT / "packed-pairs", seq_len=8192, quiet=True, workers=1)
    shutil.rmtree(OUT / "encoded-pairs")
    yield from command("inspect", OUT / "packed-pairs", "--pack", 0)


def run(settings: dict) -> Iterator[str]:
    shutil.rmtree(OUT, ignore_errors=True)
    generates, quiet = "generate" in settings, {"quiet": True, "max_rejects": 1, "workers": 1}
    if generates:
        api.ingest("data/captions.jsonl", OUT / "samples", **quiet)
    else:  # Pairs are not packed beside plain samples.
        api.ingest("data/chats.jsonl", OUT / "samples", where=["chosen == null"], **quiet)
        api.ingest("data/chats.jsonl", OUT / "pairs", where=["chosen != null"], **quiet)
        yield from unless_refused("pairs", lambda: pairs(settings | quiet))
    api.encode(OUT / "samples", OUT / "encoded", **settings, **quiet)
    api.pack({OUT / "encoded": 1.5}, OUT / "shards", seq_len=4096, align=4, shard_mb=2, **quiet)
    cutting = {} if generates else {"overlong": "proportional", "validation": 0.2}
    api.pack(OUT / "encoded", OUT / "short", seq_len=512, align=4, **cutting, **quiet)
    for folder in ("encoded", "shards", "short"):
        yield from command("inspect", OUT / folder)
        yield from command("verify", OUT / folder)
    yield from command("inspect", OUT / "short", "--pack", 0)
    yield from command("inspect", OUT / "encoded", "--html", OUT / "page.html", "--limit", 40)
    if settings["store"] == "decoded":
        yield from command("verify", OUT / "shards", "--against-processor", 40)
        yield from command("export", OUT / "shards", "-o", OUT / "processor")
    for folder in ("shards", "short"):
        yield from batches(PackedDataset(OUT / folder, seed=1))
    # The store's keys follow from the code. What it holds is named by content in the parts.
    own = {
        *OUT.glob("encoded/media/*"),
        *OUT.glob("encoded/*.parquet"),
        OUT / "encoded/manifest.json",
    }
    files = sorted(path for path in OUT.rglob("*") if path.is_file() and path not in own)
    yield from (f"{path} {digest(path.read_bytes())}" for path in files)


if __name__ == "__main__":
    results, *names = sys.argv[1:]
    Path(results).mkdir(exist_ok=True)
    cases = json.loads(Path("cases.json").read_text())
    for name in names:
        print(name, file=sys.stderr)
        Path(results, f"{name}.txt").write_text("\n".join(run(cases[name])) + "\n")
