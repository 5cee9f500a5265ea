"""Tokenising a rendering, with each token's characters, so that users' text stays text."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain
from operator import itemgetter

import numpy as np
import tokenizers
from numpy.typing import NDArray

from mmprep.chat.words import Rows, WordCache
from mmprep.errors import BadSample

CharRange = tuple[int, int]
"""Start and end."""
_END = itemgetter(1)


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.int64]
    starts: Sequence[int]
    ends: Sequence[int]
    """`starts` and `ends` count characters of the rendering. Views, for `bisect`."""

    def __len__(self) -> int:
        return len(self.ids)

    def covering(self, start: int, end: int) -> CharRange:
        """The tokens that overlap these characters."""
        first = bisect_right(self.ends, start)
        return first, bisect_left(self.starts, end) if end > start else first

    def span(self, start: int, end: int) -> tuple[int, int]:
        """The same as a first token and a length."""
        first, stop = self.covering(start, end)
        return first, stop - first

    def repeat(self, counts: NDArray[np.int64]) -> "Tokens":
        starts, ends = (np.repeat(offsets, counts).data for offsets in (self.starts, self.ends))
        return Tokens(self.ids.repeat(counts), starts, ends)


@dataclass(frozen=True)
class Affixes:
    """The ids that go around a rendering, unless it begins with `bos`."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    bos: str | None = None


@dataclass(frozen=True)
class Tokenizer:
    definition: str
    """JSON for `tokenizers`, without truncation, padding or a post-processor."""
    controls: dict[int, str]
    """The tokens that only a template may write."""
    allowed: frozenset[str] = frozenset()
    """Those of them that the data may write all the same."""
    allowable: frozenset[str] = frozenset()
    """Those that could be allowed, since they mark no turn and no media."""
    by_words: bool = False
    """Whether each word can be tokenised by itself."""

    def __getstate__(self) -> dict[str, object]:
        """Without what it has cached."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _words(self) -> WordCache:
        return WordCache(self._backend)

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.definition)

    @cached_property
    def _is_control(self) -> NDArray[np.bool_]:
        """By id. The last entry, False, also answers for all higher ids."""
        table = np.zeros(max(self.controls, default=0) + 2, bool)
        table[list(self.controls)] = True
        return table

    def encode(
        self,
        text: str,
        literal: Sequence[CharRange],
        affixes: Affixes,
        sentinels: Sequence[tuple[int, int, int]] = (),
    ) -> tuple[Tokens, set[str]]:
        """The tokens, and the control tokens in the ascending `literal` ranges, kept as text.

        Each sentinel is an id, a start and an end. The pieces between them are encoded one by one.
        """
        bare = bool(affixes.bos and text.startswith(affixes.bos))
        before = [] if bare else [(token, 0, 0) for token in affixes.prefix]
        after = [] if bare else [(token, len(text), len(text)) for token in affixes.suffix]
        pieces, start, all_typed = [_as_rows(before)] if before else [], 0, set[str]()
        for sentinel in [*sentinels, None]:
            rows, typed = self._piece(text, start, sentinel[1] if sentinel else len(text), literal)
            following = [sentinel] if sentinel else after
            pieces += [rows, _as_rows(following)] if following else [rows]
            start, all_typed = sentinel[2] if sentinel else start, all_typed | typed
        rows = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        return Tokens(rows[:, 0], rows[:, 1].data, rows[:, 2].data), all_typed

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def _piece(
        self, text: str, start: int, end: int, literal: Sequence[CharRange]
    ) -> tuple[Rows, set[str]]:
        rows = self._words.rows(text[start:end]) if self.by_words else None
        if rows is None:
            rows = self._rows(text[start:end])
        if start:
            rows[:, 1:] += start
        if not self._may_be_typed(rows, literal):
            return rows, set()
        typed, controls, names = list[int](), list[int](), set[str]()
        for row, control, first in self._controls_in(text, rows):
            # The first range that ends after the token's start.
            at = bisect_right(literal, first, key=_END)
            inside = at < len(literal) and literal[at][0] < first + len(control)
            if inside and control not in self.allowed:
                typed.append(row)
                names.add(control)
            else:
                controls.append(row)
        if typed:
            rows = self._retokenise(text, (start, end), rows, controls, typed)
        return rows, names

    def _may_be_typed(self, rows: Rows, literal: Sequence[CharRange]) -> bool:
        """Whether a control token lies on one of these ranges, which is seldom."""
        is_control = self._is_control.take(rows[:, 0], mode="clip")
        _, starts, ends = rows.compress(is_control, axis=0).T.tolist()
        return any(bisect_right(ends, start) < bisect_left(starts, end) for start, end in literal)

    def _rows(self, text: str, as_text: bool = False) -> Rows:
        self._backend.encode_special_tokens = as_text
        encoding = self._backend.encode(text, add_special_tokens=False)
        rows = np.empty((len(encoding), 3), np.int64)
        rows[:, 0] = encoding.ids
        rows[:, 1:] = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
        return rows

    def _controls_in(self, text: str, rows: Rows) -> list[tuple[int, str, int]]:
        """The row, text and first character of each control token."""
        (found,) = self._is_control.take(rows[:, 0], mode="clip").nonzero()
        return [
            (row, self.controls[token], first)
            for row, (token, start, end) in zip(found.tolist(), rows[found].tolist(), strict=True)
            # The unknown token is a control token that can also stand for other characters.
            if (first := text.find(self.controls[token], start, end)) >= 0
        ]

    def _retokenise(
        self, text: str, piece: CharRange, rows: Rows, controls: list[int], typed: list[int]
    ) -> Rows:
        """Encode again, whole, each run between the template's control tokens that needs it."""
        pieces = []
        for before, after in zip([-1, *controls], [*controls, len(rows)], strict=True):
            run = rows[before + 1 : after]
            if any(before < row < after for row in typed):
                start = int(rows[before, 2]) if before >= 0 else piece[0]
                end = int(rows[after, 1]) if after < len(rows) else piece[1]
                run = self._rows(text[start:end], as_text=True)
                run[:, 1:] += start
                if left := self._controls_in(text, run):
                    raise BadSample(
                        "template",
                        f"the text holds {left[0][1]}, which this "
                        "tokenizer cannot spell as ordinary text; remove it",
                    )
            pieces += [run, rows[after : after + 1]]
        return np.concatenate(pieces)


def _as_rows(tokens: Sequence[tuple[int, int, int]]) -> Rows:
    return np.array(tokens, np.int64).reshape(-1, 3)
