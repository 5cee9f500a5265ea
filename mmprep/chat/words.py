"""Tokenising word by word, for tokenizers in which no token crosses the start of a word.

Most of tokenising is spent on splitting text and tracking offsets, and most words recur.
"""

import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

Rows = NDArray[np.int64]
"""[tokens, 3]: id, start and end."""

_BETWEEN = re.compile(r" (?<=[!-~\w] )")
"""A space after what is surely not white space."""
_SPACED = ("  ", "\n ", "\t", "\r", "\v", "\f")
"""Without these, every space of an ASCII text is such a one."""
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
_STOPS = ".,;:!?"
_LONGEST = 32
_MOST_WORDS = 300_000
"""They take about 50 MB."""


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


class _Untokenised(Exception):
    """A word ends in bytes that have no token."""


class _Remembered(dict[str, bytes]):
    """For each of a word's tokens: its id, its width, and how far its end is from the last one."""

    def __init__(self, steps: Callable[[str], bytes]) -> None:
        self._steps = steps

    def __missing__(self, word: str) -> bytes:
        steps = self._steps(word)
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST:
            self[word] = steps
        return steps


class WordCache:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder().values()
        tags = [re.escape(t.content[1:]) for t in added if t.content[0] == "<" and not t.normalized]
        self._tags = re.compile(f"(<(?:{'|'.join(tags) or '(?!)'}))")
        self._letters_are_plain = not any(t.content.rstrip(_STOPS).isalpha() for t in added)
        self._tokenize = backend.model.tokenize
        self._first = _Remembered(self._steps).__getitem__
        self._after_space = _Remembered(self._steps_after_space).__getitem__

    def rows(self, text: str) -> Rows | None:
        """Exactly the tokenizer's own. None if a word lacks a last token, as some bytes do."""
        is_plain = text.isascii() and not any(map(text.__contains__, _SPACED))
        found = []
        try:
            for piece in filter(None, self._tags.split(text)):
                words = piece.split(" ") if is_plain else _BETWEEN.split(piece)
                found.append(self._first(words.pop(0)))
                found += map(self._after_space, words)
        except _Untokenised:
            return None
        rows = np.frombuffer(b"".join(found), np.intc).reshape(-1, 3).astype(np.int64)
        rows[:, 2] = ends = rows[:, 2].cumsum()
        rows[:, 1] = ends - rows[:, 1]
        return rows

    def _steps(self, text: str) -> bytes:
        self._backend.encode_special_tokens = False
        found, steps, last = self._backend.encode(text, add_special_tokens=False), list[int](), 0
        for token, (start, end) in zip(found.ids, found.offsets, strict=True):
            steps += token, end - start, end - last
            last = end
        if last != len(text):
            raise _Untokenised
        return array("i", steps).tobytes()

    def _steps_after_space(self, word: str) -> bytes:
        """Every pattern keeps a space and ASCII letters together, and parts them from a stop."""
        if self._letters_are_plain and word.isascii():
            if word.isalpha():
                steps = list[int]()
                for token in self._tokenize(_SPACE + word):
                    steps += token.id, (width := len(token.value)), width
                if sum(steps[1::3]) == len(word) + 1:
                    return array("i", steps).tobytes()
            elif word[:-1].isalpha() and word[-1] in _STOPS:
                return self._after_space(word[:-1]) + self._first(word[-1])
        return self._steps(" " + word)
