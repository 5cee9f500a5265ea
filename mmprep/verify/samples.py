"""The output of `ingest`."""

import os.path
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import msgspec

from mmprep import storage
from mmprep.errors import BadSample, RunError
from mmprep.format.manifest import File, IngestManifest
from mmprep.format.samples import read_media_counts, read_samples
from mmprep.jobs.progress import Progress
from mmprep.media.source import media_digest, name_of, range_checksum
from mmprep.sample import Media, Sample
from mmprep.verify.files import Fault, check_file, disagreement


def check_samples(
    folder: str, manifest: IngestManifest, damaged: Collection[str], progress: Progress
) -> Iterator[Fault]:
    """`damaged` are those of the files of moved media that failed their check."""
    sizes = {file.name: file.size for file in manifest.indexes}

    def check(part: File) -> list[Fault]:
        return list(_check_part(folder, part, sizes, damaged, manifest.locations))

    results = storage.each(check, manifest.parts, folder)
    for part, faults in zip(manifest.parts, results, strict=True):
        yield from faults
        progress.advance(part.count or 0)
    held = sum(part.count or 0 for part in manifest.parts)
    yield from disagreement("kept", manifest.counts.kept, held, "its parts sum to")


def _check_part(
    folder: str,
    part: File,
    sizes: Mapping[str, int],
    damaged: Collection[str],
    locations: Sequence[str],
) -> Iterator[Fault]:
    if faults := check_file(folder, part):
        yield from faults
        return
    path = storage.join(folder, part.name)
    try:
        counts = read_media_counts(path)
        rows = len(counts["image"])
        if rows != part.count:
            yield Fault(part.name, f"has {rows:,} samples, but the manifest lists {part.count}")
        for row, sample in enumerate(read_samples(path, range(rows))):
            listed = {kind: column[row] for kind, column in counts.items() if column[row]}
            for problem in _problems(sample, listed, sizes, damaged, locations):
                yield Fault(part.name, f"{sample.source}:{sample.record} {problem}", sample.id)
    except (RunError, msgspec.DecodeError, KeyError) as error:
        yield Fault(part.name, f"does not hold samples ({error})")


def _problems(
    sample: Sample,
    listed: Mapping[str, int],
    sizes: Mapping[str, int],
    damaged: Collection[str],
    locations: Sequence[str],
) -> Iterator[str]:
    if Counter(media.kind for media in sample.media()) != listed:
        yield "has other numbers of media than its columns say"
    if (sample.chosen is None) != (sample.rejected is None):
        yield "is half a preference pair"
    for media in sample.files():
        if media.digest:
            name = os.path.basename(media.path)
            if (media.offset or 0) + (media.size or 0) > sizes.get(name, -1):
                yield f"has media outside the listed bytes of {name}"
            elif name in damaged and _digest(media) != media.digest:
                yield f"has damaged media at byte {media.offset} of {name}"
        elif media.crc32 is not None and _has_changed(media, locations):
            yield f"shows {name_of(media)}, which has changed since ingest"


def _has_changed(media: Media, locations: Sequence[str]) -> bool:
    """An archive that is not here, or at a URL that ingest did not allow, is not asked."""
    if not storage.is_allowed(media.path, tuple(locations)):
        return False
    try:
        with storage.open_media(media.path, media.offset, media.size) as file:
            return range_checksum(file, 0, media.size or 0) != media.crc32
    except BadSample as error:
        return error.reason != "missing_media"


def _digest(media: Media) -> str | None:
    try:
        with storage.open_media(media.path, media.offset, media.size) as file:
            return media_digest(file)
    except BadSample:
        return None
