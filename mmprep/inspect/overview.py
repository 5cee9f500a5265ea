"""All that `inspect` says of a folder as a whole."""

from collections.abc import Iterator, Sequence

from mmprep import storage
from mmprep.errors import RunError
from mmprep.format.manifest import (
    EncodeManifest,
    IngestManifest,
    Manifest,
    PackManifest,
    Source,
    require_whole,
)
from mmprep.format.rejects import REJECTS
from mmprep.format.unselected import LEFT_OUT
from mmprep.inspect import curation, statistics
from mmprep.inspect.blocks import Block, Problem, Rejects, Table, counted
from mmprep.inspect.outputs import StageOutput
from mmprep.inspect.summary import most_first, reject_examples
from mmprep.inspect.waiting import waiting

_EXAMPLES = 3
_NOTES = 20
_MEASURES = ("samples", "tokens", "targets")


def overview(
    output: StageOutput, seq_lens: Sequence[int] = (), align: int = 1, ranks: Sequence[int] = ()
) -> list[Block]:
    folder, manifest, blocks = output.folder, output.manifest, list[Block]()
    if manifest:
        blocks += _measured(folder, manifest, seq_lens, align, ranks)
    if isinstance(manifest, PackManifest):
        blocks += _mixture(manifest)
    if output.stages:
        blocks.append(_stages(output))
    for name, (path, stage_manifest) in (output.stages or {"": (folder, manifest)}).items():
        if stage_manifest:
            blocks += _remarks(path, stage_manifest, f" in {name}" * bool(name))
    return blocks


def _measured(
    folder: str, manifest: Manifest, seq_lens: Sequence[int], align: int, ranks: Sequence[int]
) -> list[Block]:
    try:
        require_whole(folder, manifest)
    except RunError as error:
        return [Table("Not measured", [], [], f"{error}.")]
    if not any(part.count for part in manifest.parts):
        return []
    if isinstance(manifest, IngestManifest):
        return statistics.of_samples(folder, manifest)
    if isinstance(manifest, EncodeManifest):
        blocks = statistics.of_encoded(folder, manifest, seq_lens, align)
        return [*blocks, *curation.of_measures(folder, manifest)]
    assert isinstance(manifest, PackManifest)
    blocks = [*statistics.of_packs(folder, manifest), *waiting(folder, manifest, ranks)]
    return [*blocks, *curation.of_unselected(folder, manifest)]


def _mixture(manifest: PackManifest) -> Iterator[Table]:
    sources = manifest.sources
    yield _sources("Mixture", "weight", [(s, f"{s.weight:g}") for s in sources if not s.held_out])
    if held := manifest.validation:
        sets = [
            (source, "whole" if source.held_out else "drawn")
            for source in held.sources
            if source.samples
        ]
        yield _sources("Held out", "set", sets)
    rows = [
        [source.name, f"{source.excluded:,}", f"{source.overlapping:,}"]
        for source in sources
        if source.excluded or source.overlapping
    ]
    if rows:
        yield Table("Left out", ["dataset", "excluded by id", "overlapping a held-out set"], rows)


def _sources(title: str, second: str, sources: list[tuple[Source, str]]) -> Table:
    """Each comes with its second cell."""
    totals = {name: sum(getattr(source, name) for source, _ in sources) for name in _MEASURES}
    rows = [
        [
            source.name,
            cell,
            *(counted(getattr(source, name), total) for name, total in totals.items()),
        ]
        for source, cell in sources
    ]
    bars = [source.tokens / max(totals["tokens"], 1) for source, _ in sources]
    note = "As written, with any repeats. Bars show the share of the tokens."
    return Table(title, ["dataset", second, *totals], rows, note, bars=bars)


def _stages(output: StageOutput) -> Table:
    rows = []
    for name, (_, manifest) in output.stages.items():
        if manifest:
            counts = manifest.counts
            rows.append(
                [
                    name,
                    *(
                        f"{n:,}"
                        for n in (counts.read, counts.kept, counts.rejected, counts.unselected)
                    ),
                ]
            )
        else:
            rows.append([f"{name} (unfinished)", "", "", "", ""])
    header = ["folder", "read", "kept", "rejected", "left out"]
    return Table("Stages", header, rows, "Inspect one of these folders for more of it.")


def _remarks(folder: str, manifest: Manifest, where: str) -> Iterator[Block]:
    if manifest.reasons:
        examples = reject_examples(folder, manifest, _EXAMPLES)
        problems = [
            Problem(reason, count, [f"{reject} (id {reject.id})" for reject in examples[reason]])
            for reason, count in most_first(manifest.reasons)
        ]
        yield Rejects(f"Rejects{where}", problems, f"All are in {storage.join(folder, REJECTS)}.")
    notes = most_first(manifest.notes)
    if causes := {note: count for note, count in notes if note.startswith(LEFT_OUT)}:
        read = manifest.counts.read
        rows = [[note.removeprefix(LEFT_OUT), counted(n, read)] for note, n in causes.items()]
        bars = [count / read for count in causes.values()]
        yield Table(f"Left out{where}", ["by", "records"], rows, bars=bars)
    if notes := [(note, count) for note, count in notes if note not in causes]:
        rows = [[note, f"{count:,}"] for note, count in notes[:_NOTES]]
        more = f"{len(notes) - _NOTES:,} more kinds are in the manifest." * (len(notes) > _NOTES)
        yield Table(f"Notes{where}", ["note", "records"], rows, more)
