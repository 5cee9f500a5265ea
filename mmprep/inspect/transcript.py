"""One sample or document as pieces of text that say what they are."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import msgspec

from mmprep.format.compact import ORIGINAL
from mmprep.format.generation import CAPTIONS
from mmprep.format.meta import MediaItem
from mmprep.inspect.lookup import MEDIA, TARGET, InspectedPack
from mmprep.inspect.vocabulary import Vocabulary
from mmprep.jobs.progress import format_bytes
from mmprep.media.source import name_of
from mmprep.sample import Media, Part, Sample, Text, Turn

TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class TextRun:
    text: str
    kind: str = "text"
    """Or `control` for a special token, or `media` for what stands in for something else."""
    target: bool = False


@dataclass(frozen=True)
class Transcript:
    id: str
    facts: list[str]
    fields: dict[str, str]
    turns: list[tuple[str, list[TextRun]]]
    """Each with its role."""
    media: list[str]


def of_sample(sample: Sample) -> Transcript:
    """Its targets are the answers, which a template has yet to mark out."""
    endings = {"": sample.messages, "chosen ": sample.chosen, "rejected ": sample.rejected}
    turns = [
        (_VERDICTS.get(turn.desirable, side) + _weighted(turn.role, turn.weight), list(_turn(turn)))
        for side, ending in endings.items()
        for turn in ending or ()
    ]
    fields = _spelt(sample.extra) | _spelt({"tools": sample.tools} if sample.tools else {})
    facts = [f"{sample.source}:{sample.record}", *_weight_facts(sample.loss_weight)]
    return Transcript(sample.id, facts, fields, turns, [])


_VERDICTS: dict[bool | None, str] = {True: "desirable ", False: "undesirable "}


def _weighted(role: str, weight: float | None) -> str:
    return f"{role} * {weight:g}" if weight else role


def _weight_facts(weight: float | None) -> list[str]:
    return [] if weight in (None, 1) else [f"loss weight {weight:g}"]


def _turn(turn: Turn) -> Iterator[TextRun]:
    target = turn.train and turn.role in ("assistant", "document")
    if turn.reasoning_content:
        yield from (TextRun("reasoning", "media"), TextRun(turn.reasoning_content + "\n"))
    for part in turn.content:
        if isinstance(part, Text):
            yield TextRun(part.text, target=target)
            for other in part.alternatives:
                yield from (TextRun("or", "media"), TextRun(other, target=target))
        else:
            yield TextRun(describe_part(part), "media")
    for call in turn.tool_calls or ():
        yield from (TextRun("tool call", "media"), TextRun(_json(call), target=target))


def describe_part(part: Part) -> str:
    fields = msgspec.to_builtins(part)
    named = [fields.pop("type"), *([name_of(part)] if isinstance(part, Media) else [])]
    hidden = "path", "offset", "size", "digest", "crc32", "written"
    others = {k: v for k, v in fields.items() if k not in hidden}
    others |= {name: len(others[name]) for name in ("frames", "channels") if name in others}
    return " ".join([*named, *(f"{name}={value}" for name, value in _spelt(others).items())])


def of_document(row: InspectedPack, number: int, vocabulary: Vocabulary) -> Transcript:
    document, length = row.meta.documents[number], row.lengths[number]
    extent = slice(start := row.starts[number], start + length)
    ids, kinds = row.tokens["input_ids"][extent].tolist(), row.kinds[extent].tolist()
    media = row.media_of(number)
    facts = [f"{document.source}:{document.record}", *([document.role] if document.role else [])]
    facts += _weight_facts(document.loss_weight)
    if document.turns:  # Generation data has none, and its tokens only fill the row.
        facts += [f"{length:,} tokens", f"{kinds.count(TARGET):,} targets"]
        if padding := row.padded[number] - length:
            facts.append(f"{padding:,} of padding")
    edges = pairwise([0, *(turn.span[0] for turn in document.turns[1:]), length])
    turns = [
        (_weighted(turn.role, turn.weight), list(_pieces(ids, kinds, range(*span), vocabulary)))
        for turn, span in zip(document.turns, edges, strict=False)
    ]
    for item in media:
        if item.kind == CAPTIONS:
            stored = (row.read_tensor(item, name).tolist() for name in ("ids-0", "lengths-0"))
            for caption, size in zip(*stored, strict=True):
                pieces = _pieces(caption, [0] * size, range(size), vocabulary)
                turns.append(("caption", list(pieces)))
    described = [describe_item(item) for item in media if item.kind != CAPTIONS]
    return Transcript(document.id, facts, _spelt(document.extra), turns, described)


def _pieces(
    ids: list[int], kinds: list[int], places: range, vocabulary: Vocabulary
) -> Iterator[TextRun]:
    def sort(place: int) -> tuple[int, int | None]:
        apart = kinds[place] == MEDIA or ids[place] < 0 or ids[place] in vocabulary.controls
        return kinds[place], ids[place] if apart else None

    for (kind, token), run in groupby(places, sort):
        first, *rest = run
        count = 1 + len(rest)
        if token is None:
            text = vocabulary.text(ids[first : first + count], ids[max(first - 8, 0) : first])
            yield TextRun(text, "text", kind == TARGET)
        elif kind == MEDIA or count > 3:
            yield TextRun(f"{vocabulary.token(token)} {TIMES} {count:,}", "media", kind == TARGET)
        else:
            yield TextRun(vocabulary.token(token) * count, "control", kind == TARGET)


def describe_item(item: MediaItem) -> str:
    words = [item.kind]
    if item.source_size:
        words[0] += f" {item.source_size[1]}{TIMES}{item.source_size[0]}"
    if item.duration is not None:
        words.append(f"{item.duration:.1f} s")
    if tokens := sum(length for *_, length in item.spans):
        words.append(f"{tokens:,} tokens")
    tensors = item.tensor_types()
    words += [f"{name} {list(shape)}" for name, (_, shape) in tensors.items() if name != ORIGINAL]
    if original := item.members.get(ORIGINAL):
        words.append(f"compact in {format_bytes(original.size)}")
    return ", ".join(words)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _spelt(fields: dict[str, Any]) -> dict[str, str]:
    return {name: _json(value) for name, value in fields.items()}
