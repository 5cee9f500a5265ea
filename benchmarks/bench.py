"""What the comparisons share: checkpoints, corpora, and running commands under equal conditions."""

import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.corpora import Corpora
from benchmarks.measure import Cost, measure, size_of

_BUILD = "import sys; from benchmarks.checkpoints import build; build(*sys.argv[1:])"
_LIBRARIES = (
    "import gc, os; gc.disable(); import mmprep.models.load, datasets, librosa; os._exit(0)"
)


@dataclass(frozen=True)
class Corpus:
    kind: str
    paths: list[Path | None]
    records: Path
    samples: Path


class Bench:
    def __init__(self, data: Path, work: Path, scale: float) -> None:
        self.corpora, self.work, self._scale = Corpora(data, work), work, scale
        self.cores = len(os.sched_getaffinity(0))
        self.out = work / "out"
        self._cold = True
        """Whether the last command may have driven the libraries from the page cache."""
        self._shown: set[str] = set()
        measure("-m", "compileall", "-q", Path(__file__).parents[1] / "mmprep")  # As pip does.

    def count(self, samples: int) -> int:
        """For this many cores, where `samples` suit two."""
        return max(self.cores, round(samples * self._scale * self.cores / 2))

    def model(self, family: str) -> Path:
        if not (folder := self.work / "models" / family).exists():
            measure("-c", _BUILD, family, folder)
        return folder

    def corpus(self, kind: str, paths: list[Path | None]) -> Corpus:
        records, samples = self.corpora.annotate(kind, paths), self.work / "samples"
        measure("-m", "mmprep", "ingest", records, "-o", samples, "--overwrite", "--strict")
        return Corpus(kind, paths, records, samples)

    def timed(self, inputs: list[Path | None], *line: object, **how: str) -> tuple[Cost, int]:
        """A command's cost and the bytes in `out`. It finds its inputs cached and the disk idle."""
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()
        if self._cold:
            measure("-c", _LIBRARIES)
        for path in filter(None, inputs):
            with open(path, "rb") as file:
                while file.read(1 << 24):
                    pass
        cost, size = measure(*line, **how), size_of(self.out)
        self._cold = cost.seconds > 20 or size > 1e9
        return cost, size

    def _flags(self, family: str, settings: dict[str, object]) -> list[str]:
        settings = {"model": self.model(family), "workers": self.cores, **settings}
        return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]

    def show(self, family: str, **settings: object) -> None:
        """So that the checkpoint has been seen before, as after any trial run with it."""
        if (key := repr(flags := self._flags(family, settings))) not in self._shown:
            self._shown.add(key)
            with tempfile.TemporaryDirectory() as folder:
                (records := Path(folder, "a.jsonl")).write_text('{"prompt": "A", "response": "B"}')
                measure("-m", "mmprep", "ingest", records, "-o", f"{folder}/a")
                measure("-m", "mmprep", "encode", f"{folder}/a", "-o", f"{folder}/b", *flags)

    def encode(self, corpus: Corpus, family: str, **settings: object) -> tuple[Cost, int]:
        self.show(family, **settings)
        flags = self._flags(family, settings)
        line = "-m", "mmprep", "encode", corpus.samples, "-o", self.out, "--strict", *flags
        return self.timed(corpus.paths, *line)

    def peer(self, corpus: Corpus, family: str, **budgets: object) -> tuple[Cost, int]:
        line = corpus.kind, self.model(family), corpus.records, self.out, self.cores
        return self.timed(corpus.paths, "-m", "benchmarks.peers", *line, json.dumps(budgets))

    def bare(self, corpus: Corpus, work: str) -> tuple[Cost, int]:
        line = work, corpus.records, self.out, self.cores
        return self.timed(corpus.paths, "-m", "benchmarks.bare", *line)


def row(work: str, samples: int, beside: str, theirs: float, ours: float, more: str = "") -> None:
    """One line of the table. The figures are seconds."""
    cells = (
        work,
        f"{samples:,}",
        beside,
        f"{theirs:.1f}",
        f"{ours:.1f}",
        f"{theirs / ours:.2f}",
        more,
    )
    print(f"| {' | '.join(cells)} |", flush=True)
