"""What each model type did when `make models` tried it. That also writes `tried.jsonl`."""

from functools import cache
from pathlib import Path

import msgspec

from mmprep.format.batching import Batching

TRIED = Path(__file__).with_name("tried.jsonl")


class TriedType(msgspec.Struct, frozen=True, omit_defaults=True):
    model_type: str
    family: str = ""
    """Empty if it was refused, or could not be tried."""
    media: tuple[str, ...] = ()
    batching: Batching | None = None
    decoder: str = ""
    """The type of the language model within it, as it was tried."""
    note: str = ""


@cache
def tried() -> dict[str, TriedType]:
    rows = msgspec.json.Decoder(TriedType).decode_lines(TRIED.read_bytes())
    return {row.model_type: row for row in rows}
