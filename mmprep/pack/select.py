"""Which samples go into the shards and how often, and the account of all the others."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from msgspec import UNSET
from msgspec.structs import astuple

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import Cuts, Source, digest
from mmprep.format.rejects import Reject
from mmprep.format.roles import PLAIN
from mmprep.jobs.tally import Tally
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.catalogue import SAMPLE, Catalogue
from mmprep.pack.curate.curator import Curator
from mmprep.pack.curate.items import MeasuredItems
from mmprep.pack.holdout import field_values, hold_out, overlapping
from mmprep.pack.mixture import MAX_WEIGHT, Input, split_name
from mmprep.pack.settings import PackSettings
from mmprep.pack.truncate import settle_overlong
from mmprep.settings import suggest

_SHOWN = 3


@dataclass(frozen=True)
class IdList:
    name: str
    ids: tuple[str, ...]
    inputs: frozenset[int]
    """Those of the mixture that it applies to."""

    def digest(self) -> str:
        return digest([sorted(self.ids), sorted(self.inputs)])


def read_lists(inputs: Sequence[Input], common: Sequence[str]) -> list[IdList]:
    """`common` are FILE, for all inputs, or NAME=FILE. A file is read once, whoever names it."""
    numbers = {source.name: number for number, source in enumerate(inputs)}
    users: dict[str, set[int]] = {}
    for text in common:
        name, path = split_name(text) if storage.file_size(text) is None else ("", text)
        if name and name not in numbers:
            raise SettingsError(f"--exclude-ids {text} names no input; {suggest(name, numbers)}")
        users.setdefault(path, set()).update([numbers[name]] if name else numbers.values())
    for number, source in enumerate(inputs):
        for path in source.exclude_ids:
            users.setdefault(path, set()).add(number)
    return [
        IdList(path.rpartition("/")[2], _read(path), frozenset(chosen))
        for path, chosen in users.items()
    ]


def _read(path: str) -> tuple[str, ...]:
    if storage.file_size(path) is None:
        raise SettingsError(f"--exclude-ids {path} is not a file; give one with an id on each line")
    try:
        text = storage.read(path).decode("utf-8-sig")
    except UnicodeError:
        raise SettingsError(f"--exclude-ids {path} is not UTF-8 text; save it as that") from None
    return tuple(dict.fromkeys(filter(None, text.replace("\r\n", "\n").split("\n"))))


def excluded(catalogue: Catalogue, lists: Sequence[IdList], notes: Counter[str]) -> Ints:
    """Whether each sample is listed."""
    gone = np.zeros(catalogue.part_starts[-1], bool)
    if lists:
        import pyarrow.compute as pc

        ids = pa.chunked_array(
            [chunk for index in catalogue.indexes(["id"]) for chunk in index["id"].chunks],
            pa.string(),
        )
    for id_list in lists:
        places = pc.index_in(ids, pa.array(id_list.ids, pa.string())).fill_null(-1).to_numpy()
        inputs_with = np.zeros(len(id_list.ids), np.int32)
        for number in id_list.inputs:
            rows = slice(*catalogue.part_starts[catalogue.first_parts[number : number + 2]])
            gone[rows] |= (found := places[rows] >= 0)
            inputs_with[np.unique(places[rows][found])] += 1
        for chosen, what, fix in (
            (inputs_with == 0, "no sample", ""),
            (inputs_with > 1, "samples of several inputs", "; --exclude-ids NAME=FILE takes one"),
        ):
            if len(numbers := np.flatnonzero(chosen)):
                shown = ", ".join(repr(id_list.ids[number][:60]) for number in numbers[:_SHOWN])
                notes[f"id(s) of {id_list.name} match {what}, such as {shown}{fix}"] += len(numbers)
    result: Ints = gone[catalogue.starts(SAMPLE)[:-1]]
    return result


@dataclass(frozen=True)
class Subset:
    uses: Ints
    """How often each sample of the catalogue is used."""
    sources: list[Source]

    @property
    def samples(self) -> int:
        return sum(source.samples for source in self.sources)


@dataclass(frozen=True)
class SampleSelection:
    train: Subset
    validation: Subset
    tally: Tally
    cuts: Cuts
    listing: bytes | None
    """Of the samples that curation left out, if there are any."""


def select(
    inputs: Sequence[Input],
    catalogue: Catalogue,
    settings: PackSettings,
    lists: Sequence[IdList],
    curator: Curator | None = None,
) -> SampleSelection:
    spans = [slice(*edges) for edges in pairwise(catalogue.source_starts)]
    notes = Counter[str]()
    items = MeasuredItems(inputs, curator.benchmarks if curator else ())
    held, listed, shared = _set_aside(inputs, catalogue, settings, lists, items, notes)
    wanted = catalogue.samples_of([n for n, source in enumerate(inputs) if source.weight])
    wanted &= ~(listed | shared)
    listing = None
    if curator:
        wanted, listing = curator.curate(catalogue, items, wanted, notes)
        held = held & wanted
    del items
    fates = settle_overlong(catalogue, wanted, settings)
    usable = np.ones(len(wanted), bool)
    usable[[sample for sample, fate in fates.items() if isinstance(fate, Reject)]] = False
    starts = catalogue.starts(SAMPLE)
    tokens, targets = (catalogue.totals(name, starts) for name in ("length", "targets"))

    uses, shares = np.zeros(len(wanted), np.int16), sum(s.weight for s in inputs if not s.held_out)
    for number, (source, span) in enumerate(zip(inputs, spans, strict=True)):
        random, free = np.random.default_rng([settings.seed, 2, number]), wanted[span] & ~held[span]
        if settings.token_budget and free.any():
            budget = round(settings.token_budget * source.weight / shares)
            candidates = (tokens[span] * usable[span])[free]
            uses[span][free] = _by_tokens(candidates, budget, source.folder, random)
        else:
            uses[span][free] = _by_weight(int(free.sum()), source.weight, random)

    # Only a sample that was drawn is a reject, or a low weight would inflate their share.
    drawn = held | (uses > 0)
    met = [fate for sample, fate in fates.items() if drawn[sample]]
    rejects = [fate for fate in met if isinstance(fate, Reject)]
    cuts = Cuts(*map(sum, zip(*(astuple(f) for f in met if isinstance(f, Cuts)), strict=True)))
    tally = Tally(int((drawn & usable).sum()), int((~drawn).sum()), rejects, dict(+notes))

    def subset(uses: Ints) -> Subset:
        sources = []
        for source, span in zip(inputs, spans, strict=True):
            roles = source.manifest.document_roles()
            sources.append(
                Source(
                    path=source.folder,
                    weight=source.weight,
                    samples=_weighted(usable[span], uses[span]),
                    tokens=_weighted(tokens[span], uses[span]),
                    targets=_weighted(targets[span], uses[span]),
                    model=source.manifest.model,
                    name=source.name,
                    held_out=source.held_out,
                    excluded=int(np.count_nonzero(listed[span])),
                    overlapping=int(np.count_nonzero(shared[span])),
                    roles=roles if set(roles) - {PLAIN} else UNSET,
                )
            )
        return Subset(uses, sources)

    train, validation = subset(uses * usable), subset(held & usable)
    if not train.samples and (listed.any() or shared.any()) and not rejects:
        raise SettingsError(
            f"nothing is left to train on: {listed.sum():,} sample(s) are excluded by id, and "
            f"{shared.sum():,} overlap a held-out set (see --overlap)"
        )
    if validation.samples and not train.samples:
        raise SettingsError("nothing is left to train on; lower --validation, or raise the weights")
    return SampleSelection(train, validation, tally, cuts, listing)


def _set_aside(
    inputs: Sequence[Input],
    catalogue: Catalogue,
    settings: PackSettings,
    lists: Sequence[IdList],
    items: MeasuredItems,
    notes: Counter[str],
) -> tuple[Ints, Ints, Ints]:
    """The samples that are held out, excluded by id, and dropped for overlap. None is two."""
    values = field_values(catalogue, inputs, settings.validation_by, notes)
    # Before ids, lengths and weights have any say, so that other ones hold out the same samples.
    copies = cache(partial(items.links, settings.max_distance))
    drawn = hold_out(catalogue, inputs, settings, values, notes, copies)
    listed = excluded(catalogue, lists, notes)
    notes["sample(s) left out by --exclude-ids"] += int(np.count_nonzero(listed))
    whole = catalogue.samples_of([n for n, s in enumerate(inputs) if s.weight and s.held_out])
    trained = catalogue.samples_of([n for n, s in enumerate(inputs) if s.weight and not s.held_out])
    shared = overlapping(catalogue, inputs, values, whole & ~listed, copies)
    shared &= trained & ~(drawn | listed)
    if values and not (drawn | whole).any():
        notes["sample(s) with --validation-by, but no --validation or --held-out"] += len(drawn)
    fate = "left out" if settings.overlap == "drop" else "kept by --overlap keep"
    what = "media, a record or a --validation-by value" if values else "media or a record"
    note = f"training sample(s) that share {what} with a held-out set, {fate}"
    notes[note] += int(np.count_nonzero(shared))
    return (drawn | whole) & ~listed, listed, shared & (settings.overlap == "drop")


def _weighted(values: Ints, uses: Ints) -> int:
    return int(np.einsum("i,i", values, uses, dtype=np.int64))


def _by_weight(count: int, weight: float, random: np.random.Generator) -> Ints:
    uses = np.full(count, int(weight), np.int16)
    if once_more := round(weight % 1 * count):
        uses[random.permutation(count)[:once_more]] += 1
    return uses


def _by_tokens(tokens: Ints, budget: int, folder: str, random: np.random.Generator) -> Ints:
    """Whole passes over the samples, then drawn ones for as long as they stay within `budget`."""
    total = int(tokens.sum(dtype=np.int64))
    if not total:
        return np.ones(len(tokens), np.int16)  # All are rejects, and must be reported.
    passes, rest = divmod(budget, total)
    if passes > MAX_WEIGHT:
        raise SettingsError(
            f"--token-budget would use each sample of {folder} {passes:,} times; "
            "lower it, or that folder's weight"
        )
    uses = np.full(len(tokens), passes, np.int16)
    order = random.permutation(len(tokens))
    uses[order[: np.searchsorted(tokens[order].cumsum(dtype=np.int64), rest, "right")]] += 1
    return uses
