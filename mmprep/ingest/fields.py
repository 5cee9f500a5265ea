"""The fields that dialects read, and their keys in published datasets."""

from collections.abc import Sequence

from mmprep.errors import SettingsError
from mmprep.query.lookup import plain_key
from mmprep.settings import suggest

TAR_KEY = "__key__"

_OTHER_KEYS = {
    "id": (TAR_KEY,),
    "messages": ("conversations", "conversation"),
    "system": ("system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("functions", "toolconfig"),
    "instruction": ("prompt", "question", "query", "user"),
    "input": (),
    "output": ("response", "answer", "completion", "assistant"),
    "history": (),
    "chosen": ("chosen_response", "chosen_messages", "preferred_output"),
    "rejected": ("non_preferred_output",),
    "rejected_response": (),
    "rejected_messages": (),
    "rejected_images": (),
    "rejected_videos": (),
    "rejected_audios": (),
    "caption": ("captions", "cap", "text", "txt", "transcript", "transcription", "sentence"),
    "image": (
        "rawbytes",
        "image_base64",
        "img",
        "image_path",
        "image_file",
        "image_url",
        "jpg",
        "png",
        "webp",
        "imgname",
    ),
    "images": ("image_paths",),
    "video": ("video_path", "video_file", "video_url", "mp4"),
    "videos": ("video_paths",),
    "audio": (
        "sound",
        "audio_path",
        "audio_file",
        "audio_filepath",
        "audio_url",
        "wav",
        "flac",
        "mp3",
    ),
    "audios": ("sounds", "audio_paths"),
    "speech": (),
    "tensor": (),
    "file": ("path", "file_name", "filename", "file_path", "filepath"),
    "url": (),
    "clip": (),
    "offset": (),
    "duration": (),
    "box": (),
    "point": (),
    "text_list": (),
    "image_info": (),
    "texts": (),
    "name": (),
    "contenturl": (),
    "src_video": (),
    "src_video_mask": (),
    "src_ref_images": (),
    "file_rejected": (),
    "extra": (),
}
_SIDE_KEYS = {
    "answers": (),
    "timestamps": ("timestamp",),
    "kto_tag": ("desirable", "label"),
    "reasoning_content": ("thinking",),
    "loss_weight": ("loss_scale", "sample_weight"),
    "page": ("page_number", "page_num", "page_no"),
    "page_index": ("page_idx",),
    "channel": ("channel_index", "channel_selector"),
    **{f"{scope}_{edge}": () for scope in ("clip", "video", "audio") for edge in ("start", "end")},
    "video_clip": (),
    "audio_clip": (),
}
"""Fields that mean something only beside certain others, and are no sign of a record."""
SPELLINGS = {field: (field, *others) for field, others in (_OTHER_KEYS | _SIDE_KEYS).items()}
"""Each field's keys. The first that has a value is read. The others count as unused."""
FIELD_OF = {key: field for field in _OTHER_KEYS for key in SPELLINGS[field]}
QUALIFIERS = frozenset(_SIDE_KEYS.keys() - {"answers"} | {"clip", "offset", "duration"})
"""These are read after the dialect, whichever it is, if the sample has something for them."""
OF_THE_ANSWER = ("kto_tag", "reasoning_content", "timestamps")
"""The qualifiers whose keys may as well hold a text to train on."""
_TARGETS = {key: field for field, keys in SPELLINGS.items() for key in keys}
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios", "speech", "tensor")
TEXT_FIELDS = ("caption", "messages", "instruction", "output", "chosen", "text_list", "texts")

ColumnMap = dict[str, list[str]]
"""By field, the keys that --column names for it. No key means that the field is not read."""


def parse_names(flags: Sequence[str]) -> dict[str, str]:
    """The names that a repeatable flag lists, by their plain form.

    >>> parse_names(["a, Start Time", "b"])
    {'a': 'a', 'start_time': 'Start Time', 'b': 'b'}
    """
    names = (name.strip() for names in flags for name in names.split(","))
    return {plain_key(name): name for name in names if name}


def parse_columns(rules: Sequence[str]) -> ColumnMap:
    columns: ColumnMap = {}
    for rule in rules:
        target, equals, source = rule.partition("=")
        if not equals:
            raise SettingsError(f"--column {rule!r} is not TARGET=SOURCE, such as caption=title")
        if (field := _TARGETS.get(plain_key(target))) is None:
            raise SettingsError(
                f"--column {rule}: {target!r} is no field (the dataset's own name goes after the "
                f"'='); {suggest(plain_key(target), SPELLINGS)}"
            )
        sources = columns.setdefault(field, [])
        sources += [source] if source else []
        if len(sources) > 1 and field not in (*MEDIA_FIELDS, "caption"):
            raise SettingsError(
                f"--column gives {field!r} two sources; only media and captions may"
            )
    return columns
