"""Remembering each word's tokens, for tokenizers in which no token crosses the start of a word.

Most of tokenising is spent on splitting text and tracking offsets, and most words have been seen.
"""

import re
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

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
