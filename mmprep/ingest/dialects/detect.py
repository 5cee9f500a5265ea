"""The table of dialects, and detecting a record's dialect and fields from its keys."""

import difflib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from mmprep.errors import SettingsError
from mmprep.ingest.dialects.chats import read_alpaca, read_messages, read_preference
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.documents import read_caption, read_interleaved, read_mmc4
from mmprep.ingest.fields import (
    FIELD_OF,
    MEDIA_FIELDS,
    SPELLINGS,
    TAR_KEY,
    TEXT_FIELDS,
    ColumnMap,
    FieldPath,
    path_to,
    plain_key,
)
from mmprep.ingest.values import Fields, brief
from mmprep.sample import Sample
from mmprep.settings import suggest


@dataclass(frozen=True)
class Dialect:
    read: Callable[[Fields, Sample, ParseContext], None]
    """Fills in the sample. Media goes through the `ParseContext`, and is looked for afterwards."""
    needs: tuple[str | tuple[str, ...], ...]
    """A record is in this dialect if it has all these fields; of a tuple, any one."""
    takes: tuple[str, ...] = ()
    """The other fields that it reads."""
    bare: bool = False
    """Detected only in records that hold no other text, which could be a prompt or a caption."""

    def fields(self) -> set[str]:
        return {"id", "extra", *self.takes}.union(*self.choices())

    def choices(self) -> list[tuple[str, ...]]:
        return [(need,) if isinstance(need, str) else need for need in self.needs]


_CHAT = ("system", "tools", "clip", "box", "point", "file", *MEDIA_FIELDS)
_PROMPT = ("instruction", "input", "history")
_FILES = (*MEDIA_FIELDS, "file", "url")
_GENERATION = ("clip", "src_video", "src_video_mask", "src_ref_images", "file_rejected")

DIALECTS = {
    "preference": Dialect(read_preference, ("chosen", "rejected"), ("messages", *_PROMPT, *_CHAT)),
    "messages": Dialect(read_messages, ("messages",), _CHAT),
    "mmc4": Dialect(read_mmc4, ("text_list",), ("image_info",)),
    "interleaved": Dialect(read_interleaved, ("texts",), ("images",)),
    "alpaca": Dialect(read_alpaca, (("instruction", "input"), "output"), (*_PROMPT, *_CHAT)),
    "webvid": Dialect(read_caption, ("contenturl", "name"), (*MEDIA_FIELDS, "file", "clip")),
    "segment": Dialect(read_caption, ("audio", "offset", "caption"), ("duration",)),
    "caption": Dialect(read_caption, (_FILES, "caption"), _GENERATION),
    "text": Dialect(read_caption, ("caption",)),
    "media": Dialect(read_caption, (_FILES,), _GENERATION, bare=True),
}
"""A record is read as the first that fits."""

_ALIASES = {
    **dict.fromkeys(["conversations", "llava", "sharegpt", "openai"], "messages"),
    **dict.fromkeys(["standard", "combine", "sorafeatured", "vace", "coyo"], "caption"),
}


def dialect_named(name: str) -> str:
    if (found := _ALIASES.get(name.lower(), name.lower())) not in DIALECTS:
        raise SettingsError(f"unknown --format {name!r}; {suggest(name, [*DIALECTS, *_ALIASES])}")
    return found


_LAST_RESORTS = ("file", "contenturl", "url")
"""Each names the media only if no earlier field does. Otherwise it says where that came from."""


@dataclass(frozen=True)
class RecordSchema:
    """How to read a record. It follows from the keys, so records with the same keys share it."""

    dialect: Dialect | None
    problem: str
    """Why no dialect fits; for a bare one, why it would not if the record had other text."""
    keys: list[tuple[str, str]]
    """Each field that is one key's value, and that key."""
    paths: list[tuple[str, list[FieldPath]]]
    """Each field that --column gathers from several keys, or from within one."""
    unused: list[str]
    needs_no_text: bool
    """Whether unused text rules out the dialect."""
    notes: frozenset[str] = frozenset()
    maybe_file: str | None = None
    """A key that is read as the `file` only if its value is the name of some media."""


def detect_schema(
    keys: Sequence[str],
    empty: Collection[str],
    columns: ColumnMap,
    only: str | None,
    given: Dialect | None = None,
) -> RecordSchema:
    """`empty` are those of the keys that have no value. A `given` dialect fits any record."""
    present = [key for key in keys if key not in empty]
    paths = _field_paths(present, columns)
    names = [only] if only else list(DIALECTS)
    fitting = [
        DIALECTS[name]
        for name in names
        if all(paths.keys() & set(choice) for choice in DIALECTS[name].choices())
    ]
    mapped = paths.keys() & columns.keys()
    dialect = given or max(
        fitting, key=lambda candidate: len(mapped & candidate.fields()), default=None
    )
    problem = (
        _no_dialect_message(present, empty, paths, names) if not dialect or dialect.bare else ""
    )
    needs_no_text = bool(dialect and dialect.bare) and not only and TAR_KEY not in keys
    blank = {FIELD_OF.get(plain_key(key)) for key in empty}
    blank |= {
        field
        for field, mapped_keys in columns.items()
        if any(path_to(s, empty) for s in mapped_keys)
    }
    if dialect is None or (needs_no_text and blank.intersection(TEXT_FIELDS)):
        id_keys = [("id", key) for key, steps in paths.get("id", ()) if not steps]
        return RecordSchema(None, problem, id_keys, [], [], False)

    notes = {
        f"--column {field} is no field of the record's dialect"
        for field in mapped - dialect.fields()
    }
    for source in (source for mapped_keys in columns.values() for source in mapped_keys):
        if not path_to(source, keys):
            notes.add(f"without the key {source!r} that --column names")
    paths = {field: found for field, found in paths.items() if field in dialect.fields()}
    sources = [field for field in (*MEDIA_FIELDS, *_LAST_RESORTS) if field in paths]
    for field in sources[1:]:
        if field in _LAST_RESORTS and field not in columns:
            del paths[field]
    expected = TAR_KEY in keys or blank.intersection((*MEDIA_FIELDS, *_LAST_RESORTS))
    if dialect is DIALECTS["text"] and expected and not only:
        notes.add("caption without its media, kept as text")
    if given and expected and not (sources or only):
        notes.add("prompt without its media, kept as text")
    used = {key for found in paths.values() for key, steps in found if not steps}
    direct = {f: found[0][0] for f, found in paths.items() if len(found) == 1 and not found[0][1]}
    return RecordSchema(
        dialect,
        problem,
        list(direct.items()),
        [(field, found) for field, found in paths.items() if field not in direct],
        [key for key in present if key not in used and key != TAR_KEY],
        needs_no_text,
        frozenset(notes),
        direct.get("file") if "system" in dialect.takes and "file" not in columns else None,
    )


def _field_paths(keys: Sequence[str], columns: ColumnMap) -> dict[str, list[FieldPath]]:
    paths = {}
    for field, sources in columns.items():
        if found := [path for source in sources if (path := path_to(source, keys))]:
            paths[field] = found
    taken = {key for found in paths.values() for key, steps in found if not steps}
    by_name = {plain_key(key): key for key in reversed(keys) if key not in taken}
    by_name.update({key: key for key in keys if key in FIELD_OF and key not in taken})
    for field, spellings in SPELLINGS.items():
        spelt = [by_name[name] for name in spellings if name in by_name]
        if spelt and not {field, f"{field}s", field.removesuffix("s")} & columns.keys():
            paths[field] = [(spelt[0], ())]
    return paths


def _no_dialect_message(
    keys: Sequence[str], empty: Collection[str], fields: Collection[str], names: Sequence[str]
) -> str:
    """The keys seen, and the dialects that they come nearest to."""
    others = [key for key in keys[:100] if plain_key(key) not in FIELD_OF]

    def likeness(choice: tuple[str, ...]) -> float:
        if set(choice) & set(fields):
            return 1
        spellings = [name for field in choice for name in SPELLINGS[field]]
        if any(plain_key(key) in spellings for key in empty):
            return 0.9
        near = (difflib.get_close_matches(plain_key(key)[:50], spellings, 1, 0.7) for key in others)
        return 0.8 * any(near)

    scores = {}
    for name in names:
        each = [likeness(choice) for choice in DIALECTS[name].choices()]
        if not DIALECTS[name].bare or len(names) == 1:
            scores[name] = sum(each) / len(each) + 0.01 * (
                name in ("messages", "alpaca", "caption")
            )
    nearest = [
        f"{name} (needs {' and '.join(_either(choice) for choice in DIALECTS[name].choices())})"
        for name in sorted(scores, key=lambda name: -scores[name])[:2]
    ]
    blank = f", and nothing in {_listing(empty)}" if empty else ""
    return (
        f"the record fits no dialect: it has the keys {_listing(keys)}{blank}. Nearest: "
        f"{'; '.join(nearest)}. Fill in the field, or map it with --column TARGET=SOURCE"
    )


def _either(choice: tuple[str, ...]) -> str:
    if len(choice) > 2:
        return "'image', 'video' or 'audio'"
    return "'messages' or 'conversations'" if choice == ("messages",) else repr(choice[0])


def _listing(keys: Collection[str]) -> str:
    shown = [brief(key) for key, _ in zip(keys, range(20), strict=False)]
    return f"[{', '.join(shown)}{', ...' if len(keys) > 20 else ''}]"
