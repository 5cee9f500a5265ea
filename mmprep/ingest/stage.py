"""The `ingest` stage."""

import os.path
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.manifest import IngestManifest
from mmprep.format.rejects import Reject
from mmprep.format.samples import SampleTable
from mmprep.ingest.advice import advise
from mmprep.ingest.checks import checked, recaptions, require_columns
from mmprep.ingest.containers.base import Source
from mmprep.ingest.containers.stream import Stream
from mmprep.ingest.containers.table import CONTAINERS
from mmprep.ingest.dialects.reader import RecordReader
from mmprep.ingest.drafts import Drafter, batches
from mmprep.ingest.gather import Gatherer
from mmprep.ingest.inputs import Given, Inputs
from mmprep.ingest.lookup import require_somewhere
from mmprep.ingest.paths import Locator, index_names, parse_redirect, remote_locations
from mmprep.ingest.plan import LEFT_OUT, IngestPart, parse_fraction, plan_parts, sample_parts
from mmprep.ingest.references import Reference
from mmprep.ingest.repeats import with_repeats
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.sources import Finder
from mmprep.ingest.where import Where
from mmprep.jobs.output import PartOutput
from mmprep.jobs.stage import Stage, StagePlan


class IngestStage(Stage[IngestPart, IngestManifest]):
    manifest_type = IngestManifest
    patterns = ("samples-*.parquet", "media-*.bin")
    settings: IngestSettings

    def __init__(self, files: Given, settings: IngestSettings, base: str = "") -> None:
        """`files` may be the records themselves, which are then read at once.

        `base` stands in for the working directory in redirects and --recaption.
        """
        self.rules = [parse_redirect(rule, base) for rule in settings.redirect]
        self.settings = settings = checked(settings, base).replace(
            redirect=["=".join(rule) for rule in self.rules]
        )
        self.fraction = parse_fraction(settings.fraction)
        reader, where = RecordReader(settings), list(map(Where, settings.where))
        wanted = [source for sources in reader.columns.values() for source in sources]
        finder = Finder(settings, self.rules, wanted)
        self._given = Inputs.of(files, settings)
        self.sources = finder.sources(self._given.files)
        require_columns(self.sources, "--column", wanted)
        require_columns(self.sources, "--keep", reader.keep.values())
        self.recaptions = recaptions(self.sources, settings.recaption)
        self._drafter = Drafter(settings, reader, where, self.recaptions)
        self._lookups = [*(own for test in where for own in test.lookups), *reader.lookups]
        for lookup in self._lookups:
            require_columns(self.sources, lookup.flag, [lookup.name])
        roots = {own.roots for own in self.sources if settings.by_name}
        folders = [f for own in self.sources for f in (os.path.dirname(own.name), *own.roots)]
        folders += [new for _, new in self.rules]
        self.locations = remote_locations(folders, settings.allow_remote)
        self.names = {own: index_names(own) for own in roots}

    def plan(self) -> StagePlan[IngestPart]:
        check = partial(require_somewhere, self._lookups)
        plan = plan_parts(self.sources, self.fraction, self.settings.limit, check)
        if self.settings.dedup:
            plan.parts = with_repeats(plan.parts, self._drafter, self._locator)
        plan.tally.notes.update(self._given.notes)
        plan.sample = partial(sample_parts, plan.parts)
        return plan

    def inputs(self) -> dict[str, Any]:
        # A list: the files' order decides the parts' numbers.
        annotations = [[own.name, _digest(own), *own.roots] for own in self.sources]
        beside = [own.layout for own in self.sources if isinstance(own.layout, Stream)]
        beside += [own.stream for own in self.recaptions.values() if own.stream]
        captions = {path: storage.content_digest(path) for path in {own.path for own in beside}}
        return {"annotations": annotations, "captions": dict(sorted(captions.items()))}

    def run(self, part: IngestPart, out: PartOutput) -> None:
        table, left_out = SampleTable(), Counter[str]()
        with ExitStack() as stack:
            locator, name = self._locator(part), f"media-{part.number:06d}.bin"
            gatherer = Gatherer(locator, self.settings.allow_remote, out, name, stack)
            for batch in batches(self._drafter.drafts(part, left_out)):
                faults = gatherer.settle([[] if bad else own.references for _, own, bad in batch])
                kept = []
                for (sample, reading, bad), fault in zip(batch, faults, strict=True):
                    if error := bad or fault:
                        out.reject(sample, error)
                    else:
                        if self.names and any(own.searched for own in reading.references):
                            reading.notes.add("media looked for by its base name")
                        out.keep(reading.notes)
                        kept.append(sample)
                table.add(kept, locator.sizes)
                locator.sizes.clear()
                out.advance(len(batch))
            gatherer.finish()
        tally = out.receipt.tally
        tally.unselected += left_out.total()
        tally.notes.update({LEFT_OUT + cause: count for cause, count in left_out.items()})
        out.advance(left_out.total())
        if storage.version_of((source := part.chunk.source).stream.path) != source.version:
            raise RunError(f"{source.name} changed while it was read; run again with --overwrite")
        if table.count:
            name = f"samples-{part.number:06d}.parquet"
            with out.open(name) as file:
                file.write(table.dump())
            out.list_part(name, file, table.count)

    def _locator(self, part: IngestPart) -> Locator:
        source = part.chunk.source
        names = self.names.get(source.roots, {})
        return Locator(source.roots, self.rules, self.settings.check_media, names, self.locations)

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
        return IngestManifest(**common, locations=list(self.locations))

    def advice(self, plan: StagePlan[IngestPart], rejects: Iterable[Reject]) -> list[str]:
        return advise(plan.parts, rejects, self._references, self._locator)

    def _references(self, part: IngestPart) -> Iterator[tuple[int, list[Reference]]]:
        return ((sample.record, own.references) for sample, own, _ in self._drafter.drafts(part))


def _digest(source: Source) -> str:
    return storage.content_digest(source.stream.path, CONTAINERS[source.container].holds_media)
