"""The validation split. Samples that share a media file, a record or a field stay on one side."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mmprep.errors import SettingsError
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.catalogue import SAMPLE, Catalogue
from mmprep.pack.links import Links, links
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings


def hold_out(
    catalogue: Catalogue,
    inputs: Sequence[Input],
    settings: PackSettings,
    values: Sequence[Links],
    notes: Counter[str],
) -> Ints:
    """Whether each sample is drawn for validation: up to its input's share, in whole families."""
    trained = {n: own for n, own in enumerate(inputs) if own.weight and not own.held_out}
    # Inputs without a share of their own are drawn from as one.
    pools = [([n for n, own in trained.items() if own.validation is None], settings.validation)]
    pools += [([n], own.validation) for n, own in trained.items() if own.validation is not None]
    if not any(numbers and share for numbers, share in pools):
        return catalogue.samples_of([])

    family = _families(catalogue, links(catalogue, inputs, values))
    held, barred = np.zeros((2, family.max() + 1), bool)
    barred[family[catalogue.samples_of([n for own, share in pools if not share for n in own])]] = 1
    random = np.random.default_rng([settings.seed, 1])
    for numbers, share in pools:
        if not (numbers and share):
            continue
        sizes = np.bincount(family[catalogue.samples_of(numbers)], minlength=len(held))
        room = max(1, round(share * sizes.sum())) - sizes[held].sum()
        waiting = random.permutation(len(sizes))
        waiting = waiting[((sizes > 0) & ~held & ~barred)[waiting]]
        while len(waiting := waiting[sizes[waiting] <= room]):
            taken = waiting[sizes[waiting].cumsum() <= room]
            held[taken], room, waiting = True, room - sizes[taken].sum(), waiting[len(taken) :]
        if not sizes[held].any():
            raise _nothing_held(share, [inputs[n].name for n in numbers], sizes[~barred])
    result: Ints = held[family] & catalogue.samples_of(list(trained))
    edges = catalogue.source_starts
    for number in (n for numbers, share in pools if share for n in numbers):
        if not result[edges[number] : edges[number + 1]].any():
            note = f"sample(s) of {inputs[number].name}, of which --validation drew none"
            notes[note] += edges[number + 1] - edges[number]
    return result


def _nothing_held(share: float, names: Sequence[str], sizes: Ints) -> SettingsError:
    why = "each such family reaches into an input with a share of 0; give that one a share"
    if sizes.any():
        why = f"the smallest such family has {sizes[sizes > 0].min():,}; raise it"
    return SettingsError(
        f"--validation {share:g} holds out nothing of {', '.join(names)}: samples that share "
        f"media, a record or a value of --validation-by stay together, and {why}"
    )


def overlapping(
    catalogue: Catalogue, inputs: Sequence[Input], values: Sequence[Links], held: Ints
) -> Ints:
    """Whether each sample has the record, a media file or a value of one of the `held` samples."""
    if not held.any():
        return held
    documents, keys = links(catalogue, inputs, values)
    samples = ((catalogue.columns["opens"] == SAMPLE).cumsum(dtype=np.int32) - 1)[documents]
    # Not `np.isin`, which would sort the keys of all the training samples.
    taken = np.unique(keys[held[samples]])
    shared = taken[np.searchsorted(taken, keys).clip(max=len(taken) - 1)] == keys
    result = np.zeros(len(held), bool)
    result[samples[shared]] = True
    return result


def _families(catalogue: Catalogue, linked: Links) -> Ints:
    """A number for each sample, equal for those that a chain of shared keys links."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    documents, keys = linked
    del linked
    order = np.argsort(keys)
    keys, documents = keys[order], documents[order]
    same = np.flatnonzero(keys[1:] == keys[:-1])
    count = int(catalogue.part_starts[-1])
    edges = np.ones(len(same), bool), (documents[same], documents[same + 1])
    # The documents of a pair share their record, so the first stands for both.
    _, family = connected_components(coo_array(edges, (count, count)), directed=False)
    result: Ints = family[catalogue.starts(SAMPLE)[:-1]]
    return result
