"""Where in its turn a placeholder stands. Ingest has taken the dialect's own newlines away."""

from collections.abc import Callable, Sequence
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


def _front(parts: list[Part]) -> list[Part]:
    """A single one opens the turn. Several stay where they are, since the text refers to them."""
    media: list[Part] = [part for part in parts if isinstance(part, Media)]
    if len(media) != 1:
        return _apart(parts)
    text = "".join(part.text for part in parts if isinstance(part, Text)).strip()
    return [*media, _NEWLINE, Text(text)] if text else media


_POSITIONS: dict[str, Callable[[list[Part]], list[Part]]] = {
    "inline": list,
    "line": _line,
    "apart": _apart,
    "front": _front,
}


def as_exchange(document: Turn) -> list[Turn]:
    """A caption as the answer to its media. An interleaved page stays a document."""
    media: list[Part] = [part for part in document.content if isinstance(part, Media)]
    kinds = [key for key, _ in groupby(document.content, lambda part: isinstance(part, Media))]
    if len(kinds) != 2:
        return [document]
    texts: list[Part] = [part for part in document.content if isinstance(part, Text)]
    return [Turn("user", media), Turn("assistant", texts, document.train)]
