"""The table of dialects, and detecting a record's dialect and fields from its keys."""

import difflib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from mmprep.errors import SettingsError
from mmprep.ingest.dialects.chats import read_alpaca, read_messages
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.documents import read_caption, read_interleaved, read_mmc4
from mmprep.ingest.dialects.pairs import REJECTED_MEDIA, read_preference, read_rejected
from mmprep.ingest.dialects.prompts import read_prompt
from mmprep.ingest.fields import (
    FIELD_OF,
    MEDIA_FIELDS,
    QUALIFIERS,
    SPELLINGS,
    TAR_KEY,
    TEXT_FIELDS,
    ColumnMap,
)
from mmprep.ingest.values import Fields, brief
from mmprep.query.lookup import FieldPath, path_to, plain_key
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
        return {"id", "extra", *QUALIFIERS, *self.takes}.union(*self.choices())

    def choices(self) -> list[tuple[str, ...]]:
        return [(need,) if isinstance(need, str) else need for need in self.needs]


_CHAT = ("system", "tools", "box", "point", "file", *MEDIA_FIELDS)
_ASKED = ("instruction", "input")
_PROMPT = (*_ASKED, "history")
_FILES = (*MEDIA_FIELDS, "file", "url")
_REJECTED = ("rejected_response", "rejected_messages", *REJECTED_MEDIA)
_GENERATION = ("src_video", "src_video_mask", "src_ref_images", "file_rejected")

DIALECTS = {
    "preference": Dialect(read_preference, ("chosen", "rejected"), ("messages", *_PROMPT, *_CHAT)),
    "rejected": Dialect(read_rejected, (("messages", "output"), _REJECTED), (*_PROMPT, *_CHAT)),
    "messages": Dialect(read_messages, ("messages",), _CHAT),
    "mmc4": Dialect(read_mmc4, ("text_list",), ("image_info",)),
    "interleaved": Dialect(read_interleaved, ("texts",), ("images",)),
    "alpaca": Dialect(read_alpaca, (_ASKED, ("output", "answers")), (*_PROMPT, *_CHAT)),
    "webvid": Dialect(read_caption, ("contenturl", "name"), (*MEDIA_FIELDS, "file")),
    "segment": Dialect(read_caption, ("audio", "offset", "caption"), MEDIA_FIELDS),
    "caption": Dialect(read_caption, (_FILES, "caption"), _GENERATION),
    "text": Dialect(read_caption, ("caption",)),
    "media": Dialect(read_caption, (_FILES,), _GENERATION, bare=True),
    "prompt": Dialect(read_prompt, (("messages", *_ASKED),), (*_PROMPT, *_CHAT)),
}
"""A record is read as the first that fits."""
_DETECTED = [name for name in DIALECTS if name != "prompt"]
"""A record that lacks its answer by mistake would look like a prompt."""

_NAME_OF = {id(dialect): name for name, dialect in DIALECTS.items()}

_ALIASES = {
    **dict.fromkeys(["conversations", "llava", "sharegpt", "openai"], "messages"),
    **dict.fromkeys(["prompt-only", "verl", "easyr1"], "prompt"),
    **dict.fromkeys(["standard", "combine", "sorafeatured", "vace", "coyo"], "caption"),
}


def dialect_named(name: str) -> str:
    if (found := _ALIASES.get(name.lower(), name.lower())) not in DIALECTS:
        raise SettingsError(f"unknown --format {name!r}; {suggest(name, [*DIALECTS, *_ALIASES])}")
    return found


_LAST_RESORTS = ("file", "contenturl", "url")
"""Each names the media only if no earlier field does. Otherwise it says where that came from."""
_EITHER = (("output", "answers"), ("rejected_messages", "rejected_response"))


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
    """The keys that the dialect does not read. The qualifiers' are among them."""
    needs_no_text: bool
    """Whether unused text rules out the dialect."""
    notes: frozenset[str] = frozenset()
    maybe_file: str | None = None
    """A key that is read as the `file` only if its value is the name of some media."""
    qualifiers: Sequence[tuple[str, FieldPath]] = ()
    detected: str | None = None
    """The dialect's name, unless a flag has chosen it."""


def detect_schema(
    keys: Sequence[str],
    empty: Collection[str],
    columns: ColumnMap,
    only: str | None,
    given: Dialect | None = None,
    ignored: Collection[str] = (),
) -> RecordSchema:
    """`empty` are those of the keys that have no value. A `given` dialect fits any record."""
    present = [key for key in keys if key not in empty]
    paths = _field_paths(present, columns, ignored)
    _add_stand_ins(paths, [key for key in present if plain_key(key) not in ignored], columns)
    problem_keys = [(key, ()) for key in present if plain_key(key) == "problem"]  # EasyR1
    if only == "prompt" and problem_keys and paths.keys().isdisjoint(("messages", *_ASKED)):
        paths["instruction"] = [problem_keys[0]]
    if "offset" not in paths:  # Alone, a duration only describes the file.
        paths.pop("duration", None)
    qualifiers = [(field, found[0]) for field, found in paths.items() if field in QUALIFIERS]
    names = [only] if only else _DETECTED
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
        return RecordSchema(None, problem, id_keys, [], [], False, qualifiers=qualifiers)

    notes = {
        f"--column {field} is no field of the record's dialect"
        for field in mapped - dialect.fields()
    }
    for source in (source for mapped_keys in columns.values() for source in mapped_keys):
        if not path_to(source, keys):
            notes.add(f"without the key {source!r} that --column names")
    paths = {
        field: found for field, found in paths.items() if field in dialect.fields() - QUALIFIERS
    }
    for first, second in _EITHER:
        if first in paths and second in paths:
            del paths[first if second in columns else second]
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
        qualifiers,
        None if only or given or "caption" in columns else _NAME_OF[id(dialect)],
    )


def _field_paths(
    keys: Sequence[str], columns: ColumnMap, ignored: Collection[str]
) -> dict[str, list[FieldPath]]:
    paths = {}
    for field, sources in columns.items():
        if found := [path for source in sources if (path := path_to(source, keys))]:
            paths[field] = found
    taken = {key for found in paths.values() for key, steps in found if not steps}
    by_name = {plain_key(key): key for key in reversed(keys) if key not in taken}
    by_name.update({key: key for key in keys if key in FIELD_OF and key not in taken})
    for field, spellings in SPELLINGS.items():
        spelt = [by_name[name] for name in spellings if name in by_name and name not in ignored]
        if spelt and not {field, f"{field}s", field.removesuffix("s")} & columns.keys():
            paths[field] = [(spelt[0], ())]
    return paths


def _add_stand_ins(
    paths: dict[str, list[FieldPath]], keys: Sequence[str], columns: ColumnMap
) -> None:
    """Keys that stand for a field only in one layout, and are metadata anywhere else."""
    taken = {key for field in columns for key, _ in paths.get(field, ())}
    by_name = {plain_key(key): key for key in keys if key not in taken}

    def stand_in(field: str, *names: str) -> bool:
        found = [(by_name[name], ()) for name in names if name in by_name]
        if not found or field in paths or field in columns:
            return False
        paths[field] = [*found]
        return True

    if "chosen" in paths and "rejected" not in paths:
        stand_in("rejected", "rejected_response")  # axolotl
        stand_in("rejected", "rejected_messages")  # LLaMA-Factory
    if "audio" in paths and "output" in paths and "input" not in paths:
        stand_in("instruction", "context")  # NeMo
    is_canary = "audio" in paths and by_name.keys() & {"source_lang", "target_lang", "taskname"}
    if is_canary and paths.keys().isdisjoint(_ASKED) and stand_in("caption", "answer"):
        paths.pop("output", None)
    asks_of_image = "query" in by_name and "image" in paths
    if asks_of_image and "output" not in paths and stand_in("answers", "label"):  # ChartQA
        paths.pop("kto_tag", None)
    if paths.keys().isdisjoint(TEXT_FIELDS):
        stand_in("messages", "contents")  # Gemini
        numbered = (name for name in by_name if re.fullmatch(r"caption_?\d{1,3}", name))
        stand_in("caption", *sorted(numbered, key=lambda name: (len(name), name)))  # Clotho


_UNREADABLE = {
    "input_ids": "is tokenised already, and mmprep needs its text; decode it",
    "completions": "has several completions or steps, each with its own label, which mmprep "
    "cannot train on; write one answer, or a pair as 'chosen' and 'rejected'",
    "segments": "has 'segments' in place of turns, and mmprep can train only on whole turns; "
    "write them as 'messages'",
    "target_filepath": "has a sound as its target, and only text can be one; give it a transcript",
}
"""Layouts of other trainers that no flag can read, by a key that gives them away."""


def _no_dialect_message(
    keys: Sequence[str], empty: Collection[str], fields: Collection[str], names: Sequence[str]
) -> str:
    """The keys seen, and the dialects that they come nearest to."""
    for key in keys:
        if why := _UNREADABLE.get(plain_key(key)):
            return f"the record {why}. It has the keys {_listing(keys)}"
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
        if not (DIALECTS[name].bare or name == "rejected") or len(names) == 1:
            scores[name] = sum(each) / len(each) + 0.01 * (
                name in ("messages", "alpaca", "caption")
            )
    nearest = [
        f"{name} (needs {' and '.join(_either(choice) for choice in DIALECTS[name].choices())})"
        for name in sorted(scores, key=lambda name: -scores[name])[:2]
    ]
    blank = f", and nothing in {_listing(empty)}" if empty else ""
    if len(names) == 1:
        return (
            f"the record does not fit --format {nearest[0]}: it has the keys {_listing(keys)}"
            f"{blank}. Fill in the field, map it with --column TARGET=SOURCE, or remove --format"
        )
    asks = {*_ASKED} & {*fields} or "problem" in map(plain_key, keys)
    prompts = ". If these are prompts for reinforcement learning, add --format prompt" * bool(asks)
    return (
        f"the record fits no dialect: it has the keys {_listing(keys)}{blank}. Nearest: "
        f"{'; '.join(nearest)}. Fill in the field, map it with --column TARGET=SOURCE, or write a "
        "question and its answer with --user '{KEY}' --assistant '{KEY}'" + prompts
    )


def _either(choice: tuple[str, ...]) -> str:
    if choice == _FILES:
        return "'image', 'video' or 'audio'"
    return "'messages' or 'conversations'" if choice == ("messages",) else repr(choice[0])


def _listing(keys: Collection[str]) -> str:
    shown = [brief(key) for key, _ in zip(keys, range(20), strict=False)]
    return f"[{', '.join(shown)}{', ...' if len(keys) > 20 else ''}]"
