"""What `inspect` prints: in colour on a terminal, and with marks in a pipe."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from rich.cells import cell_len

from mmprep.inspect import summary
from mmprep.inspect.blocks import Block, Histogram, Rejects, Shares, Table, counted, percent
from mmprep.inspect.lookup import KINDS, Chosen, InspectedPack
from mmprep.inspect.outputs import StageOutput
from mmprep.inspect.transcript import TextRun, Transcript, of_document, of_sample
from mmprep.inspect.vocabulary import Vocabulary
from mmprep.jobs.progress import visible
from mmprep.sample import Sample

_STYLES = {
    "title": "1",
    "faint": "2",
    "bar": "34",
    "control": "35",
    "media": "36",
    "target": "30;42",
}
_MARKS = re.compile("[⟦⟧⟨⟩↵]")
_BAR = 24
_BINS = 14


def _line(text: str) -> str:
    """Users' text, on one line and without anything that could pass for one of our marks."""
    return _MARKS.sub(lambda match: ascii(match[0])[1:-1], visible(text)).replace("\n", "\\n")


@dataclass(frozen=True)
class Terminal:
    colour: bool

    def paint(self, text: str, style: str) -> str:
        wanted = self.colour and text and style in _STYLES
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if wanted else text

    def heading(self, first: str, *rest: str) -> Iterator[str]:
        yield self.paint(_line(first), "title")
        yield from map(_line, rest)

    def block(self, block: Block) -> Iterator[str]:
        yield ""
        yield from self.heading(block.title)
        match block:
            case Table():
                yield from self._table(block.header, block.rows, block.words, block.bars)
            case Shares():
                total = sum(block.counts.values())
                rows = [[name, f"{n:,}", percent(n, total)] for name, n in block.counts.items()]
                yield from self._table([], rows, (0,), list(block.shares().values()))
            case Histogram():
                yield "  " + ", ".join(f"{name} {n:,}" for name, n in block.quantiles().items())
                bins = block.bins(_BINS)
                rows = [[f"{a:,} to " * (a < b) + f"{b:,}", f"{n:,}"] for a, b, n in bins]
                most = max(n for *_, n in bins)
                yield from self._table([], rows, (), [n / most for *_, n in bins])
            case Rejects():
                for problem in block.problems:
                    yield f"  {problem.count:,} {_line(problem.reason)}"
                    yield from (f"    {_line(example)}" for example in problem.examples)
        if block.note:
            yield "  " + self.paint(_line(block.note), "faint")

    def _table(
        self, header: list[str], rows: list[list[str]], words: Sequence[int], bars: list[float]
    ) -> Iterator[str]:
        cells = [list(map(_line, row)) for row in [header] * bool(header) + rows]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        for number, row in enumerate(cells, -bool(header)):
            line = ""
            for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
                room = " " * (width - cell_len(cell))
                line += "  " + (cell + room if column in words else room + cell)
            if number < 0:
                line = self.paint(line, "faint")
            elif bars and bars[number]:
                whole, eighths = divmod(max(round(bars[number] * _BAR * 8), 1), 8)
                line += "  " + self.paint("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip(), "bar")
            yield line.rstrip()

    def legend(self) -> str:
        pieces = [TextRun("target", target=True), TextRun("  "), TextRun("media", "media")]
        return f"Key: {next(self._text(pieces))}  ↵ line break"

    def transcript(self, transcript: Transcript) -> Iterator[str]:
        yield ""
        yield from self.heading(f"id {transcript.id}")
        details = [f"{name} = {value}" for name, value in transcript.fields.items()]
        for detail in [", ".join(transcript.facts), *details, *transcript.media]:
            yield "  " + self.paint(_line(detail), "faint")
        width = max((len(role) for role, _ in transcript.turns), default=0)
        for role, pieces in transcript.turns:
            for number, line in enumerate(self._text(pieces)):
                gutter = f"{'' if number else _line(role):>{width}} │"
                yield f"  {self.paint(gutter, 'faint')} {line}"

    def _text(self, pieces: Sequence[TextRun]) -> Iterator[str]:
        text = ""
        for target, run in groupby(pieces, lambda piece: piece.target):
            marked = "".join(map(self._piece, run))
            if target and not self.colour:
                body = marked.removesuffix("\n")
                marked = f"⟦{body}⟧{marked[len(body) :]}"
            text += marked
        return iter(text.removesuffix("\n").split("\n"))

    def _piece(self, piece: TextRun) -> str:
        style = "target" if piece.target else piece.kind
        if piece.kind == "media":
            return self.paint(f"⟨{_line(piece.text)}⟩", style)
        lines = "↵\n".join(map(_line, piece.text.split("\n"))).split("\n")
        return "\n".join(self.paint(line, style) for line in lines)


def overview_lines(
    terminal: Terminal, output: StageOutput, blocks: Sequence[Block]
) -> Iterator[str]:
    if manifest := output.manifest:
        facts = [f"  {fact}" for fact in summary.facts(manifest)]
        if output.rejected_earlier:
            facts.insert(0, f"  {output.rejected_earlier:,} rejected by earlier stages")
        yield from terminal.heading(summary.headline(output.folder, manifest), *facts)
    else:
        yield from terminal.heading(f"{output.folder} is unfinished; run the recipe again")
    for block in blocks:
        yield from terminal.block(block)


def sample_lines(
    terminal: Terminal, chosen: Sequence[Chosen], vocabulary: Vocabulary | None
) -> Iterator[str]:
    yield terminal.legend()
    if vocabulary and vocabulary.problem:
        yield from terminal.heading(vocabulary.problem)
    pack = ""
    for entry in chosen:
        if isinstance(entry, Sample):
            yield from terminal.transcript(of_sample(entry))
            continue
        assert vocabulary
        if entry.row.name != pack:
            pack = entry.row.name
            yield from ("", *terminal.heading(pack, f"  {contents(entry.row)}"))
        yield from terminal.transcript(of_document(entry.row, entry.number, vocabulary))


def contents(pack: InspectedPack) -> str:
    if not pack.meta.documents[0].turns:
        return "generation data, one sample in each row"
    counts = np.bincount(pack.kinds, minlength=len(KINDS)).tolist()
    tokens = (f"{counted(n, sum(counts))} {kind}" for kind, n in zip(KINDS, counts, strict=True))
    return f"{len(pack.lengths):,} document(s); tokens: {', '.join(tokens)}"
