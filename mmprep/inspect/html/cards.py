"""The samples on the page: which ones, and how much of each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice, zip_longest

from mmprep import storage
from mmprep.format.generation import CAPTIONS
from mmprep.format.manifest import EncodeManifest, IngestManifest, Manifest, PackManifest
from mmprep.inspect.html import tensors
from mmprep.inspect.html.figures import Gallery
from mmprep.inspect.lookup import Chosen, InspectedDocument, InspectedPack, documents_of, encoded_at
from mmprep.inspect.statistics import some_samples, spread
from mmprep.inspect.transcript import TextRun, Transcript, of_document, of_sample
from mmprep.inspect.vocabulary import Vocabulary
from mmprep.sample import Sample

_CANDIDATES = 4
"""So many samples are looked at for each that is shown."""
_ITEMS = 6
_TURNS = 16
_CHARACTERS = 8000
_MARKER = 200
_PICTURE_BYTES = 6_000_000


@dataclass(frozen=True)
class Card:
    transcript: Transcript
    galleries: list[Gallery]
    omitted: list[str]


def varied(
    folder: str, manifest: Manifest, packs: Sequence[InspectedPack], most: int
) -> list[Chosen]:
    """From all over the folder, taking each source and kind of media in turn. Pairs stay whole."""
    found: Iterable[Sequence[Chosen]]
    if isinstance(manifest, IngestManifest):
        found = ([drawn] for drawn in some_samples(folder, manifest, most * _CANDIDATES, 1))
    elif isinstance(manifest, EncodeManifest):
        parts = spread(manifest.parts, most * _CANDIDATES)
        found = (
            [InspectedDocument(r, 0) for r in rows]
            for part_rows in parts
            for rows in encoded_at(folder, *part_rows)
        )
    else:
        groups = (list(run) for row in packs for _, run in groupby(documents_of(row), _origin))
        # A repeat may follow its sample at once.
        found = ([*{_role(place): place for place in group}.values()] for group in groups)
    sorts: dict[tuple[tuple[str, ...], str], list[Sequence[Chosen]]] = {}
    for (source, *_), sample in {_origin(documents[0]): documents for documents in found}.items():
        sorts.setdefault((_kinds(sample[0]), source), []).append(sample)
    in_turn = zip_longest(*(sorts[key] for key in sorted(sorts, key=lambda key: not key[0])))
    return [
        document for sample in islice(filter(None, chain(*in_turn)), most) for document in sample
    ]


def first(chosen: Sequence[Chosen], most: int) -> list[Chosen]:
    """The documents of so many samples. Beyond the two of a pair, there are only repeats."""
    samples = islice(groupby(chosen, _origin), most)
    return [document for _, sample in samples for document in islice(sample, 2)]


def _origin(chosen: Chosen) -> tuple[str, int, str]:
    origin = chosen if isinstance(chosen, Sample) else chosen.row.meta.documents[chosen.number]
    return origin.source, origin.record, origin.id


def _role(place: InspectedDocument) -> str | None:
    return place.row.meta.documents[place.number].role


def _kinds(chosen: Chosen) -> tuple[str, ...]:
    if isinstance(chosen, Sample):
        return tuple(sorted({media.kind for media in chosen.media()}))
    return tuple(sorted({item.kind for item in chosen.row.media_of(chosen.number)}))


def cards(
    folder: str, manifest: Manifest, chosen: Iterable[Chosen], vocabulary: Vocabulary | None
) -> Iterator[Card]:
    room = _PICTURE_BYTES
    for entry in chosen:
        if isinstance(entry, Sample):
            from mmprep.inspect.html import thumbnails

            assert isinstance(manifest, IngestManifest)
            transcript, count = of_sample(entry), len(list(entry.media()))
            inside = storage.join(storage.absolute(folder), "")
            galleries = thumbnails.galleries(entry, (inside, *manifest.locations))
        else:
            assert vocabulary and isinstance(manifest, EncodeManifest | PackManifest)
            items = [item for item in entry.row.media_of(entry.number) if item.kind != CAPTIONS]
            transcript, count = of_document(entry.row, entry.number, vocabulary), len(items)
            galleries = (tensors.gallery(entry.row, item, manifest.model) for item in items)
        shown: list[Gallery] = []
        while room > 0 and len(shown) < min(count, _ITEMS):
            shown.append(next(galleries))
            room -= sum(len(figure.uri) for figure in shown[-1].figures)
        turns = shortened(transcript.turns)
        left = {"turn(s)": len(transcript.turns) - len(turns), "media item(s)": count - len(shown)}
        omitted = [f"{n:,} more {what}" for what, n in left.items() if n]
        omitted += ["the rest of the text"] * (turns != transcript.turns[:_TURNS])
        yield Card(replace(transcript, turns=turns), shown, omitted)


def shortened(turns: list[tuple[str, list[TextRun]]]) -> list[tuple[str, list[TextRun]]]:
    """Each turn has an equal share, so that a long prompt does not hide its answer."""
    share = _CHARACTERS // max(min(len(turns), _TURNS), 1)
    return [(role, list(_within(pieces, share))) for role, pieces in turns[:_TURNS]]


def _within(pieces: list[TextRun], room: int) -> Iterator[TextRun]:
    for piece in pieces:
        is_text = piece.kind == "text"
        if room <= 0 or (is_text and len(piece.text) > room):
            if room > 0:
                yield replace(piece, text=piece.text[:room])
            yield TextRun("…", "cut")
            return
        yield piece if is_text else replace(piece, text=piece.text[:_MARKER])
        # The markers of many tiles should leave room for the question after them.
        room -= max(len(piece.text) * is_text, 4)
