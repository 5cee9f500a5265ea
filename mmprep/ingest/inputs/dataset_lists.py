"""Recognising other trainers' lists of datasets, which a recipe reads and `ingest` does not."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from mmprep.ingest.readers.base import value_or_error
from mmprep.ingest.readers.json_files import parse_json
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.values import kind_of, suffix_of

LOCATIONS = ("hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name", "file_name")
"""The keys by which LLaMA-Factory finds a dataset. The first that is given counts."""
FACTORY_KEYS = {
    *(*LOCATIONS, "subset", "split", "folder", "num_samples"),
    *("formatting", "ranking", "columns", "tags"),
}
_OPENS = re.compile(
    rb'\s*\{\s*"[^"]*"\s*:\s*\{.*?"(annotation|%b)"\s*:' % "|".join(LOCATIONS).encode(), re.DOTALL
)
_MOST_BYTES = 8 << 20


@dataclass(frozen=True)
class DatasetList:
    trainer: Literal["InternVL", "LLaMA-Factory"]
    entries: dict[str, dict[str, Any]]
    """By the datasets' names."""


def dataset_list(stream: FileStream, head: bytes | None = None) -> DatasetList | None:
    """From InternVL's meta JSON or LLaMA-Factory's `dataset_info.json`, whatever its name."""
    if not _OPENS.match(stream.head(4096) if head is None else head[:4096]):
        return None
    entries = value_or_error(parse_json, stream.head(_MOST_BYTES))
    if not (isinstance(entries, dict) and all(isinstance(e, dict) for e in entries.values())):
        return None
    if any(
        suffix_of(str(e.get("annotation"))) in ("json", "jsonl") and "root" in e
        for e in entries.values()
    ):
        return DatasetList("InternVL", entries)
    if any(_is_factory_entry(entry) for entry in entries.values()):
        return DatasetList("LLaMA-Factory", entries)
    return None


def _is_factory_entry(entry: dict[str, Any]) -> bool:
    """A record may have a `file_name` too, but that is its media's."""
    has_location = not entry.keys().isdisjoint(LOCATIONS)
    described = entry.keys() <= {*FACTORY_KEYS, "file_sha1"} or "columns" in entry
    return has_location and described and not kind_of(str(entry.get("file_name")))
