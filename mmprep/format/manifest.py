"""`manifest.json`: written last, so its presence means that a folder is finished."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.model import BATCHING, LAYOUT, TOKEN_ARRAYS, ModelInfo
from mmprep.format.roles import JUDGED, PAIR, PLAIN

FORMAT = 1
MANIFEST = "manifest.json"
REMAKE = "restore it, or delete it and run the command that made it again with --overwrite"
"""The fix for a damaged file. Unless it is deleted, a recipe takes its folder for current."""
_ASKED_SINGLY = 4
PAGES, CHANNELS = "image-pages", "audio-channels"
"""Samples choose a page or a channel, or list channels. An older release would show others."""
MEDIA_STORE, LINKED_MEDIA = "media-store", "linked-media"
"""The records of encoded parts, or of shards, do not hold their media."""
DENSE_PARTS = "dense-parts"
"""Encoded parts are no tars."""
ROLES, LOSS_WEIGHTS = "roles", "loss-weights"
"""Not every sample is one plain document; not every target counts the same."""
FEATURES = frozenset(
    {TOKEN_ARRAYS, BATCHING, PAGES, CHANNELS, MEDIA_STORE, LINKED_MEDIA, DENSE_PARTS}
    | {ROLES, LOSS_WEIGHTS}
)
"""The entries of a manifest's `requires` list that this release can honour, besides layouts."""


class NotFinished(SettingsError):
    """A folder's manifest is missing or damaged."""


class File(Struct, omit_defaults=True):
    name: str
    size: int
    crc32: int
    count: int | None = None
    """The samples or packs in a part. Index files have none."""


class Counts(Struct):
    """`read = kept + rejected + unselected`."""

    read: int
    kept: int
    rejected: int
    unselected: int = 0


class PackCounts(Counts):
    emitted: int = 0
    """The samples in the training shards, repeats included."""
    validation: int = 0
    """Those of the kept samples that are held out."""


class Manifest(Struct, kw_only=True, tag_field="stage"):
    format: int = FORMAT
    requires: list[str] = []
    version: str
    settings: dict[str, Any]
    inputs: dict[str, Any]
    """Digests of what was read. With the settings, they decide whether the folder is current."""
    versions: dict[str, str] | UnsetType = UNSET
    """Of the input files that are not digested whole, such as media. They decide that too, but are
    no part of `digest`: if a touched file gives the same samples, the next stage stays current."""
    counts: Counts
    reasons: dict[str, int]
    """Rejected records, by reason."""
    notes: dict[str, int]
    """Kept records to which something worth knowing happened, by what."""
    parts: list[File]
    indexes: list[File]

    @classmethod
    def stage(cls) -> str:
        return str(cls.__struct_config__.tag)

    def command(self) -> str:
        """The one that wrote it."""
        return self.stage()

    def digest(self) -> str:
        """Identifies the content, wherever the folder lies."""
        return digest([self.inputs, self.parts])

    def contradiction(self) -> str | None:
        """It has no checksum of its own, but says twice what readers depend on."""
        if any(part.count is None or part.count < 1 for part in self.parts):
            return "a part has no count"
        return None

    def _listed(self) -> int:
        return sum(part.count or 0 for part in self.parts)


class IngestManifest(Manifest, kw_only=True, tag="ingest"):
    locations: list[str] = []
    """How the URLs of media begin that the user has allowed to be read."""

    def contradiction(self) -> str | None:
        if self._listed() != self.counts.kept:
            return f"its parts count {self._listed():,} samples, not {self.counts.kept:,}"
        return super().contradiction()


class ReferenceModel(Struct, frozen=True):
    """The one whose log-probabilities all preference documents have."""

    name: str
    digest: str


class EncodeManifest(Manifest, kw_only=True, tag="encode"):
    model: ModelInfo
    vocabulary: str | None = None
    """A digest of each id's token. Generation data and older folders have none."""
    encoder: str | None = None
    """A digest of the settings, the model and the code. While it stays, documents can be reused."""
    roles: dict[str, int] | UnsetType = UNSET
    """Its documents by role, unless each sample is one plain document."""
    reference: ReferenceModel | UnsetType = UNSET

    def is_precomputed(self) -> bool:
        return "reference_logprobs" in self.settings

    def command(self) -> str:
        return "precompute" if self.is_precomputed() else "encode"

    def is_judged(self) -> bool:
        return any(role in JUDGED for role in self.document_roles())

    def document_roles(self) -> list[str]:
        """Older folders do not list them, but have a second document for each pair."""
        if self.roles is not UNSET:
            return list(self.roles)
        pairs = 0 if self.model.generation else self._listed() - self.counts.kept
        return [PLAIN] * (pairs < self.counts.kept) + [*PAIR] * (pairs > 0)

    def contradiction(self) -> str | None:
        most = 2 * self.counts.kept if self.roles is UNSET else sum(self.roles.values())
        if not self.counts.kept <= self._listed() <= most:
            return f"its parts count {self._listed():,} documents for {self.counts.kept:,} samples"
        return super().contradiction()


class Source(Struct):
    """One encoded folder's share of a mixture, repeats included."""

    path: str
    weight: float
    samples: int
    tokens: int
    targets: int
    model: ModelInfo
    name: str = ""
    held_out: bool = False
    """Whether it is a held-out set, which lies whole in the validation shards."""
    excluded: int = 0
    """Its samples that were left out by id. Like the next, they count as `unselected`."""
    overlapping: int = 0
    """Those that were left out for sharing media, a record or a value with a held-out set."""
    roles: list[str] | UnsetType = UNSET
    """Those of its encoded folder's documents, unless all are plain. Older folders have none."""

    def __post_init__(self) -> None:
        self.name = self.name or self.path  # Older folders have no names.


class Cuts(Struct):
    """What `--overlong` did to the kept samples, each counted once."""

    samples: int = 0
    pieces: int = 0
    """The documents that they became."""
    tokens: int = 0
    """This and the next two count what was lost."""
    targets: int = 0
    media_items: int = 0


class HeldOut(Struct):
    """The validation shards, in the terms in which the manifest describes the training ones."""

    packs: int
    tokens: int
    targets: int
    fill: float
    fill_bound: float
    sources: list[Source]


class Link(Struct):
    """From linked shards to an encoded folder."""

    path: str
    """Where it lay."""
    relative: str | None
    """From the shards' folder, if both lay on one machine or in one bucket."""

    def followed(self, shards: str) -> str:
        """The two folders may have moved together, or the shards alone."""
        if self.relative is None:
            return self.path
        beside = storage.absolute(storage.join(storage.real(shards), self.relative))
        found = (f for f in (beside, self.path) if storage.exists(storage.join(f, MANIFEST)))
        return next(found, beside)


class PackManifest(Manifest, kw_only=True, tag="pack"):
    counts: PackCounts
    layout: str = "packed"
    packs: int
    seq_len: int
    align: int
    tokens: int
    targets: int
    fill: float
    fill_bound: float = 1.0
    """No arrangement of these samples under these settings is fuller."""
    cuts: Cuts = field(default_factory=Cuts)
    model: ModelInfo
    vocabulary: str | None = None
    sources: list[Source]
    validation: HeldOut | None = None
    links: list[Link] | UnsetType = UNSET
    """With `--media link`, for each of `sources`."""
    reference: ReferenceModel | UnsetType = UNSET

    def roles_in(self, held_out: bool) -> set[str]:
        """Of the training shards, or of the validation shards."""
        sources = (self.validation if held_out and self.validation else self).sources
        return {role for source in sources if source.samples for role in source.roles or [PLAIN]}

    def validation_shards(self) -> list[File]:
        """They are kept out of `parts`, so that no reader trains on them by mistake."""
        return [file for file in self.indexes if file.count is not None]

    def contradiction(self) -> str | None:
        held, sizes = self.validation_shards(), {file.name: file.size for file in self.indexes}
        for shard in self.parts + held:
            if sizes.get(f"{shard.name}.idx") != 8 * ((shard.count or 0) + 1):
                return f"it lists no index for the {shard.count} packs of {shard.name}"
        packs = self.packs + (self.validation.packs if self.validation else 0)
        if (listed := self._listed() + sum(shard.count or 0 for shard in held)) != packs:
            return f"its shards count {listed:,} packs, not {packs:,}"
        return super().contradiction()


class _FormatHeader(Struct):
    format: int
    stage: str
    requires: list[str] = []


M = TypeVar("M", bound=Manifest)


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def dump_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n"


def read_any_manifest(folder: str) -> Manifest:
    path = storage.join(storage.absolute(folder), MANIFEST)
    if not storage.exists(path):
        if not storage.is_folder(folder):
            raise SettingsError(f"{folder} is not a folder; give the output folder of a stage")
        if inner := _stages_within(folder):
            raise SettingsError(f"{folder} is not itself a stage's output; did you mean {inner}?")
        raise NotFinished(
            f"{folder} has no {MANIFEST}, so it is unfinished or not mmprep's; "
            "run the command that writes it again, and it resumes"
        )
    data = storage.read(path)
    try:
        header = msgspec.json.decode(data, type=_FormatHeader)
        unknown = sorted({n for n in header.requires if not n.startswith(LAYOUT)} - FEATURES)
        if header.format > FORMAT or unknown:
            needs = ", ".join(unknown) or f"format {header.format}"
            raise SettingsError(f"it needs {needs}, unknown to this release; upgrade mmprep")
        manifest: Manifest = msgspec.json.decode(
            data, type=IngestManifest | EncodeManifest | PackManifest
        )
    except SettingsError as error:
        raise SettingsError(f"{folder} cannot be opened: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise NotFinished(
            f"{path} is damaged or not mmprep's ({error}); restore it, or use another folder"
        ) from None
    return manifest


def _stages_within(folder: str) -> str:
    """Of a recipe's output, or of a dataset's folder in it, those that are finished."""
    paths = (storage.join(folder, name) for name in ("samples", "encoded", "shards"))
    return " or ".join(path for path in paths if storage.exists(storage.join(path, MANIFEST)))


def read_manifest(folder: str, kind: type[M]) -> M:
    """The manifest of a finished folder that the given stage wrote."""
    manifest = read_any_manifest(folder)
    if not isinstance(manifest, kind):
        raise SettingsError(
            f"{folder} is the output of `mmprep {manifest.stage()}`; "
            f"give the output of `mmprep {kind.stage()}`"
        )
    return manifest


def require_unchanged(folder: str, expected: str) -> None:
    """Call it after reading from a folder whose manifest had this digest.

    A stage removes the manifest before it touches a part, so that one file answers for them all.
    """
    if _digest_at(folder, storage.version_of(storage.join(folder, MANIFEST))) != expected:
        raise RunError(
            f"{folder} was replaced while it was being read; let the command that writes it "
            "finish, then start again"
        )


@contextmanager
def reading(digests: Mapping[str, str]) -> Iterator[None]:
    """`require_unchanged` for each folder at the end, also to explain a failure."""

    def check() -> None:
        first = next(iter(digests))
        list(storage.each(lambda entry: require_unchanged(*entry), digests.items(), first))

    try:
        yield
    except (RunError, OSError):
        check()
        raise
    check()


@lru_cache(1024)
def _digest_at(folder: str, version: str) -> str | None:
    try:
        return read_any_manifest(folder).digest()
    except (SettingsError, FileNotFoundError):
        return None


def read_listed(folder: str, file: File) -> bytes:
    """All of a file, checked against the manifest's entry for it."""
    path = storage.join(folder, file.name)
    try:
        data = storage.read(path)
    except FileNotFoundError:
        raise RunError(f"{path} is gone; {REMAKE}") from None
    if storage.crc32(data) != file.crc32:
        raise RunError(f"{path} is damaged or was replaced: it fails its checksum; {REMAKE}")
    return data


def is_whole(folder: str, file: File) -> bool:
    return storage.file_size(storage.join(folder, file.name)) == file.size


def require_consistent(folder: str, manifest: Manifest) -> None:
    if problem := manifest.contradiction():
        raise RunError(
            f"{storage.join(folder, MANIFEST)} is damaged: {problem}; restore it, or run the "
            "command that made it again with --overwrite"
        )


def require_whole(folder: str, manifest: Manifest) -> None:
    """Check that every listed file is there at its size. Reads no content."""
    require_consistent(folder, manifest)
    files = manifest.parts + manifest.indexes
    listed = storage.sizes_in(folder) if len(files) > _ASKED_SINGLY else {}
    files = [file for file in files if listed.get(file.name) != file.size]
    checks = storage.each(partial(is_whole, folder), files, folder)
    for file, whole in zip(files, checks, strict=True):
        if not whole:
            raise RunError(
                f"{storage.join(folder, file.name)} is missing or not {file.size:,} bytes long; "
                "restore it, or run the command that made it again with --overwrite"
            )
