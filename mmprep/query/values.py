"""A record's values: which are missing, which spell lists, and how messages show them."""

import ast
import io
import reprlib
import tokenize
import warnings
from typing import Any

import msgspec

from mmprep.errors import BadSample

decode_json = msgspec.json.Decoder().decode
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 80, 80
_LONGEST_LITERAL = 1 << 20


def brief(value: object) -> str:
    """A short form of any value, for messages.

    >>> brief(list(range(100)))
    '[0, 1, 2, 3, 4, 5, ...]'
    """
    try:
        return _BRIEF.repr(value)[:200]
    except ValueError:
        return "a number of thousands of digits"


def bad_record(message: str) -> BadSample:
    return BadSample("bad_record", message)


def is_missing(value: Any) -> bool:
    """Null, NaN, and text or a list that is empty."""
    return value is None or value != value or value in ("", [])


def structured(value: Any) -> Any:
    """For a field that cannot be text: a list or object that a table holds as JSON, or as Python
    prints it. Anything else is returned as it is.

    >>> structured('["a"]'), structured("[{'a': None}]"), structured("[1] a.jpg")
    (['a'], [{'a': None}], '[1] a.jpg')
    >>> structured("['a.jpg' 'b.jpg']")
    ['a.jpg', 'b.jpg']
    """
    if not isinstance(value, str) or value[:1] + value[-1:] not in ("[]", "{}"):
        return value
    try:
        return decode_json(value)
    except (ValueError, RecursionError):
        pass
    if len(value) > _LONGEST_LITERAL:
        return value
    try:
        with warnings.catch_warnings(action="ignore"):
            return decode_json(msgspec.json.encode(ast.literal_eval(_with_commas(value))))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError):
        return value


def _with_commas(text: str) -> str:
    """Add the commas that NumPy leaves out of lists. Python would join the strings instead."""
    words, ended = [], False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if word := token.string.strip():
            is_text = token.type == tokenize.STRING
            words += [",", word] if ended and (is_text or word == "{") else [word]
            ended = is_text or word == "}"
    return " ".join(words)
