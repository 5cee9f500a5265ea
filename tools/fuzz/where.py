"""--where, against Python's `eval` of the same expression.

The records have nothing missing and no text that spells a number, since there the two differ on
purpose. Only what this module has drawn is evaluated, without builtins.
"""

import re
import warnings
from pathlib import Path
from random import Random
from typing import Any

from mmprep.errors import BadSample, SettingsError
from mmprep.query.lookup import require_somewhere
from mmprep.query.where import WhereFilter
from tools.fuzz.common import damaged, text

_SIGNS = [*"aB'\"\\` #é(", " and ", "n"]
_DAMAGE = [sign.encode() for sign in [*"()[],.'\"`\\#=!<>-_ \n0e", " not ", " in ", " or ", "_0"]]
_FUNCTIONS = {"len": len, "min": min, "max": max, "lower": str.lower}


def _word(draw: Random) -> str:
    return draw.choice("ab") + text(draw, _SIGNS, 2)


def _number(draw: Random) -> str:
    fields = ["n", "x", "len(s)", "len(ns)", "min(ns)", "max (ns)", "ns[0]", "ns[-1]", "m['k']"]
    return draw.choice([*fields, 'm["k"]', "len(m['w'])"])


def _test(draw: Random, depth: int) -> str:
    order = draw.choice(["==", "!=", "<", "<=", ">", ">="])
    within, constant = draw.choice(["in", "not in"]), draw.choice(["0", "2", "-1", "1.5", "1e0"])
    match draw.randrange(11 if depth else 7):
        case 0:
            return f"{_number(draw)} {order} {draw.choice([constant, _number(draw)])}"
        case 1:
            return f"{constant}{order}{_number(draw)} <= {_number(draw)}"
        case 2:
            return f"{draw.choice(['s', 'lower(s)', 'ws[0]'])} {order} {_word(draw)!r}"
        case 3:
            return f"{_word(draw)!r} {within} {draw.choice(['s', 'ws', 'm'])}"
        case 4:
            return f"{_number(draw)} {within} {draw.choice(['ns', '[0, 2]', '(1, x)', '[n,]'])}"
        case 5:
            return f"s {within} {[_word(draw), _word(draw)]}"
        case 6:
            return draw.choice(["b", "b == True", "ns == [1]", "ns != [n, 2]", "ws == ['a']"])
        case 7:
            return f"not {_test(draw, depth - 1)}"
        case 8:
            return f"({_test(draw, depth - 1)})"
    return f"{_test(draw, depth - 1)} {draw.choice(['and', 'or'])} {_test(draw, depth - 1)}"


def _record(draw: Random) -> dict[str, Any]:
    return {
        "n": draw.randint(-1, 3),
        "x": draw.choice([0.0, 1.5, -0.25]),
        "b": draw.random() < 0.5,
        "s": _word(draw),
        "ns": [draw.randrange(3) for _ in range(draw.randint(1, 2))],
        "ws": [_word(draw) for _ in range(draw.randint(1, 2))],
        "m": {"k": draw.randrange(3), "w": _word(draw), "a": 1},
    }


def case(draw: Random, folder: Path) -> str:
    source = _test(draw, 3)
    if not (valid := draw.random() < 0.3):
        source = damaged(draw, source.encode(), _DAMAGE).decode(errors="ignore")
    try:
        where, records = WhereFilter(source), [_record(draw) for _ in range(4)]
        require_somewhere(where.lookups, records)
    except SettingsError:
        assert not valid, source
        return "refused"
    outcome = "valid" if valid else "read alike"
    for record in records:
        try:
            ours = where(record)
        except BadSample:
            assert not valid, (source, record)
            outcome = "with rejects"
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                theirs = eval(f"({source}\n)", {"__builtins__": _FUNCTIONS}, record)
        except Exception:  # Such as a field that is missing, or a dotted name.
            assert not valid, (source, record)
            outcome = "beyond Python"
        else:
            # To us, empty text is a missing value.
            assert ours == bool(theirs) or re.search(r"''|\"\"", source), (source, record, ours)
    return outcome
