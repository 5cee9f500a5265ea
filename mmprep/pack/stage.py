"""The `pack` stage."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.encoded import require_own
from mmprep.format.manifest import (
    LINKED_MEDIA,
    LOSS_WEIGHTS,
    ROLES,
    File,
    HeldOut,
    Link,
    PackCounts,
    PackManifest,
    reading,
)
from mmprep.format.media_store import MediaFinder
from mmprep.format.records import end_tar
from mmprep.format.roles import PLAIN
from mmprep.format.shards import (
    USE,
    VALIDATION,
    checksums_name,
    costs_name,
    dump_checksums,
    dump_costs,
    dump_offsets,
    offsets_name,
    pack_key,
    reader_indexes,
    uses_name,
)
from mmprep.format.unselected import UNSELECTED
from mmprep.format.work import USUAL_SIZES
from mmprep.jobs.folder import OutputFolder
from mmprep.jobs.options import RunOptions
from mmprep.jobs.output import PartOutput
from mmprep.jobs.stage import Stage, StagePlan
from mmprep.jobs.tally import Totals
from mmprep.pack.catalogue import Catalogue
from mmprep.pack.curate.curator import Curator
from mmprep.pack.document import StoredDocument
from mmprep.pack.mixture import (
    Input,
    named,
    reference_of,
    require_compatible,
    require_one_loss,
    source_names,
    with_loss_weights,
)
from mmprep.pack.plan import PackPlan, ShardPlan, plan_apart, plan_packs, plan_shards
from mmprep.pack.select import Subset, read_lists, select
from mmprep.pack.settings import PackSettings
from mmprep.pack.writer import write_pack

_FETCHED_BYTES = 32 << 20
_SHARD_FILES = (
    "shard-*.tar",
    "shard-*.tar.idx",
    "shard-*.tar.crc",
    "shard-*.tar.uses",
    "shard-*.tar.cost",
)


class PackStage(Stage[ShardPlan, PackManifest]):
    manifest_type = PackManifest
    patterns = (
        UNSELECTED,
        *(*_SHARD_FILES, *reader_indexes([])),
        *(VALIDATION + name for name in (*_SHARD_FILES, "wids-meta.json")),
    )
    settings: PackSettings

    def __init__(self, mixture: Sequence[Input], settings: PackSettings) -> None:
        if all(source.held_out for source in mixture):
            raise SettingsError("there is nothing to pack; name an encoded folder to train on")
        require_compatible([(source.folder, source.manifest.model) for source in mixture])
        self.model = mixture[0].manifest.model
        if self.model.generation:
            if settings.overlong != "reject":
                raise SettingsError("generation data is not cut; encode with --model NAME@LENGTH")
            settings = settings.replace(layout="rows")
        self._remarks = [] if settings.mix_roles else require_one_loss(mixture)
        self.mixture = with_loss_weights(named(mixture), settings.loss_weight)
        self.settings = settings
        self.lists = read_lists(self.mixture, settings.exclude_ids)
        self.curator = Curator(self.mixture, settings)
        self._listing: bytes | None = None
        read = [*mixture, *self.curator.benchmarks]
        self._digests = {source.folder: source.manifest.digest() for source in read}
        self.tars = [
            storage.join(source.folder, part.name)
            for source in mixture
            for part in source.manifest.parts
        ]
        self._owners = np.arange(len(mixture)).repeat([len(s.manifest.parts) for s in mixture])
        """For each of `tars`, its input."""
        stated = (source.manifest.model.sizes for source in mixture)
        self._sizes = next((sizes for sizes in stated if sizes), USUAL_SIZES)
        self._reference = reference_of(mixture)
        self._finder = MediaFinder([source.folder for source in mixture])
        self._links: list[Link] = []

    def __getstate__(self) -> dict[str, Any]:
        """Workers have no use for the list of what was left out, which may be long."""
        return {**vars(self), "_listing": None}

    def expect(self, output: str, options: RunOptions) -> None:
        if self.settings.media == "link":
            folders = [storage.real(source.folder) for source in self.mixture]
            self._links = [Link(f, storage.relative(f, storage.real(output))) for f in folders]

    def plan(self) -> StagePlan[ShardPlan]:
        with reading(self._digests):
            catalogue = Catalogue(self.mixture, self.settings)
            chosen = select(self.mixture, catalogue, self.settings, self.lists, self.curator)
        self._listing = chosen.listing
        train = plan_packs(catalogue, chosen.train.uses, self.settings)
        held = plan_apart(catalogue, chosen.validation.uses, self.settings)
        shards = plan_shards(catalogue, train, self.settings)
        shards += plan_shards(catalogue, held, self.settings, VALIDATION, len(train))
        facts = {
            "counts": {"emitted": chosen.train.samples, "validation": chosen.validation.samples},
            "figures": self._figures(chosen.train, train),
            "validation": HeldOut(**self._figures(chosen.validation, held)) if held else None,
            "cuts": chosen.cuts,
        }
        if any(source.manifest.reference for source in self.mixture):
            why = (
                "some samples were cut" * bool(chosen.cuts.samples)
                or "an input has no log-probabilities"
            )
            if chosen.cuts.samples or not self._reference:
                note = f"DPO will need its reference model after all, since {why}"
                chosen.tally.notes[note] = chosen.cuts.samples or chosen.tally.kept
        return StagePlan(shards, "packs", tally=chosen.tally, facts=facts)

    def _figures(self, subset: Subset, packs: PackPlan) -> dict[str, Any]:
        tokens = sum(source.tokens for source in subset.sources)
        rows = tokens / self.settings.seq_len
        return {
            "packs": len(packs),
            "tokens": tokens,
            "targets": sum(source.targets for source in subset.sources),
            "fill": round(rows / max(len(packs), 1), 6),
            "fill_bound": round(rows / max(packs.fewest, 1), 6),
            "sources": subset.sources,
        }

    def inputs(self) -> dict[str, Any]:
        mixture, names = self.mixture, [source.name for source in self.mixture]
        derived = source_names([source.folder for source in mixture], [""] * len(mixture))
        optional: dict[str, list[Any]] = {
            # Not those that follow from the folders, which may move.
            "names": [a if a != b else None for a, b in zip(names, derived, strict=True)],
            "held-out sets": [source.held_out or None for source in mixture],
            "validation shares": [source.validation for source in mixture],
            "validation fields": [source.validation_by for source in mixture],
            "loss weights": [None if s.loss_weight == 1 else s.loss_weight for s in mixture],
            "places of the encoded folders": [link.relative or link.path for link in self._links],
            "benchmarks": [source.manifest.digest() for source in self.curator.benchmarks],
            "excluded ids": [id_list.digest() for id_list in self.lists],
        }
        return {
            "encoded samples": [source.manifest.digest() for source in mixture],
            "weights": [source.weight for source in mixture],
        } | {key: values for key, values in optional.items() if any(v is not None for v in values)}

    def _packs(self, part: ShardPlan) -> Iterator[list[StoredDocument]]:
        """Each one's documents. Those of many are fetched together, in the order of the disk."""
        places, tars, owners = part.places[part.documents], self.tars, self._owners.tolist()
        weights = [source.loss_weight for source in self.mixture]

        def load(data: bytes, place: tuple[int, int, int, int]) -> StoredDocument:
            tar, offset, _, cut = place
            whole = StoredDocument.load(data, tars[tar], offset)
            require_own(whole)
            if (weight := weights[owners[tar]]) != 1:
                whole.meta.documents[0].scale_loss(weight)
            for item in whole.meta.media:
                item.store = owners[tar]
            return whole.cut(part.cuts[cut], self.model) if cut else whole

        def fetched() -> Iterator[StoredDocument]:
            rounds = places["head_size"].cumsum(dtype=np.int64) // _FETCHED_BYTES
            for some in np.split(places, np.flatnonzero(np.diff(rounds)) + 1):
                listed = some.tolist()
                ranges = [(tars[tar], offset, size) for tar, offset, size, _ in listed]
                yield from map(load, storage.read_ranges(ranges), listed)

        documents = fetched()
        return (list(islice(documents, count)) for count in np.diff(part.bounds).tolist())

    def run(self, part: ShardPlan, out: PartOutput) -> None:
        offsets, checksums, costs = [0], list[int](), list[float]()
        with reading(self._digests), out.open(part.name) as tar:
            for number, documents in enumerate(self._packs(part), part.first_pack):
                given = documents, self.settings, self.model, self._finder
                checksums.append(write_pack(tar, pack_key(number), *given))
                offsets.append(tar.size)
                costs.append(self._cost(documents))
                out.advance()
            end_tar(tar)
        out.list_part(part.name, tar, part.count)
        out.write_index(offsets_name(part.name), dump_offsets(offsets))
        out.write_index(checksums_name(part.name), dump_checksums(checksums))
        out.write_index(costs_name(part.name), dump_costs(costs))
        if len(self.mixture) > 1 or part.repeats is not None:
            out.write_index(uses_name(part.name), self._uses(part))

    def _cost(self, documents: Sequence[StoredDocument]) -> float:
        sizes, lengths = self._sizes, [document.length for document in documents]
        if self.settings.layout == "packed":  # The padding is computed too, as part of the last.
            lengths[-1] += self.settings.seq_len - sum(lengths)
        done = self.model.features
        media = (item for d in documents for item in d.meta.media if item.kind not in done)
        return sizes.decoder_work(lengths) + sum(map(sizes.encoder_work, media))

    def _uses(self, part: ShardPlan) -> bytes:
        uses = np.zeros(len(part.documents), USE)
        uses["pack"] = np.arange(part.count).repeat(np.diff(part.bounds))
        uses["source"] = self._owners[part.places["tar"][part.documents]]
        uses["repeat"] = 0 if part.repeats is None else part.repeats
        return uses.tobytes()

    def indexes(self, parts: Sequence[File]) -> Mapping[str, bytes]:
        """Other readers would find no media in linked shards, so those are not offered to them."""
        listing = {UNSELECTED: self._listing} if self._listing else {}
        return listing if self._links else {**reader_indexes(*_by_subset(parts)), **listing}

    def remarks(self, totals: Totals, probe: bool) -> list[str]:
        return self._remarks + [
            f"an update of {source.folder} is unfinished, so these shards hold it as it was before"
            for source in self.mixture
            if OutputFolder(source.folder).successor().job()
        ]

    def _requires(self) -> list[str]:
        used = [source for source in self.mixture if source.weight]
        features = {
            LINKED_MEDIA: bool(self._links),
            ROLES: any(set(source.manifest.document_roles()) - {PLAIN} for source in used),
            LOSS_WEIGHTS: any(
                source.loss_weight != 1 or LOSS_WEIGHTS in source.manifest.requires
                for source in used
            ),
        }
        return self.model.requires() + [name for name, needed in features.items() if needed]

    def finish(self, plan: StagePlan[ShardPlan], **common: Any) -> PackManifest:
        train, held = _by_subset(common["parts"])
        common |= {
            "counts": PackCounts(**asdict(common["counts"]), **plan.facts["counts"]),
            "parts": train,
            "indexes": common["indexes"] + held,
        }
        return PackManifest(
            **common,
            **plan.facts["figures"],
            layout=self.settings.layout,
            seq_len=self.settings.seq_len,
            align=self.settings.align,
            cuts=plan.facts["cuts"],
            requires=self._requires(),
            links=self._links or UNSET,
            model=self.model,
            vocabulary=next(filter(None, (s.manifest.vocabulary for s in self.mixture)), None),
            validation=plan.facts["validation"],
            reference=UNSET if plan.facts["cuts"].samples else self._reference,
        )


def _by_subset(shards: Sequence[File]) -> tuple[list[File], list[File]]:
    held = [shard for shard in shards if shard.name.startswith(VALIDATION)]
    return list(shards[: len(shards) - len(held)]), held
