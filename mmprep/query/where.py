"""--where. Python's parser reads the expression, and nothing ever runs it."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from mmprep.errors import SettingsError
from mmprep.query.lookup import FieldLookup
from mmprep.query.values import bad_record, brief, structured
from mmprep.settings import suggest

_WHOLE = re.compile(r"\s*[-+]?\d{1,100}\s*")
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


class TypeMismatch(Exception):
    """An operation was given values of types that do not go together."""


class TextLiteral(str):
    """Text of the expression itself, which is never taken for a number beside other text."""


def _described(value: Any) -> str:
    kinds = {
        bool: "truth value",
        int: "number",
        float: "number",
        dict: "object",
        TextLiteral: "text",
    }
    kind = "text" if type(value) is str else kinds.get(type(value), type(value).__name__)
    return f"the {kind} {brief(value)}"


def _number(value: Any) -> Any:
    """Text that spells a number, as a table's cells do, is that number. Otherwise None."""
    if isinstance(value, str):
        if _WHOLE.fullmatch(value):
            return int(value)
        return float(value) if _NUMBER.fullmatch(value) else None
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, int | float) else None


def truth(value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return bool(value)
    if isinstance(value, str | int) and (found := _TRUTHS.get(str(value).lower())) is not None:
        return found
    raise TypeMismatch(f"{_described(value)} is not true or false; compare it, as with != null")


def _alike(left: Any, right: Any) -> tuple[Any, Any]:
    if isinstance(left, bool) or isinstance(right, bool):
        return truth(left), truth(right)
    left, right = (str(side) if hasattr(side, "isoformat") else side for side in (left, right))
    if any(isinstance(left, kind) and isinstance(right, kind) for kind in (str, list, dict)):
        return left, right
    if None in (numbers := (_number(left), _number(right))):
        raise TypeMismatch(
            f"{_described(left)} cannot be compared with {_described(right)}; correct one of them"
        )
    return numbers


def equal(left: Any, right: Any) -> bool:
    if left is None or right is None:
        return left is right
    if type(left) is not type(right):
        left, right = _alike(left, right)
    return bool(left == right)


def ordered(holds: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    """What is missing is neither less nor more than anything."""
    if left is None or right is None:
        return False
    if type(left) is type(right) is str and None not in (both := (_number(left), _number(right))):
        return holds(*both)  # Two cells: 9 is less than 10.
    left, right = _alike(left, right)
    if isinstance(left, list | dict):
        raise TypeMismatch(f"{_described(left)} has no order; use len(), min() or max()")
    return holds(left, right)


def within(item: Any, whole: Any) -> bool:
    if isinstance(whole, list):
        return any(equal(item, element) for element in whole)
    if item is None or whole is None:
        return False
    if not (isinstance(item, str) and isinstance(whole, str | dict)):
        raise TypeMismatch(
            f"{_described(item)} cannot be in {_described(whole)}; look in a list, or for text"
        )
    return item in whole


def _length(value: Any) -> int:
    if not (value is None or isinstance(value, str | bytes | list | dict)):
        raise TypeMismatch(f"{_described(value)} has no length; compare it as it is")
    return len(value or ())


def _lower(value: Any) -> str | None:
    if not (value is None or isinstance(value, str)):
        raise TypeMismatch(f"lower() takes text, not {_described(value)}")
    return value and value.lower()


def _extreme(pick: Callable[..., Any]) -> Callable[[Any], Any]:
    def of(value: Any) -> Any:
        items = value if isinstance(value, list) else [value]
        if None in (numbers := [_number(item) for item in items if item is not None]):
            raise TypeMismatch(f"{pick.__name__}() takes numbers, not {_described(value)}")
        return pick(numbers, default=None)

    return of


FUNCTIONS = {"len": _length, "lower": _lower, "min": _extreme(min), "max": _extreme(max)}


Evaluator = Callable[[list[Any]], Any]
"""Evaluates a node of the expression, given the values of the named fields."""

_TOKEN = re.compile(
    r"""(?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|`(?P<quoted>[^`]+)`"""
    r"""|(?<![\w.])(?P<name>[^\W\d]\w*(?:\.\w+|\[(?:-?\d+|"[^"]*"|'[^']*')\])*)(?P<call>\s*\()?"""
)
_WORDS = {
    **{word: word for word in ("and", "or", "not", "in", "is")},
    "true": "True",
    "false": "False",
    "null": "None",
    "none": "None",
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    **dict.fromkeys([ast.Eq, ast.Is], equal),
    **dict.fromkeys([ast.NotEq, ast.IsNot], lambda left, right: not equal(left, right)),
    ast.Lt: partial(ordered, operator.lt),
    ast.LtE: partial(ordered, operator.le),
    ast.Gt: partial(ordered, operator.gt),
    ast.GtE: partial(ordered, operator.ge),
    ast.In: within,
    ast.NotIn: lambda item, whole: not within(item, whole),
}
_ALLOWED = (
    "use fields, quoted text, numbers, == != < <= > >=, in, and, or, not, and "
    f"{', '.join(f'{name}()' for name in FUNCTIONS)}; put a name with other signs in `backticks`"
)


class WhereFilter:
    """
    >>> where = WhereFilter("3 <= score < 5 and meta.lang in ['en', 'de']")
    >>> [where({"score": score, "meta": {"lang": "en"}}) for score in (4, "10", None)]
    [True, False, False]
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.lookups: list[FieldLookup] = []
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(f"({_TOKEN.sub(self._symbol, text)}\n)", mode="eval")
            self._term = self._test(tree.body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            lone = re.search(r"(?<![=!<>])=(?!=)", _TOKEN.sub("x", text))
            raise self._wrong("write == to compare" if lone else _ALLOWED) from None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return WhereFilter, (self.text,)

    def __call__(self, record: dict[str, Any], cells: bool = False) -> bool:
        """With `cells`, the record is a row of text, which may spell lists."""
        values = [lookup(record) for lookup in self.lookups]
        if cells:
            values = [None if (cell := structured(value)) == [] else cell for value in values]
        try:
            return truth(self._term(values))
        except TypeMismatch as error:
            raise bad_record(f"--where {self.text!r}: {error}") from None

    def _wrong(self, fix: str) -> SettingsError:
        return SettingsError(f"--where {self.text!r:.300} cannot be read; {fix}")

    def _symbol(self, token: re.Match[str]) -> str:
        """Fields become numbered names, so that one may be called `class` or `from`."""
        name = token["name"] or ""
        if name.lower() in _WORDS:
            return _WORDS[name.lower()] + (token["call"] or "")
        if token["call"] and name not in FUNCTIONS:
            raise self._wrong(f"there is no function {name!r}; {suggest(name, FUNCTIONS)}")
        if token["text"] or token["call"]:
            return token[0]
        path = token["quoted"] or re.sub(r"""\[["']?(.*?)["']?\]""", r".\1", name)
        self.lookups.append(FieldLookup(path, "--where"))
        return f" _{len(self.lookups) - 1} "

    def _test(self, node: ast.expr) -> Evaluator:
        """Compile a test. One that ignores the record is a mistake, as in `n == 0 or 1`."""
        term = self._compile(node)
        if isinstance(node, ast.List | ast.Tuple):
            raise self._wrong("join tests with `and` or `or`")
        if not any(isinstance(child, ast.Name) and child.id[0] == "_" for child in ast.walk(node)):
            raise self._wrong(
                f"{ast.unparse(node):.80} tests no field; write names without quotes, and "
                "several values as in `n in [0, 1]`"
            )
        return term

    def _compile(self, node: ast.expr) -> Evaluator:
        match node:
            case ast.Name(id=name) if name[1:].isdecimal():
                return operator.itemgetter(int(name[1:]))
            case ast.Constant(value=None | str() | int() | float() as value):
                constant = (TextLiteral(value) or None) if isinstance(value, str) else value
                return lambda _: constant
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return lambda _: -number
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                inner = self._test(operand)
                return lambda values: not truth(inner(values))
            case ast.List(elts=items) | ast.Tuple(elts=[_, *_] as items):
                terms = list(map(self._compile, items))
                return lambda values: [term(values) for term in terms] or None
            case ast.BoolOp(op=op, values=items):
                join, terms = all if isinstance(op, ast.And) else any, [*map(self._test, items)]
                return lambda values: join(truth(term(values)) for term in terms)
            case ast.Call(func=ast.Name(id=name), args=[only], keywords=[]) if name in FUNCTIONS:
                function, inner = FUNCTIONS[name], self._compile(only)
                return lambda values: function(inner(values))
            case ast.Compare(left=left, ops=ops, comparators=others):
                terms = list(map(self._compile, [left, *others]))
                tests = [_COMPARISONS[type(op)] for op in ops]
                steps = list(zip(tests, terms, terms[1:], strict=False))
                return lambda values: all(test(a(values), b(values)) for test, a, b in steps)
        raise self._wrong(_ALLOWED)
