"""Where media items stand in a rendering, and the runs of tokens that they become."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmprep.chat.segments import Segment, kind_of
from mmprep.chat.tokenizer import CharRange, Tokens
from mmprep.encode.media import MediaEncoder, reference
from mmprep.errors import BadSample
from mmprep.format.meta import Mark, MediaItem
from mmprep.format.records import ArrayMember
from mmprep.models.model import EncodedMedia, Model, Renderer
from mmprep.sample import Media


@dataclass
class Placed:
    """A media item and where it stands."""

    media: Media
    kind: str
    encoded: EncodedMedia
    block: CharRange
    """In characters, with the markers around it."""


def write_prompts(
    segments: Sequence[Segment], encoded: Sequence[EncodedMedia], form: Renderer, model: Model
) -> list[Placed]:
    """Replace each placeholder by its item's prompt."""
    placed, items, start = [], iter(encoded), 0
    for segment in segments:
        if segment.media:
            kind, item = kind_of(segment.media, model.media), next(items)
            placeholder, text = model.media[kind].placeholder, item.prompt
            if placeholder.keeps_markers:
                text = segment.text.replace(placeholder.token, text)
            segment.text = text.join(form.wrapper) if kind in ("image", "video") else text
            placed.append(Placed(segment.media, kind, item, (start, start + len(segment.text))))
        start += len(segment.text)
    return placed


def find_sentinels(text: str, placed: Sequence[Placed], model: Model) -> list[tuple[int, int, int]]:
    found = []
    for item in placed:
        part = model.media[item.kind]
        if part.layout.token_id < 0:
            fillers = re.compile(re.escape(part.placeholder.filler)).finditer(text, *item.block)
            found += [(part.layout.token_id, *match.span()) for match in fillers]
    return found


def expand(tokens: Tokens, placed: Sequence[Placed], model: Model) -> tuple[Tokens, list[int]]:
    """Repeat each filler to its run's length. Also gives each run's first token."""
    if not model.media:
        return tokens, []
    ids = [part.layout.token_id for part in model.media.values()]
    where = np.flatnonzero((tokens.ids[:, None] == ids).any(axis=1))
    runs = [run for item in placed for run in item.encoded.runs]
    if len(where) != len(runs):
        raise BadSample(
            "template",
            f"the rendering holds {len(where)} placeholder token(s) where the media need "
            f"{len(runs)}; give a template that writes one for each media part and no other",
        )
    if not runs:
        return tokens, []
    counts = np.ones(len(tokens), np.int64)
    counts[where] = runs
    return tokens.repeat(counts), (counts.cumsum() - counts)[where].tolist()


def position_blocks(
    placed: Sequence[Placed], run_starts: Sequence[int]
) -> list[tuple[int, NDArray[np.int64]]]:
    """The runs that have positions of their own. Sound counts on as text does."""
    blocks: list[tuple[int, NDArray[np.int64]]] = []
    done = 0
    for item in placed:
        blocks += zip(run_starts[done:], item.encoded.positions or (), strict=False)
        done += len(item.encoded.runs)
    return blocks


def media_items(
    tokens: Tokens,
    placed: Sequence[Placed],
    run_starts: Sequence[int],
    marks: Mapping[int, list[Mark]],
    encoder: MediaEncoder,
) -> tuple[list[MediaItem], list[ArrayMember]]:
    items, tensors, starts = [], list[ArrayMember](), iter(run_starts)
    for number, item in enumerate(placed):
        stored = encoder.stored(item.media, item.encoded)
        own = stored.members(number)
        tensors += own.values()
        items.append(
            MediaItem(
                kind=item.kind,
                encoding=stored.encoding,
                recipe=stored.recipe,
                ref=reference(item.media),
                spans=[(0, next(starts), run) for run in item.encoded.runs],
                block=(0, *tokens.span(*item.block)),
                cost=item.encoded.cost,
                members={name: fresh.member for name, fresh in own.items()},
                marks=marks.get(id(item.media)),
                **item.encoded.facts,
            )
        )
    return items, tensors
