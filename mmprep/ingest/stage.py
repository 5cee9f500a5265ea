"""The `ingest` stage, and the checks of its settings that need the input files."""

import os.path
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from mmprep import storage
from mmprep.errors import BadSample, RunError, SettingsError
from mmprep.format.manifest import CHANNELS, LOSS_WEIGHTS, PAGES, IngestManifest
from mmprep.format.rejects import Reject
from mmprep.format.samples import SampleTable
from mmprep.format.unselected import LEFT_OUT
from mmprep.ingest.dialects.builder import SampleBuilder
from mmprep.ingest.filters.dedup import mark_repeats
from mmprep.ingest.filters.recaption import Recaption, overrides_for
from mmprep.ingest.filters.transform import RecordTransform, split_transform
from mmprep.ingest.inputs import Given, InputFiles
from mmprep.ingest.inputs.indexes import IndexExpander
from mmprep.ingest.locate.advice import advise
from mmprep.ingest.locate.paths import (
    Awaited,
    MediaLocator,
    MediaReference,
    index_names,
    parse_redirect,
    remote_locations,
)
from mmprep.ingest.locate.resolver import MediaResolver
from mmprep.ingest.parse import RecordParser, batches
from mmprep.ingest.plan import IngestPart, parse_fraction, plan_parts, sample_parts
from mmprep.ingest.readers.base import AnnotationFile
from mmprep.ingest.readers.containers import CONTAINERS
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.settings import IngestSettings
from mmprep.jobs.output import PartOutput
from mmprep.jobs.stage import Stage, StagePlan
from mmprep.query.lookup import path_to, require_somewhere
from mmprep.query.where import WhereFilter
from mmprep.settings import suggest

_NOTE_OF = {
    PAGES: "image that is one page of its file",
    CHANNELS: "sound that is one channel of its file, or a file for each channel",
    LOSS_WEIGHTS: "record with a loss weight",
}
"""The notes by which the parts tell `finish` what the manifest `requires`."""


class IngestStage(Stage[IngestPart, IngestManifest]):
    manifest_type = IngestManifest
    patterns = ("samples-*.parquet", "media-*.bin")
    settings: IngestSettings

    def __init__(self, files: Given, settings: IngestSettings, base: str = "") -> None:
        """`files` may be the records themselves, which are then read at once.

        `base` stands in for the working directory in redirects, --transform and --recaption.
        """
        self.rules = [parse_redirect(rule, base) for rule in settings.redirect]
        self.settings = settings = _checked_settings(settings, base).replace(
            redirect=["=".join(rule) for rule in self.rules]
        )
        self.fraction = parse_fraction(settings.fraction)
        builder, where = SampleBuilder(settings), list(map(WhereFilter, settings.where))
        wanted = [source for sources in builder.columns.values() for source in sources]
        expander = IndexExpander(settings, self.rules, wanted)
        self._given = InputFiles.of(files, settings)
        self.sources = expander.sources(self._given.files)
        if self._given.unfetched and self._looks_at_media():
            self._given.fetch_all()
            self.sources = expander.sources(self._given.files)
        self.transform = RecordTransform.read(settings.transform) if settings.transform else None
        tables = () if self.transform else self.sources  # A transform may add any column.
        _require_columns(tables, "--column", wanted)
        _require_columns(tables, "--keep", builder.keep.values())
        self.recaptions = recaptions(self.sources, settings.recaption)
        self._parser = RecordParser(settings, builder, where, self.recaptions, self.transform)
        self._lookups = [*(lookup for test in where for lookup in test.lookups), *builder.lookups]
        for lookup in self._lookups:
            _require_columns(tables, lookup.flag, [lookup.name])
        roots = {source.roots for source in self.sources if settings.by_name}
        folders = [
            f for source in self.sources for f in (os.path.dirname(source.name), *source.roots)
        ]
        folders += [new for _, new in self.rules]
        self.locations = remote_locations(folders, settings.allow_remote)
        self.names = {group: index_names(group) for group in roots}

    def _looks_at_media(self) -> bool:
        """Whether the media must be there before a part is run."""
        rooted = any(
            s.container == "lhotse" or s.name not in self._given.files for s in self.sources
        )
        return bool(rooted or self.settings.by_name or self.settings.dedup)

    @property
    def fetches(self) -> bool:
        """Whether reading a record may download its media."""
        return bool(self._given.unfetched or self.settings.allow_remote)

    def prepare(self) -> None:
        if self.settings.limit and self._given.unfetched:
            self._fetched(self.plan().parts)
            self._given.unfetched = []
        self._given.fetch_all()

    def _fetched(self, parts: Sequence[IngestPart]) -> Sequence[IngestPart]:
        """The same parts, once the Hub's media that they name is here."""

        def locate(awaited: Awaited) -> None:
            for part in parts:
                locator = replace(self._locator(part), check=True, awaited=awaited)
                for reference in (r for _, listed in self._references(part) for r in listed):
                    if reference.data is None:
                        with suppress(BadSample):  # The run itself will reject it.
                            locator.locate(reference)

        self._given.fetch_named(locate)
        return parts

    def plan(self) -> StagePlan[IngestPart]:
        def check(records: Iterator[Any]) -> None:
            changed = self.transform.each(records) if self.transform else records
            require_somewhere(self._lookups, changed)

        plan = plan_parts(self.sources, self.fraction, self.settings.limit, check)
        if self.settings.dedup:
            plan.parts = mark_repeats(plan.parts, self._parser, self._locator)
        plan.tally.notes.update(self._given.notes)
        plan.sample = lambda many: self._fetched(sample_parts(plan.parts, many))
        return plan

    def inputs(self) -> dict[str, Any]:
        # A list: the files' order decides the parts' numbers.
        annotations = [[source.name, _digest(source), *source.roots] for source in self.sources]
        beside = [stream for source in self.sources for stream in source.beside]
        beside += [recaption.stream for recaption in self.recaptions.values() if recaption.stream]
        captions = {
            path: storage.content_digest(path) for path in {stream.path for stream in beside}
        }
        code = {"transform": self.transform.digest()} if self.transform else {}
        return {"annotations": annotations, "captions": dict(sorted(captions.items())), **code}

    def versions(self) -> dict[str, str]:
        """A copy of a pipe is new each time, so all of it is digested. A Hub file never changes."""
        large = [
            source
            for source in self.sources
            if CONTAINERS[source.container].holds_media
            and not (source.name.startswith("hf://") and source.name != source.stream.path)
        ]
        paths = [source.stream.path for source in large]
        sizes = storage.each(storage.file_size, paths, paths[0]) if paths else ()
        return {
            source.name: source.version if source.name == path else storage.content_digest(path)
            for source, path, size in zip(large, paths, sizes, strict=True)
            if (size or 0) > storage.DIGESTED_WHOLE
        }

    def run(self, part: IngestPart, out: PartOutput) -> None:
        table, left_out = SampleTable(), Counter[str]()
        with ExitStack() as stack:
            locator, name = self._locator(part), f"media-{part.number:06d}.bin"
            resolver = MediaResolver(locator, self.settings.allow_remote, out, name, stack)
            for batch in batches(self._parser.parse(part, left_out)):
                faults = resolver.resolve(
                    [[] if bad else context.references for _, context, bad in batch]
                )
                kept = []
                for (sample, context, bad), fault in zip(batch, faults, strict=True):
                    if error := bad or fault:
                        out.reject(sample, error)
                    else:
                        if self.names and any(
                            reference.searched for reference in context.references
                        ):
                            context.notes.add("media looked for by its base name")
                        out.keep(context.notes)
                        kept.append(sample)
                table.add(kept, locator.sizes)
                locator.sizes.clear()
                out.advance(len({sample.record for sample, _, _ in batch}))
            resolver.finish()
        tally = out.receipt.tally
        tally.unselected += left_out.total()
        tally.notes.update({LEFT_OUT + cause: count for cause, count in left_out.items()})
        tally.notes.update({_NOTE_OF[feature]: count for feature, count in table.requires.items()})
        out.advance(left_out.total())
        if storage.version_of((source := part.chunk.source).stream.path) != source.version:
            raise RunError(f"{source.name} changed while it was read; run again with --overwrite")
        if table.count:
            name = f"samples-{part.number:06d}.parquet"
            with out.open(name) as file:
                file.write(table.dump())
            out.list_part(name, file, table.count)

    def _locator(self, part: IngestPart) -> MediaLocator:
        source = part.chunk.source
        names = self.names.get(source.roots, {})
        return MediaLocator(
            source.roots, self.rules, self.settings.check_media, names, self.locations
        )

    def require_independent(self, output: str) -> None:
        moved = storage.join(output, "media-").encode()
        if any(name.startswith("media-") for name in storage.names_in(output)):
            for source in self.sources:
                if source.container == "jsonl" and any(moved in b for b in source.stream.blocks()):
                    raise SettingsError(
                        f"{source.name} refers to media that only {output} holds; choose another "
                        "output folder"
                    )

    def finish(self, plan: StagePlan[IngestPart], **common: Any) -> IngestManifest:
        requires = [feature for feature, note in _NOTE_OF.items() if note in common["notes"]]
        return IngestManifest(**common, requires=requires, locations=list(self.locations))

    def advice(self, plan: StagePlan[IngestPart], rejects: Iterable[Reject]) -> list[str]:
        return advise(plan.parts, rejects, self._references, self._locator)

    def _references(self, part: IngestPart) -> Iterator[tuple[int, list[MediaReference]]]:
        return (
            (sample.record, context.references) for sample, context, _ in self._parser.parse(part)
        )


def _digest(source: AnnotationFile) -> str:
    return storage.content_digest(source.stream.path, CONTAINERS[source.container].holds_media)


def _checked_settings(settings: IngestSettings, base: str) -> IngestSettings:
    """With absolute paths, so that the saved settings mean the same from any working directory."""
    for root in settings.media_root:
        if root.startswith(("http:", "https:", "hf:")):
            continue
        try:
            storage.media_size(folder := storage.join(storage.absolute(root), ""))
        except BadSample as error:
            raise SettingsError(f"--media-root {error}") from None
        if not storage.is_folder(folder if storage.in_zip(folder) else storage.absolute(root)):
            raise SettingsError(f"--media-root {root} is not a folder; correct it")
    try:
        b"a".decode(settings.encoding or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise SettingsError(
            f"unknown --encoding {settings.encoding!r}; give a name such as cp1252 or gbk"
        ) from None
    recaption = settings.recaption and storage.absolute(storage.join(base, settings.recaption))
    if recaption and not storage.exists(recaption):
        raise SettingsError(f"--recaption {recaption} is not a file or a folder; correct it")
    roots = [storage.absolute(root) for root in settings.media_root]
    # All stages share a recipe's seed. A new one must redo ingest only if it draws prompts.
    seed = settings.seed if len(settings.user) > 1 else 0
    transform = settings.transform
    if transform is not None:
        path, function = split_transform(transform)
        transform = f"{storage.absolute(storage.join(base, os.path.expanduser(path)))}:{function}"
    return settings.replace(media_root=roots, recaption=recaption, seed=seed, transform=transform)


def _require_columns(sources: Sequence[AnnotationFile], flag: str, names: Iterable[str]) -> None:
    """Checked only if all files are tables, since in JSON any record may bring a new key."""
    if sources and all(source.columns for source in sources):
        columns = {name for source in sources for name in source.columns or ()}
        for name in names:
            if not path_to(name, columns):
                raise SettingsError(
                    f"{flag}: {sources[0].name} has no column {name!r}; {suggest(name, columns)}"
                )


def recaptions(sources: Sequence[AnnotationFile], given: str | None) -> dict[str, Recaption]:
    if not given:
        return {}
    paths = {source.name: overrides_for(source.name, given) for source in sources}
    if not any(paths.values()):
        example = os.path.basename(sources[0].name) if sources else "NAME"
        raise SettingsError(f"--recaption {given} holds no file such as {example}.json; correct it")
    streams = {path: FileStream.of(path).as_text(None) for path in paths.values() if path}
    return {name: Recaption(streams[path] if path else None) for name, path in paths.items()}
