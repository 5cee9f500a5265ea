"""A finished folder in a few lines."""

from collections.abc import Iterator
from itertools import islice

from mmprep import storage
from mmprep.format.manifest import EncodeManifest, Manifest, PackManifest
from mmprep.format.media_store import is_store_file
from mmprep.format.rejects import REJECTS, Reject, read_rejects
from mmprep.format.unselected import LEFT_OUT
from mmprep.jobs.progress import format_bytes

_MOST_NOTES = 10
_REJECTS_SEARCHED = 100_000


def summarise(folder: str, manifest: Manifest) -> list[str]:
    lines, examples = [headline(folder, manifest)], reject_examples(folder, manifest, 1)
    for reason, count in most_first(manifest.reasons):
        example = "".join(f", such as {reject}" for reject in examples[reason])
        lines.append(f"  rejected {count:,} {reason}{example}")
    if manifest.counts.rejected:
        lines.append(f"  every reject is in {storage.join(folder, REJECTS)}")
    # Why records were left out is never crowded out by other notes.
    notes = sorted(most_first(manifest.notes), key=lambda note: not note[0].startswith(LEFT_OUT))
    lines += [f"  noted {count:,} {note}" for note, count in notes[:_MOST_NOTES]]
    if len(notes) > _MOST_NOTES:
        lines.append(f"  {len(notes) - _MOST_NOTES:,} more kinds of note are in the manifest")
    return lines + [f"  {fact}" for fact in facts(manifest, with_sources=True)]


def headline(folder: str, manifest: Manifest) -> str:
    counts = manifest.counts
    account = f"{counts.read:,} read, {counts.kept:,} kept, {counts.rejected:,} rejected"
    if counts.unselected:
        account += f", {counts.unselected:,} left out"
        if isinstance(manifest, PackManifest):
            account += " by weights" * (
                not any(s.excluded + s.overlapping for s in manifest.sources)
                and not any(note.startswith(LEFT_OUT) for note in manifest.notes)
            )
    return f"{manifest.command()} {folder}: {account}"


def reject_examples(folder: str, manifest: Manifest, most: int) -> dict[str, list[Reject]]:
    """The first of each reason. A rare one may have none, since a long file is not read whole."""
    examples: dict[str, list[Reject]] = {reason: [] for reason in manifest.reasons}
    wanted = sum(min(count, most) for count in manifest.reasons.values())
    if wanted and storage.exists(storage.join(folder, REJECTS)):
        for reject in islice(read_rejects(folder), _REJECTS_SEARCHED):
            if len(found := examples.setdefault(reject.reason, [])) < most:
                found.append(reject)
                if not (wanted := wanted - 1):
                    break
    return examples


def facts(manifest: Manifest, with_sources: bool = False) -> Iterator[str]:
    if isinstance(manifest, EncodeManifest | PackManifest):
        yield f"for {manifest.model.name} ({manifest.model.family})"
        if features := next(iter(manifest.model.features.values()), None):
            yield f"with its encoders' {features.dtype} features in place of the media"
        if manifest.reference:
            yield f"with the log-probabilities of {manifest.reference.name}"
    if isinstance(manifest, PackManifest):
        yield from _packing(manifest, with_sources)
    files = manifest.parts + [file for file in manifest.indexes if is_store_file(file.name)]
    yield f"{format_bytes(sum(file.size for file in files))} in {len(files):,} file(s)"
    if isinstance(manifest, PackManifest) and manifest.links:
        places = ", ".join(link.relative or link.path for link in manifest.links)
        yield f"their media stays in {places}"


def _packing(manifest: PackManifest, with_sources: bool) -> Iterator[str]:
    counts = manifest.counts
    repeats = " with repeats" * (counts.emitted > counts.kept - counts.validation)
    if manifest.model.generation:
        yield f"{counts.emitted:,} samples{repeats}, one in each row"
    else:
        yield (
            f"{counts.emitted:,} samples{repeats} in {manifest.packs:,} pack(s) of "
            f"{manifest.seq_len:,} tokens, {manifest.fill:.2%} full "
            f"(at best {manifest.fill_bound:.2%}), {manifest.targets:,} targets"
        )
    if with_sources and len(manifest.sources) > 1:
        for source in (source for source in manifest.sources if not source.held_out):
            yield (
                f"  {source.tokens / max(manifest.tokens, 1):6.1%} of the tokens, "
                f"{source.samples:,} samples, {source.targets:,} targets from {source.name}"
            )
    if (cuts := manifest.cuts).samples:
        yield (
            f"--overlong cut {cuts.samples:,} sample(s) into {cuts.pieces:,} document(s), losing "
            f"{cuts.tokens:,} tokens, {cuts.targets:,} targets and {cuts.media_items:,} media items"
        )
    if held := manifest.validation:
        yield (
            f"{counts.validation:,} samples held out in {held.packs:,} pack(s), "
            f"{held.targets:,} targets"
        )


def most_first(counts: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda pair: -pair[1])
