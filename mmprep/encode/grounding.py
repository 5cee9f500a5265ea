"""Writing a document's boxes and points into its text, as they lie in the encoded pictures."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from msgspec.structs import replace

from mmprep.chat.boxes import BoxFormat, ScaledBox
from mmprep.chat.targets import is_answer
from mmprep.encode.media import SampleMedia, pictures_in
from mmprep.errors import BadSample
from mmprep.format.compact import Steps
from mmprep.format.layouts import Layout
from mmprep.format.meta import Mark
from mmprep.media.orientation import UPRIGHT
from mmprep.media.source import name_of
from mmprep.models.model import Model
from mmprep.models.parts.base import Context, EncodedMedia
from mmprep.models.parts.coordinates import Coordinates, Projection, projections, upright
from mmprep.sample import Box, Part, Points, Text, Turn

_NUMBER = r"\s*-?\d+(?:\.\d+)?\s*"
_COORDINATES = re.compile(
    rf"""(?:bbox|box_2d|bbox_2d|point_2d|coordinate)["']?\s*[:=]\s*[\[(]{_NUMBER},"""
    rf"|(?:<box>|<point>|<\|box_start\|>)[\[(\s]*\d|<points? x1?="
    rf"|\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]"
)
_UNDECLARED = (
    "coordinates in an answer's text, left as they are although the image was resized; unless "
    "they follow the model's convention, give them as box or points parts with their units"
)
_TURNED = (
    "boxes or points on an image with an EXIF orientation, taken to be on the upright picture; "
    "say which with --box-grid upright or stored"
)


def with_boxes_as_text(
    turns: list[Turn],
    contexts: Mapping[int, Context],
    media: SampleMedia,
    model: Model,
    notes: set[str],
) -> tuple[list[Turn], dict[int, list[Mark]]]:
    """Also gives the marks, by the number of their media."""
    assert model.boxes
    boxes, marks = model.boxes, defaultdict[int, list[Mark]](list)
    seen = pictures_in(turns)

    def places(prompt: Box | Points) -> Iterator[ScaledBox]:
        number, context = seen[prompt.of], contexts[seen[prompt.of]]
        item, name = media.encode(number, context), name_of(media.media[number])
        _require_writable(prompt, boxes, name)
        told, shown = _projections(item, model.media[media.kind(number)].layout, name, model)
        size = item.facts["source_size"]
        for place in upright(prompt, size, context.turn(item.orientation), name):
            inside = tuple(min(max(v, 0), size[1 - i % 2]) for i, v in enumerate(place))
            shares = _kept(told.shares(inside), name, notes)
            yield ScaledBox(shares, told.size, prompt.label)
            marks[number].append(Mark(_clipped(shown.shares(inside), 6), prompt.label))

    def written(turn: Turn) -> list[Part]:
        """Joined to the text beside them, since some templates put a separator between parts."""
        runs = groupby(turn.content, lambda part: isinstance(part, Box | Points))
        parts = list[Part]()
        for run in (list(run) for _, run in runs):
            before = parts[-1].text if parts and isinstance(parts[-1], Text) else None
            if prompts := [part for part in run if isinstance(part, Box | Points)]:
                scaled = [place for prompt in prompts for place in places(prompt)]
                whole_answer = turn.role == "assistant" and len(run) == len(turn.content)
                run = [Text(boxes.write(scaled, before or "", whole_answer))]
            if before is not None and isinstance(run[0], Text):
                parts[-1], run = Text(before + run[0].text), run[1:]
            parts += run
        return parts

    notes.update(model.box_notes)
    return [replace(turn, content=written(turn)) for turn in turns], marks


def _require_writable(prompt: Box | Points, boxes: BoxFormat, name: str) -> None:
    if isinstance(prompt, Points) and not (prompt.points and all(on for *_, on in prompt.points)):
        raise BadSample(
            "bad_record",
            f"text cannot state a point off the object, or none at all, in {name}; "
            "give only points on it",
        )
    for marker in boxes.tokens:
        if marker in (prompt.label or ""):
            raise BadSample(
                "bad_record", f"a label in {name} holds the marker {marker}; give only its words"
            )


def _canvases(item: EncodedMedia) -> list[Steps] | None:
    """Of the first vision tower."""
    if isinstance(item.plan, Mapping) and "source_size" in item.facts:
        return item.plan.get("pixels")
    return None


def _projections(
    item: EncodedMedia, layout: Layout, name: str, model: Model
) -> tuple[Projection, Projection]:
    if not (canvases := _canvases(item)):
        raise BadSample(
            "unsupported_media",
            f"{model.info.family} does not say how it resizes {name}, so a box cannot "
            "follow; write the coordinates into the text",
        )
    tiled = layout.tiled_size(grid) if (grid := item.facts.get("grid")) else None
    return projections(item.facts["source_size"], canvases, tiled)


def _clipped(shares: Coordinates, digits: int = 12) -> Coordinates:
    return tuple(round(min(max(share, 0.0), 1.0), digits) for share in shares)


def _kept(shares: Coordinates, name: str, notes: set[str]) -> Coordinates:
    """What a crop has left of a box or point."""
    kept = _clipped(shares)
    cut = [abs(a - b) > 1e-9 for a, b in zip(shares, kept, strict=True)]
    if not any(cut):
        return kept
    if len(kept) == 2 or any(kept[i] == kept[i + 2] and (cut[i] or cut[i + 2]) for i in (0, 1)):
        raise BadSample(
            "bad_record",
            f"the model's centre crop of {name} leaves out a {'box' if kept[2:] else 'point'}; pad "
            "instead, with --image-mode pad or a checkpoint whose image processor has do_pad",
        )
    notes.add("box that the model's centre crop cuts, shrunk to what is left")
    return kept


def note_doubts(
    turns: Sequence[Turn],
    items: Sequence[EncodedMedia],
    contexts: Sequence[Context],
    model: Model,
    notes: set[str],
) -> None:
    """Coordinates that may not mean what the record's author meant. `turns` are the record's."""
    if model.settings.box_grid is None and any(
        context.prompts and item.orientation != UPRIGHT
        for item, context in zip(items, contexts, strict=True)
    ):
        notes.add(_TURNED)
    answers = [turn for turn in turns if is_answer(turn)]
    texts = [part.text for turn in answers for part in turn.content if isinstance(part, Text)]
    texts += [turn.reasoning_content for turn in answers if turn.reasoning_content]
    texts += [json.dumps(turn.tool_calls) for turn in answers if turn.tool_calls]
    if any(map(_COORDINATES.search, texts)) and any(map(_is_resized, items)):
        notes.add(_UNDECLARED)


def _is_resized(item: EncodedMedia) -> bool:
    size = item.facts.get("source_size", (0, 0))
    return any(
        Projection.of(size, steps) != Projection(size) for steps in (_canvases(item) or ())[:1]
    )
