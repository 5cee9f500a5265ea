"""The settings of `ingest`."""

from typing import Annotated, Literal

from msgspec import Meta

from mmprep.sample import Units
from mmprep.settings import PATH, Settings

BoxLayout = Literal["xyxy", "xywh", "cxcywh"]


class IngestSettings(Settings, frozen=True, kw_only=True):
    subset: Annotated[
        tuple[str, ...],
        Meta(description="A Hub dataset's subset or a workbook's sheet, or a pattern. Repeatable."),
    ] = ()
    split: Annotated[
        tuple[str, ...],
        Meta(description="A Hub or saved dataset's split; by default train. Repeatable."),
    ] = ()
    revision: Annotated[
        str | None,
        Meta(description="A Hub dataset's branch, tag or commit; by default main."),
    ] = None
    media_root: Annotated[
        tuple[str, ...],
        PATH,
        Meta(
            description="The folder or zip under which relative media paths lie; by default the "
            "annotation file's. If repeated, the first that holds the file."
        ),
    ] = ()
    redirect: Annotated[
        tuple[str, ...],
        Meta(description="OLD=NEW: replace the leading folders OLD of media paths. Repeatable."),
    ] = ()
    by_name: Annotated[
        bool,
        Meta(description="Look for missing media by base name, anywhere under the media roots."),
    ] = False
    check_media: Annotated[
        bool, Meta(description="Reject records whose media files do not exist.")
    ] = True
    allow_remote: Annotated[
        bool, Meta(description="Download media that is given by an http or https URL.")
    ] = False
    format: Annotated[
        str | None, Meta(description="The dialect; by default detected from each record.")
    ] = None
    column: Annotated[
        tuple[str, ...],
        Meta(description="TARGET=SOURCE: read a field from another key or column. Repeatable."),
    ] = ()
    keep: Annotated[
        tuple[str, ...],
        Meta(description="Keep only this unused field as an extra, and not all. Repeatable."),
    ] = ()
    ignore: Annotated[
        tuple[str, ...],
        Meta(
            description="Take this key for metadata, where it would otherwise reject the record "
            "as an unread field. Repeatable."
        ),
    ] = ()
    placeholders: Annotated[
        bool, Meta(description="Read <image>, <img src=...> and the like in prompts as media.")
    ] = True
    user: Annotated[
        tuple[str, ...],
        Meta(
            description="The prompt, from columns: '{question}\\n{choices:lettered}'. If "
            "repeated, each record draws one."
        ),
    ] = ()
    assistant: Annotated[
        str | None,
        Meta(description="The answer, from columns: '{answer:letter}' or '{bbox:box(name)}'."),
    ] = None
    seed: Annotated[int, Meta(ge=0, description="Seeds the choice among --user prompts.")] = 0
    box_units: Annotated[
        Units | None,
        Meta(description="The units of boxes and points that state none; by default pixels."),
    ] = None
    box_layout: Annotated[
        BoxLayout | None,
        Meta(description="What a box lists: corners (the default), COCO's xywh or YOLO's cxcywh."),
    ] = None
    delimiter: Annotated[
        Annotated[str, Meta(pattern=r'^([^"\r\n]|\\t)$')] | None,
        Meta(
            description="What separates a table's cells, such as ';' or '\\t'; by default detected."
        ),
    ] = None
    encoding: Annotated[
        str | None, Meta(description="The encoding of text files; by default UTF-8.")
    ] = None
    allow_pickle: Annotated[
        bool, Meta(description="Read pickle shards. Only plain data is loaded, never code.")
    ] = False
    fraction: Annotated[
        str | None,
        Meta(description="START:END, such as 0:0.1: read only this stretch of all the records."),
    ] = None
    limit: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="For a trial run: read only the first N records."),
    ] = None
    transform: Annotated[
        str | None,
        Meta(
            description="FILE.py:FUNCTION: your function from a record to a record, or to None to "
            "leave it out."
        ),
    ] = None
    where: Annotated[
        tuple[str, ...],
        Meta(
            description='Keep only records that pass a test such as "score >= 3 and lang == '
            "'en'\". Repeatable."
        ),
    ] = ()
    dedup: Annotated[
        bool, Meta(description="Leave out records whose text and media equal an earlier one's.")
    ] = False
    recaption: Annotated[
        str | None,
        PATH,
        Meta(description="A JSON file of new captions, or a folder with one for each input file."),
    ] = None
