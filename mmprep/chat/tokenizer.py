"""Tokenising a rendering, with each token's characters, so that users' text stays text."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from mmprep.errors import BadSample

Rows = NDArray[np.int64]
"""[tokens, 3]: id, start and end."""
_Word = str | tuple[str]
"""Without the space that it begins with, or in a tuple if it is whole."""

_BETWEEN = re.compile(r" (?<=[!-~\w] )")
"""A space after what is surely not white space."""
_TAG = re.compile(r"<[^<> ]+>|[^<> ]+")
"""Added tokens of these forms cannot overlap a tag or a space."""
_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
}  # fmt: skip
"""Qwen's and Llama 3's. As in GPT-2's, no match holds a space after anything but white space."""
_SPACE = "\u0120"
"""As byte-level vocabularies spell it."""
_LONGEST = 32
_MOST_BYTES = 16 << 20
"""Of remembered rows. Their keys and table take about twice as much again."""


def splits_at_words(normalizer: Any, splitter: Any, added: Sequence[Mapping[str, Any]]) -> bool:
    """From those fields of `tokenizer.json`. False for anything that is not known to."""
    if not splitter or normalizer not in (None, {"type": "NFC"}):
        return False
    for token in added:
        reaches = token["lstrip"] or token["rstrip"] or token["single_word"]
        if reaches or not _TAG.fullmatch(token["content"]):
            return False
    *first, last = splitter.get("pretokenizers") or [splitter]
    first = [step for step in first if step["type"] != "Digits"]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return False
    return bool(first or last["use_regex"]) and all(
        step["type"] == "Split"
        and step["pattern"].get("Regex") in _PATTERNS
        and (step["behavior"], step["invert"]) == ("Isolated", False)
        for step in first
    )


class WordCache:
    """Each word's tokens, for tokenizers in which no token crosses the start of a word.

    Most of tokenising is spent on splitting text and tracking offsets, and most words recur.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._bytes = backend, 0
        added = backend.get_added_tokens_decoder().values()
        tags = [re.escape(t.content[1:]) for t in added if t.content[0] == "<" and not t.normalized]
        self._tags = re.compile(f"(<(?:{'|'.join(tags) or '(?!)'}))")
        self._letters_are_plain = not any(token.content.isalpha() for token in added)
        self._tokenize = backend.model.tokenize
        self._known: dict[_Word, bytes] = {}
        """Rows of id, start and end within the word, and in the last of them its length."""

    def rows(self, text: str) -> Rows | None:
        """Exactly the tokenizer's own. None if a word has no token, which some bytes lack."""
        words: list[_Word] = []
        for piece in filter(None, self._tags.split(text)):
            first, *rest = _BETWEEN.split(piece)
            words.append((first,))
            words += rest
        found = list(map(self._known.get, words))
        if not all(found):
            places = [place for place, rows in enumerate(found) if not rows]
            if not (new := self._learn(list({words[place] for place in places}))):
                return None
            for place in places:
                found[place] = new[words[place]]
        table = np.frombuffer(b"".join(found), np.int64).reshape(-1, 4)  # type: ignore[arg-type]
        rows, lengths = table[:, :3].copy(), table[:, 3]
        starts = lengths.cumsum() - lengths
        rows[:, 1] += starts
        rows[:, 2] += starts
        return rows

    def _learn(self, words: list[_Word]) -> dict[_Word, bytes] | None:
        values = {word: self._of_letters(word) for word in words}
        if others := [word for word, word_tokens in values.items() if not word_tokens]:
            self._backend.encode_special_tokens = False
            texts = list(map(_text_of, others))
            found = self._backend.encode(texts, is_pretokenized=True, add_special_tokens=False)
            for token, span, number in zip(found.ids, found.offsets, found.word_ids, strict=True):
                values[others[number]] += token, *span, 0
        if not all(values.values()):
            return None
        if self._bytes > _MOST_BYTES:
            self._known, self._bytes = {}, 0
        new = {}
        for word, word_tokens in values.items():
            word_tokens[-1] = len(_text_of(word))
            rows = new[word] = array("q", word_tokens).tobytes()
            if word_tokens[-1] <= _LONGEST:
                self._known[word] = rows
                self._bytes += len(rows)
        return new

    def _of_letters(self, word: _Word) -> list[int]:
        """No pattern splits a space and ASCII letters, so the model can be asked directly."""
        if not (
            self._letters_are_plain and isinstance(word, str) and word.isascii() and word.isalpha()
        ):
            return []
        values, end = list[int](), 0
        for token in self._tokenize(_SPACE + word):
            values += token.id, end, (end := end + len(token.value)), 0
        return values if end == len(word) + 1 else []


def _text_of(word: _Word) -> str:
    return " " + word if isinstance(word, str) else word[0]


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
