"""COCO's captions and objects, whose `annotations` refer to its `images` by id."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from mmprep.errors import RunError
from mmprep.ingest.readers.base import (
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    value_or_error,
)
from mmprep.ingest.readers.json_files import parse_json
from mmprep.ingest.values import bad_record, brief

_CHUNK_RECORDS = 1 << 16


@lru_cache(1)
def _records(source: AnnotationFile) -> list[Any]:
    match value_or_error(parse_json, source.stream.whole()):
        case {"images": list(images), "annotations": list(annotations)} as whole:
            files = {str(i.get("id")): i.get("file_name") for i in images if isinstance(i, dict)}
            kinds = whole["categories"] if isinstance(whole.get("categories"), list) else []
            names = {str(k.get("id")): k.get("name") for k in kinds if isinstance(k, dict)}
            return [_joined(annotation, files, names) for annotation in annotations]
        case {"annotations": list(records)} | {"images": list(records)}:
            return records
        case problem:
            cause = problem if isinstance(problem, Exception) else "it has no list of annotations"
            raise RunError(f"{source.name} looks like a COCO file, but: {cause}")


def _joined(annotation: Any, files: dict[str, Any], names: dict[str, Any]) -> Any:
    if not isinstance(annotation, dict):
        return annotation
    if file := files.get(str(annotation.get("image_id"))):
        name = names.get(str(annotation.get("category_id")))
        return {"image": file, **({"category": name} if name else {}), **annotation}
    return bad_record(f"'images' has no id {brief(annotation.get('image_id'))}; add it")


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    total = len(_records(source))
    for start in range(0, total, _CHUNK_RECORDS):
        yield Chunk(source, start + 1, min(_CHUNK_RECORDS, total - start))


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    records = _records(chunk.source)
    return ((chunk.first + row, records[chunk.first + row - 1]) for row in rows)


COCO = Container(_chunks, _read)
