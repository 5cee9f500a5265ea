"""Rows of timed captions, as in ActivityNet and Panda-70M: each caption becomes a record."""

from collections.abc import Collection
from typing import Any

from mmprep.ingest.dialects.media import items_of, name_of
from mmprep.ingest.fields import FIELD_OF, MEDIA_FIELDS, SPELLINGS, ColumnMap
from mmprep.ingest.values import bad_record, kind_of, structured
from mmprep.query.lookup import FieldPath, look_inside, path_to, plain_key

_CAPTIONS = ("sentences", *SPELLINGS["caption"])
_NAMES = ("video_id", "videoid", "id")
"""Keys whose value names the video, in a row without a path."""


def split_timed(
    record: dict[str, Any], times: FieldPath, columns: ColumnMap, declared: Collection[str]
) -> list[dict[str, Any]]:
    """Empty unless the row lists ranges and captions. Flags refer to its `declared` keys."""
    clips = structured(look_inside(record[times[0]], times[1]))
    if not (isinstance(clips, list) and clips and all(isinstance(clip, list) for clip in clips)):
        return []
    fields = {key: FIELD_OF.get(plain_key(key)) for key in record}
    media = [key for key, field in fields.items() if field in (*MEDIA_FIELDS, "file")]
    media += [p[0] for f in MEDIA_FIELDS for s in columns.get(f, ()) if (p := path_to(s, record))]
    if "clip" in fields.values() or any(len(items_of(record[key])) > 1 for key in media):
        return []
    values = {key: value if key in media else structured(value) for key, value in record.items()}
    paths = (path_to(source, record) for source in columns.get("caption", _CAPTIONS))
    found = ((path, structured(look_inside(values[path[0]], path[1]))) for path in paths if path)
    source, captions = next((pair for pair in found if isinstance(pair[1], list)), (None, []))
    if source is None:
        return []
    if len(captions) != len(clips):
        raise bad_record(
            f"the row has {len(captions)} captions and {len(clips)} ranges of time; make them "
            f"agree, or add --ignore {plain_key(times[0])} if the captions are of the whole"
        )

    # A caption of the whole video, beside those of its clips, describes none of them.
    read = {times[0], source[0], *(key for key, field in fields.items() if field == "caption")}
    kept = [key for key in record if key not in read or key in declared]
    video = {} if any(record[key] for key in media) else _video(record)
    return [
        {key: _item(values[key], record[key], number, len(clips)) for key in kept}
        | ({} if "caption" in columns else {"caption": captions[number]})
        | {"clip": clip, **video}
        for number, clip in enumerate(clips)
    ]


def _item(parsed: Any, written: Any, number: int, count: int) -> Any:
    """A list with an item for each caption, such as its score, is shared out."""
    return parsed[number] if isinstance(parsed, list) and len(parsed) == count else written


def _video(record: dict[str, Any]) -> dict[str, Any]:
    """The `url` of Panda-70M is a page of YouTube, and its downloads are named by their ids."""
    if (url := path_to("url", record)) and kind_of(name_of(record[url[0]])):
        return {}
    paths = (path_to(name, record) for name in _NAMES)
    return next(({"video": str(record[path[0]])} for path in paths if path), {})
