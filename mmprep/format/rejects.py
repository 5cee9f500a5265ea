"""`rejects.jsonl`: one line for each record that a stage could not use."""

from collections.abc import Iterable, Iterator
from typing import Self

import msgspec

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.sample import Origin

REJECTS = "rejects.jsonl"
RETRIED = frozenset(("timeout", "crash", "out_of_memory", "unreachable"))
"""The rejects that may be the doing of the machine or the network as much as of the sample."""


class Reject(msgspec.Struct):
    source: str
    record: int
    id: str
    reason: str
    message: str

    @classmethod
    def of(cls, origin: Origin, error: BadSample) -> Self:
        # A message may quote the very text that could not be encoded.
        message = error.message.encode(errors="backslashreplace").decode()
        return cls(origin.source, origin.record, origin.id, error.reason, message)

    def __str__(self) -> str:
        return f"{self.source}:{self.record}: {self.message}"


def dump_rejects(rejects: Iterable[Reject]) -> bytes:
    return msgspec.json.Encoder().encode_lines(rejects)


def read_rejects(folder: str) -> Iterator[Reject]:
    with storage.open_file(storage.join(folder, REJECTS)) as file:
        yield from map(msgspec.json.Decoder(Reject).decode, file)
