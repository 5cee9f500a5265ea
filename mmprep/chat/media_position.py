"""Where in its turn a placeholder stands. Ingest has moved the dialect's newlines to `written`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, pairwise

from msgspec.structs import replace

from mmprep.sample import Media, Part, Text, Turn

_NEWLINE = Text("\n")


def arranged(turn: Turn, position: str, trim: bool = False) -> Turn:
    if position == "inline" and not trim:
        return turn
    parts = _joined(turn.content)
    return replace(turn, content=_joined(_POSITIONS[position](_trimmed(parts) if trim else parts)))


def _joined(parts: Sequence[Part]) -> list[Part]:
    """Adjacent texts become one."""
    result: list[Part] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, Text)):
        adjacent = list(run)
        result += (
            [Text("".join(p.text for p in adjacent if isinstance(p, Text)))]
            if is_text
            else adjacent
        )
    return result


def _trimmed(parts: list[Part]) -> list[Part]:
    parts = list(parts)
    for place, strip in ((0, str.lstrip), (-1, str.rstrip)):
        if parts and isinstance(part := parts[place], Text):
            parts[place] = Text(strip(part.text))
    return parts


def _line(parts: list[Part]) -> list[Part]:
    """A newline follows each."""
    result: list[Part] = []
    for part, following in pairwise([*parts, Text("")]):
        has_one = isinstance(following, Text) and following.text.startswith("\n")
        result += [part, _NEWLINE] if isinstance(part, Media) and not has_one else [part]
    return result


def _apart(parts: list[Part]) -> list[Part]:
    """Those before and after the text have lines of their own, as datasets write them."""
    texts = [i for i, part in enumerate(parts) if isinstance(part, Text)] or [len(parts)]
    result = parts[:1]
    for i, part in enumerate(parts[1:], 1):
        result += [_NEWLINE, part] if i <= texts[0] or i > texts[-1] else [part]
    return result


def _written(parts: list[Part], apart: bool = False) -> list[Part]:
    """With the record's own newlines. `apart` gives one to media that had no placeholder."""
    texts = [i for i, part in enumerate(parts) if isinstance(part, Text)]
    result: list[Part] = []
    for i, part in enumerate(parts):
        opens, closes = not texts or i < texts[0], not texts or i > texts[-1]
        before = after = False
        if isinstance(part, Media) and part.written is not None:
            before, after = part.written.startswith("\n"), part.written.endswith("\n")
        elif isinstance(part, Media) and apart:
            before, after = not opens, i + 1 < len(parts)
        result += [*[_NEWLINE] * (closes and before), part, *[_NEWLINE] * (opens and after)]
    return result


def is_numbered(part: Part | Media) -> bool:
    """Whether the record named it as `<sound-2>`, and so said where it belongs."""
    return isinstance(part, Media) and any(map(str.isdigit, part.written or ""))


def _media_and_text(parts: list[Part]) -> tuple[list[Part], list[Part]]:
    text = "".join(part.text for part in parts if isinstance(part, Text)).strip()
    return [part for part in parts if isinstance(part, Media)], [Text(text)] if text else []


def _front(parts: list[Part]) -> list[Part]:
    """A single one opens the turn. Several stay where they are, since the text refers to them."""
    media, text = _media_and_text(parts)
    if any(map(is_numbered, media)):
        return _trimmed(_written(parts))
    if len(media) != 1:
        return _apart(parts)
    return [*media, _NEWLINE, *text] if text else media


def _first(parts: list[Part]) -> list[Part]:
    """All open the turn, with nothing between, unless several are set among its words."""
    media, text = _media_and_text(parts)
    shown = (part for part in parts if not isinstance(part, Text) or part.text.strip())
    runs = len(list(groupby(shown, lambda part: isinstance(part, Text))))
    return parts if not media or (len(media) > 1 and runs > 2) else [*media, *text]


_POSITIONS: dict[str, Callable[[list[Part]], list[Part]]] = {
    "inline": list,
    "line": _line,
    "apart": _apart,
    "front": _front,
    "first": _first,
    "written": _written,
    "written-apart": partial(_written, apart=True),
}


def as_exchange(document: Turn) -> list[Turn]:
    """A caption as the answer to its media. An interleaved page stays a document."""
    media: list[Part] = [part for part in document.content if isinstance(part, Media)]
    kinds = [key for key, _ in groupby(document.content, lambda part: isinstance(part, Media))]
    if len(kinds) != 2:
        return [document]
    texts: list[Part] = [part for part in document.content if isinstance(part, Text)]
    return [Turn("user", media), Turn("assistant", texts, document.train, weight=document.weight)]
