"""Leaving out samples by their ids, without encoding again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import digest
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.catalogue import SAMPLE, Catalogue
from mmprep.pack.mixture import Input, split_name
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
