"""The JSON scanner and the detection of layouts, against `json.loads`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

from mmprep.errors import BadSample
from tools.fuzz.common import damaged, read, text

_SIGNS = [*'"\\\\[]{},: \n\té😀\u2028a', '\\"', "},{"]
_DAMAGE = [bytes([sign]) for sign in b'"\\[]{},: \n\r0-e\xff'] + [b"\\ud83d", b"null", b"],["]
_TRAILING_COMMA = re.compile(r",(?=\s*[\]}])")


def _value(draw: Random, depth: int) -> Any:
    match draw.randrange(6 if depth else 4):
        case 0:
            return draw.choice([None, True, 0, -1.5e-9, 10**25, 0.1, float("nan")])
        case 4:
            return [_value(draw, depth - 1) for _ in range(draw.randrange(3))]
        case 5:
            return {text(draw, _SIGNS): _value(draw, depth - 1) for _ in range(draw.randrange(3))}
    return text(draw, _SIGNS)


def _written(draw: Random, records: list[Any]) -> str:
    options = {"ensure_ascii": draw.random() < 0.5, "separators": draw.choice([None, (",", ":")])}
    if draw.random() < 0.3:
        lines = [json.dumps(record, **options) for record in records]
        return draw.choice(["\n", "\r\n", "\n\n"]).join(lines) + draw.choice(["", "\n"])
    by_id = {f"k{number}": record for number, record in enumerate(records)}
    whole = draw.choice([records, records, by_id, {"v": 1, "data": records, "z": "]"}])
    return json.dumps(whole, indent=draw.choice([None, 0, 2]), **options)


def _loads(source: str) -> Any:
    return json.loads(source, parse_constant=lambda _: None)


def _layouts(whole: Any) -> Iterator[list[Any]]:
    """The records that the manual lets a JSON value stand for."""
    if isinstance(whole, list):
        yield whole
    elif isinstance(whole, dict):
        yield [{"id": key, **v} if isinstance(v, dict) else v for key, v in whole.items()]
        yield from (v for key, v in whole.items() if key.strip() == "data" and isinstance(v, list))
    yield [whole]


def _readings(data: bytes) -> Iterator[list[Any]]:
    """As one value, where a comma may follow the last record; or as a value a line."""
    source = data.decode(errors="replace")
    commas = (match.start() for match in _TRAILING_COMMA.finditer(source))
    for variant in (source, *(source[:at] + source[at + 1 :] for at in commas)):
        with suppress(ValueError):
            yield from _layouts(_loads(variant))
    lines = []
    for line in filter(bytes.strip, data.splitlines()):
        try:
            lines.append(_loads(line.decode().rstrip().removesuffix(",")))
        except ValueError:
            lines.append(NotImplemented)
    yield lines


def case(draw: Random, folder: Path) -> str:
    count = draw.randint(2, 5)
    records = [{"text": text(draw, _SIGNS), "x": _value(draw, 3)} for _ in range(count)]
    source, path = _written(draw, records), folder / draw.choice(["a.json", "a.jsonl"])
    if draw.random() < 0.3:
        data = source.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"]))
        found = [{"text": r["text"], "x": r["x"]} for _, r in read(draw, path, data) or ()]
        assert found == _loads(json.dumps(records)), (source, found)
        return "valid"
    data = damaged(draw, source.encode(), _DAMAGE)
    if (numbered := read(draw, path, data)) is None:
        return "refused"
    found = [record for _, record in numbered]
    rejected = [isinstance(record, BadSample) for record in found]
    repeats_an_id = any(data.count(b'"k%d"' % number) > 1 for number in range(count))
    assert repeats_an_id or any(  # `json` would drop the earlier record.
        len(reading) == len(found)
        and all(bad or a == b for bad, a, b in zip(rejected, found, reading, strict=True))
        for reading in _readings(data)
    ), (data, found)
    return "with rejects" if any(rejected) else "read alike"
