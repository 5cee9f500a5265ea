"""`make compare`: does this tree give the same bytes and batches as another commit?

Both run `tools/record.py` on the same generated data, in the same folder, on this machine. Digests
that were saved elsewhere would not do: resizing and the FFT round differently on other processors.
"""

import argparse
import difflib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tools import cases

ROOT = Path(__file__).parents[1]
WORK = ROOT / "out" / "compare"


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True).stdout


def record(package: Path, names: list[str], results: Path) -> None:
    """`package` is the folder that holds the `mmprep` to run."""
    line = [sys.executable, "-P", ROOT / "tools" / "record.py", results, *names]
    subprocess.run(line, cwd=WORK, env={**os.environ, "PYTHONPATH": str(package)}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("only", nargs="*", help="Parts of the names of the cases to run.")
    arguments = parser.parse_args()
    commit = git("rev-parse", "--short", arguments.commit).decode().strip()
    if not (WORK / "cases.json").exists():
        shutil.rmtree(WORK, ignore_errors=True)
        cases.write(WORK)
    every = json.loads((WORK / "cases.json").read_text())
    names = [name for name in every if any(part in name for part in arguments.only or [""])]
    before, after = WORK / f"results-{commit}", WORK / "results"
    if missing := [name for name in names if not (before / f"{name}.txt").exists()]:
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit, "mmprep"))) as archive:
            archive.extractall(WORK / commit, filter="data")
        record(WORK / commit, missing, before)
    record(ROOT, names, after)
    differing = lines = 0
    for name in names:
        old, new = ((side / f"{name}.txt").read_text().splitlines() for side in (before, after))
        changes = list(difflib.unified_diff(old, new, name, name, n=0, lineterm=""))
        print(*changes[:20], sep="\n", end="\n" * bool(changes))
        differing, lines = differing + bool(changes), lines + len(old)
    print(f"{differing} of {len(names)} cases ({lines:,} recorded lines) differ from {commit}")
    sys.exit(differing > 0)


if __name__ == "__main__":
    main()
