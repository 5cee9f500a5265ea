"""Captions that replace the published ones, in VILA's override files."""

import os.path
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from mmprep import storage
from mmprep.errors import RunError
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.fields import TAR_KEY
from mmprep.ingest.readers.base import value_or_error
from mmprep.ingest.readers.json_files import parse_json
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.values import Fields, bad_record, brief


def overrides_for(annotations: str, given: str) -> str | None:
    """In a folder, the file is named after the end of the annotations' path, or their stem."""
    if not storage.is_folder(given):
        return given
    parts = PurePath(annotations).parts[1:]
    names = ["/".join(parts[start:]) for start in range(len(parts))]
    names.append(os.path.basename(annotations).partition(".")[0])
    places = (storage.join(given, f"{name}.json") for name in names)
    return next((p for p in places if p != annotations and storage.file_size(p) is not None), None)


@lru_cache(1)
def _load(stream: FileStream) -> dict[str, Any]:
    captions = value_or_error(parse_json, stream.whole())
    if not isinstance(captions, dict):
        cause = captions if isinstance(captions, Exception) else "it is no JSON object"
        raise RunError(f'{stream.path} must be like {{"KEY": {{"output": "..."}}}}, but: {cause}')
    return captions


@dataclass(frozen=True)
class Recaption:
    stream: FileStream | None
    """None if the annotation file has no overrides."""

    def __call__(self, record: dict[str, Any], fields: Fields, context: ParseContext) -> None:
        captions = _load(self.stream) if self.stream else {}
        keys = [record.get("url"), record.get(TAR_KEY), f"./{record.get(TAR_KEY)}"]
        keys += [fields.get(name) for name in ("id", "url", "image", "video", "audio", "file")]
        found = (captions.get(str(key)) for key in keys if isinstance(key, str | int))
        entry = next((entry for entry in found if entry is not None), None)
        match entry:
            case None:
                context.notes.add("no new caption, so the original was kept")
            case {"output": str(text)} | {"summary": {"output": str(text)}} | str(text):
                fields["caption"] = text
                context.notes.add("caption replaced")
            case _:
                raise bad_record(
                    f"its new caption must be text or {{'output': text}}, not {brief(entry)}"
                )
