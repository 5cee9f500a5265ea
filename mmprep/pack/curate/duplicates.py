"""--dedup. A duplicate has the same media and the same text as a sample that stays."""

import unicodedata

import msgspec
import numpy as np
import xxhash

from mmprep.format.measures import SampleText
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.curate.items import MeasuredItems
from mmprep.pack.curate.matches import Matches
from mmprep.pack.curate.neighbours import firsts_of
from mmprep.sample import Text

_ROUNDS = 64
"""So many samples of one chain of look-alikes are tried as originals. The rest of it stays."""
_ODD = np.uint64(0x9E3779B97F4A7C15)
_encode = msgspec.json.Encoder(order="deterministic").encode


def duplicates(items: MeasuredItems, samples: Ints, near: bool, limit: float) -> Matches:
    """Among `samples`, in whose order the first copy stays."""
    ascending, keys = np.sort(samples), np.zeros(items.part_starts[-1], np.uint64)
    hashed = (_text_key(text, near) for text in items.texts(ascending))
    keys[ascending] = np.fromiter(hashed, np.uint64, len(ascending))
    samples = _sharing(samples, keys)  # The media of most samples need not be compared.

    chosen = np.flatnonzero(items.of(samples)).astype(np.int32)
    documents = items.items["document"][chosen]
    mixed = items.groups(chosen, limit * near).astype(np.uint64) << np.uint64(32)
    mixed += (np.arange(len(chosen)) - documents.searchsorted(documents) + 1).astype(np.uint64)
    for _ in range(3):
        mixed *= _ODD
        mixed ^= mixed >> np.uint64(32)
    np.add.at(keys, documents, mixed)
    samples = _sharing(samples, keys)

    # A chain of copies can lead far, so each is also held against the very sample that stays.
    found = [(samples[:0], samples[:0], np.zeros(0, np.float32))]
    with items.comparing(np.flatnonzero(items.of(samples)) if near else chosen[:0]) as compare:
        for _ in range(_ROUNDS):
            originals = samples[firsts_of(keys[samples])]
            copies, originals = samples[originals != samples], originals[originals != samples]
            apart = compare(copies, originals)
            found.append((copies[apart <= limit], originals[apart <= limit], apart[apart <= limit]))
            if not len(samples := copies[apart > limit]):
                break
    return Matches("--dedup", "media and text", *map(np.concatenate, zip(*found, strict=True)))


def _sharing(samples: Ints, keys: Ints) -> Ints:
    firsts = firsts_of(keys[samples])
    result: Ints = samples[np.bincount(firsts)[firsts] > 1]
    return result


def _text_key(text: SampleText, near: bool) -> int:
    """Near texts differ only in case, spacing and how their accents are coded."""
    for turn in text.turns() if near else ():
        for part in turn.content:
            if isinstance(part, Text):
                part.text = " ".join(unicodedata.normalize("NFC", part.text).casefold().split())
        turn.content = [part for part in turn.content if part != Text("")]
    return xxhash.xxh3_64_intdigest(_encode(text))
