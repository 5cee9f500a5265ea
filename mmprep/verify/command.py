"""The `verify` command. Each file is read once, and no fault ends the search."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.manifest import (
    MANIFEST,
    EncodeManifest,
    File,
    HeldOut,
    IngestManifest,
    Manifest,
    NotFinished,
    PackManifest,
    read_any_manifest,
)
from mmprep.format.media_store import MediaFinder, is_store_index
from mmprep.jobs.progress import Progress
from mmprep.verify.files import Fault, check_account, check_file, check_strangers, disagreement
from mmprep.verify.samples import check_samples
from mmprep.verify.tars import DrawnDocument, Findings, TarCheck


def verify(
    folder: str,
    show: Callable[[Fault], None],
    against_processor: int = 0,
    inputs: Sequence[str] = (),
    model: str | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Calls `show` with each fault as it is found. Returns a summary only if all is well."""
    try:
        manifest = read_any_manifest(folder)
    except NotFinished as error:
        raise RunError(str(error)) from None  # Here that is a finding, not wrong usage.
    if (inputs or model) and not against_processor:
        raise SettingsError("--input and --model are for --against-processor N; add it")
    encoded = manifest if isinstance(manifest, EncodeManifest | PackManifest) else None
    if against_processor and not encoded:
        raise SettingsError(
            f"{folder} is not encoded yet; give --against-processor the output of encode or pack"
        )
    if against_processor and encoded and encoded.model.features:
        raise SettingsError(
            f"{folder} holds features, which no processor makes; give --against-processor the "
            "encoded folder that `mmprep precompute` was given"
        )
    for place in inputs:
        read_any_manifest(place)

    checks, faults = Verification(folder, manifest, against_processor, progress), 0
    for fault in checks:
        faults += 1
        show(fault)
    if faults:
        unasked = " Nothing was compared with the processor." * bool(against_processor)
        raise RunError(
            f"{folder} has {faults:,} fault(s); restore the files named, or delete them and run "
            f"the command that made it again with --overwrite.{unasked}"
        )
    files = len(manifest.parts + manifest.indexes)
    lines = [f"{folder} is whole: {checks.records:,} {checks.unit} in {files:,} file(s)"]
    if not (encoded and against_processor):
        return lines

    from mmprep.verify.processor.parity import compare_with_processor

    parity = compare_with_processor(checks.folder, encoded, checks.drawn, inputs, model, progress)
    for fault in parity.faults:
        show(fault)
    lines += parity.lines()
    if parity.faults or not parity.compared:
        verdict = "differs from" if parity.faults else "could not be compared with"
        raise RunError("\n".join([f"{folder} {verdict} the processor", *lines]))
    return lines


class Verification:
    """Iterate over it for the faults. Afterwards, `drawn` are `draw` of the sound documents."""

    def __init__(
        self, folder: str, manifest: Manifest, draw: int = 0, progress: Progress | None = None
    ) -> None:
        self.folder, self.manifest = storage.absolute(folder), manifest
        self._draw, self._progress, self._all = draw, progress or Progress(), Findings()
        self._validation = (
            manifest.validation_shards() if isinstance(manifest, PackManifest) else []
        )
        self.records = sum(part.count or 0 for part in manifest.parts + self._validation)
        self.unit = {"ingest": "samples", "encode": "documents", "pack": "packs"}[manifest.stage()]

    @property
    def drawn(self) -> list[DrawnDocument]:
        return sorted(
            self._all.drawn.values(), key=lambda drawn: (drawn.file, drawn.offset, drawn.number)
        )

    def __iter__(self) -> Iterator[Fault]:
        self._progress.start("verify", self.records, 0, self.unit)
        try:
            yield from self._faults()
        finally:
            self._progress.stop()

    def _faults(self) -> Iterator[Fault]:
        folder, manifest = self.folder, self.manifest
        yield from check_account(folder, manifest)
        yield from check_strangers(folder, manifest)
        indexes, damaged = {f.name: f for f in manifest.indexes if f.count is None}, set[str]()
        for faults in storage.each(lambda file: check_file(folder, file), indexes.values(), folder):
            damaged.update(fault.file for fault in faults)
            yield from faults
        if isinstance(manifest, IngestManifest):
            yield from check_samples(folder, manifest, damaged, self._progress)
            return
        assert isinstance(manifest, EncodeManifest | PackManifest)
        finder: MediaFinder | None = None
        try:
            (found := MediaFinder.of(folder, manifest)).open()
            finder = None if any(map(is_store_index, damaged)) else found
        except (RunError, OSError) as error:
            yield from [Fault(MANIFEST, str(error))] * (not any(map(is_store_index, damaged)))
        check = TarCheck(folder, manifest, indexes, damaged, self._draw, self._all.held_out, finder)
        # Validation goes first: it is the smaller side to remember while looking for leaks.
        held, train = Findings(), Findings()
        first = sum(part.count or 0 for part in manifest.parts)
        yield from self._tars(check, self._validation, first, held)
        yield from self._tars(check, manifest.parts, 0, train)
        if isinstance(manifest, PackManifest):
            yield from _pack_totals(manifest, train, held)
        elif train.complete:
            samples = train.totals["samples"]
            yield from disagreement("kept", manifest.counts.kept, samples, "its parts hold")

    def _tars(
        self, check: TarCheck, parts: list[File], first: int, sums: Findings
    ) -> Iterator[Fault]:
        firsts = accumulate((part.count or 0 for part in parts), initial=first)
        results = storage.each(lambda t: check(*t), zip(parts, firsts, strict=False), self.folder)
        for part, found in zip(parts, results, strict=True):
            yield from found.faults
            sums.totals.update(found.totals)
            sums.complete &= found.complete
            self._all.held_out.update(found.held_out)
            self._all.drawn.update(found.drawn)
            self._all.keep_lowest(self._draw)
            self._progress.advance(part.count or 0)


def _pack_totals(manifest: PackManifest, train: Findings, held: Findings) -> Iterator[Fault]:
    counts = manifest.counts
    if not manifest.sources or manifest.model != manifest.sources[0].model:
        yield Fault(MANIFEST, "describes another model than its first source does")
    yield from _subset_totals("", manifest, manifest, manifest.parts, counts.emitted, train)
    figures, shards = (
        manifest.validation or HeldOut(0, 0, 0, 0, 0, []),
        manifest.validation_shards(),
    )
    yield from _subset_totals("validation ", manifest, figures, shards, counts.validation, held)
    if counts.kept > counts.emitted + counts.validation:
        yield Fault(MANIFEST, f"gives kept as {counts.kept:,}, more than were emitted or held out")


def _subset_totals(
    name: str,
    manifest: PackManifest,
    figures: PackManifest | HeldOut,
    shards: list[File],
    samples: int,
    found: Findings,
) -> Iterator[Fault]:
    packs = sum(shard.count or 0 for shard in shards)
    yield from disagreement(f"{name}packs", figures.packs, packs, "its shards sum to")
    fill = round(figures.tokens / max(manifest.seq_len, 1) / max(figures.packs, 1), 6)
    yield from disagreement(f"{name}fill", figures.fill, fill, "its tokens and packs give")
    listed = {"samples": samples, "tokens": figures.tokens, "targets": figures.targets}
    for what, amount in listed.items():
        shares = sum(getattr(source, what) for source in figures.sources)
        yield from disagreement(name + what, amount, shares, "its sources sum to")
        # Each piece of a split document is a document, and nothing marks it as a further one.
        pieces = what == "samples" and manifest.settings.get("overlong") == "split"
        pieces = pieces and manifest.cuts.samples > 0 and found.totals[what] > amount
        if found.complete and not pieces:
            yield from disagreement(name + what, amount, found.totals[what], "the shards hold")
