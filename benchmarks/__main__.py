"""The table of docs/performance.md: `python -m benchmarks MEDIA_FOLDER [COMPARISON]...`."""

import argparse
import shutil
from pathlib import Path

from benchmarks import commands, encode, frames, loader, released, swift, updates
from benchmarks.bench import Bench

COMPARISONS = {
    function.__name__: function
    for function in (
        *(encode.images, encode.videos, frames.frames, encode.sounds, encode.text, encode.workers),
        *(
            encode.models,
            released.compact,
            commands.pack,
            released.short,
            swift.swift,
            loader.loader,
            updates.update,
            updates.sharing,
            commands.small,
            commands.sizes,
            commands.hour,
        ),
    )
}

parser = argparse.ArgumentParser(description="Time mmprep beside other pipelines.")
parser.add_argument("data", type=Path, help="a folder with photos, videos, sounds and JSON")
parser.add_argument("only", nargs="*", help=f"of {', '.join(COMPARISONS)}; by default all")
parser.add_argument("--work", type=Path, default=Path("out/bench"), help="keeps the corpora")
parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each corpus")
arguments = parser.parse_args()
if unknown := set(arguments.only) - COMPARISONS.keys():
    parser.error(f"there is no comparison {unknown.pop()!r}")
bench = Bench(arguments.data.resolve(), arguments.work.resolve(), arguments.scale)
print(
    "| Work | Samples | Beside | Its seconds | mmprep's | Ratio | Also |",
    "|---" * 7 + "|",
    sep="\n",
)
for name in arguments.only or COMPARISONS:
    COMPARISONS[name](bench)
shutil.rmtree(bench.out, ignore_errors=True)
