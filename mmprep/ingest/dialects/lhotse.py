"""lhotse's cuts and recordings as flat records, so that any dialect or template can read them."""

from collections.abc import Collection
from itertools import pairwise
from typing import Any

from mmprep.errors import BadSample
from mmprep.ingest.values import as_number, bad_record, brief, is_missing, structured, text_of

_SLACK = 0.01
"""Seconds. lhotse rounds times to samples or to frames."""
_READ = {"id", "start", "duration", "channel", "supervisions", "recording", "type", "custom"}
_OF_THE_SPEAKER = ("speaker", "language", "gender")
_OF_THE_TASK = ("source_lang", "target_lang", "lang", "task", "taskname", "translated_text")
_TRIM = "give each its own cut with CutSet.trim_to_supervisions(keep_overlapping=False)"

Cut = dict[str, Any]


def is_cut(keys: Collection[str]) -> bool:
    if "tracks" in keys or "feat_value" in keys:
        return "id" in keys and "type" in keys and set(keys) <= _OF_ANY_CUT
    has_content = "recording" in keys or "supervisions" in keys or "features" in keys
    return has_content and all(key in keys for key in ("id", "start", "duration", "channel"))


_OF_ANY_CUT = _READ | {"tracks", "transforms", "feat_value", "sampling_rate", "video", "features"}
_OF_ANY_CUT |= {"num_frames", "num_features", "frame_shift", "num_samples"}


def flatten_cut(record: Cut, notes: set[str]) -> dict[str, Any]:
    cut = _unpadded(record, notes)
    custom = _custom(cut) | _custom(record)
    if not cut.get("recording"):
        raise bad_record("the cut has no recording, and features are no sound; keep the recordings")
    recording = _object(cut["recording"], "recording")
    start, length = _time(cut, "start"), _time(cut, "duration")
    channels = _channels(cut.get("channel"))
    flat = {"id": record.get("id"), **recording_fields(recording, channels)}
    if start or length < (as_number(recording.get("duration")) or float("inf")):
        flat["clip"] = [start, round(start + length, 8)]
    said = [_object(item, "supervisions") for item in _list(cut, "supervisions")]
    custom = task_fields(said) | custom
    flat |= _transcript(sorted(said, key=lambda item: _time(item, "start")), length, channels)
    others = {key: value for key, value in cut.items() if key not in _READ | {"features"}}
    return others | custom | {"duration": length} | flat


def task_fields(said: list[Cut]) -> dict[str, Any]:
    """Of these supervisions' `custom` fields, those that say what their text is."""
    customs = [item["custom"] for item in said if isinstance(item.get("custom"), dict)]
    fields = {key: c[key] for c in customs for key in _OF_THE_TASK if not is_missing(c.get(key))}
    for key, value in fields.items():
        if any(custom.get(key) not in (None, value) for custom in customs):
            raise bad_record(f"the supervisions differ in {key!r}; {_TRIM}")
    return fields


def _custom(holder: Cut) -> dict[str, Any]:
    custom = _object(holder.get("custom") or {}, "custom")
    for key, value in custom.items():
        if isinstance(value, dict) and "sampling_rate" in value:
            raise bad_record(
                f"the cut has a second recording, {key!r}, and only text can be a target; "
                "remove it from 'custom' to train on the transcript"
            )
    return custom


def _unpadded(cut: Cut, notes: set[str]) -> Cut:
    """`pad` makes a MixedCut of a cut and silence. Any other mixture would have to be computed."""
    if cut.get("type") == "PaddingCut":
        raise bad_record("a PaddingCut is only silence; remove it")
    if not cut.get("tracks"):
        return cut
    tracks = [_object(track, "tracks") for track in _list(cut, "tracks")]
    heard = [t for t in tracks if _type_of(t) != "PaddingCut" and not t.get("mute")]
    if len(heard) != 1 or _type_of(heard[0]) == "MixedCut" or cut.get("transforms"):
        raise _computed(f"a MixedCut of {len(heard)} sounds")
    notes.add("lhotse's padding of a cut, dropped")
    return _object(heard[0].get("cut"), "cut")


def _type_of(track: Cut) -> Any:
    return track.get("type") or _object(track.get("cut"), "cut").get("type")


def _computed(what: str) -> BadSample:
    return bad_record(
        f"{what} exists only once lhotse has computed it; write the sounds with "
        "CutSet.save_audios, and ingest the cuts that it returns"
    )


def recording_fields(recording: Cut, channel: Any) -> dict[str, Any]:
    """The fields of a record that shows these channels. Each source holds some of them."""
    wanted = _channels(channel)
    for transform in _list(recording, "transforms"):
        # The rate is the model's to choose.
        if (name := _object(transform, "transforms").get("name")) != "Resample":
            raise _computed(f"a recording with the transform {brief(name)}")
    sources = [_object(source, "sources") for source in _list(recording, "sources")]
    used = [(s, has) for s in sources if set(has := _channels(s.get("channels"))) & set(wanted)]
    held = [channel for _, has in used for channel in has]
    if lacking := [number for number in wanted if held.count(number) != 1]:
        raise bad_record(
            f"the recording has no channel {lacking[0]}, or has it in two 'sources'; correct it"
        )
    for source, _ in used:
        if source.get("type") not in ("file", "url"):
            raise bad_record(
                f"the recording has a source of the type {brief(source.get('type'))}. Only files "
                "and URLs are read, and commands are never run; save its sound as a file, as "
                "CutSet.save_audios does"
            )
    files = [source.get("source") for source, _ in used]
    shown = next(({"video": s.get("source")} for s in sources if s.get("video")), {})
    if len(files) == 1 and len(wanted) == 1 < len(held):
        return shown | {"audio": files[0], "channel": held.index(wanted[0])}
    if len(held) != len(wanted) or 1 < len(files) < len(held):
        raise _computed(f"a choice of the channels {wanted} from files that hold {held}")
    return shown | ({"audio": files[0]} if len(files) == 1 else {"audio_filepath": files})


def _transcript(said: list[Cut], length: float, channels: list[int]) -> dict[str, Any]:
    """Of supervisions in the order of their starts, which count from the cut's."""
    if not any(item.get("text") for item in said):
        return {}
    spans = [(start := _time(item, "start"), start + _time(item, "duration")) for item in said]
    problem = None
    if any(start < -_SLACK or end > length + _SLACK for start, end in spans):
        problem = "reaches beyond the cut, so its text is not all heard"
    elif any(end > start + _SLACK for (_, end), (start, _) in pairwise(spans)):
        problem = "overlaps another, so their texts have no order"
    elif any(set(_channels(item.get("channel"))).isdisjoint(channels) for item in said):
        problem = "is of another channel than the cut"
    elif not all(item.get("text") for item in said):
        problem = "has no text, unlike the others"
    if problem:
        raise bad_record(f"a supervision {problem}; {_TRIM}")
    flat: dict[str, Any] = {
        "text": " ".join(text_of(item["text"], "a supervision's text") for item in said)
    }
    for key in _OF_THE_SPEAKER:
        if not is_missing(value := said[0].get(key)) and all(s.get(key) == value for s in said):
            flat[key] = value
    return flat


def _object(value: Any, key: str) -> Cut:
    if not isinstance(value := structured(value), dict):
        raise bad_record(f"lhotse's {key!r} must hold objects, not {brief(value)}; correct it")
    return value


def _list(holder: Cut, key: str) -> list[Any]:
    if not isinstance(value := structured(holder.get(key)) or [], list):
        raise bad_record(f"lhotse's {key!r} must be a list, not {brief(value)}; correct it")
    return value


def _time(holder: Cut, key: str) -> float:
    if (time := as_number(holder.get(key))) is None:
        raise bad_record(f"lhotse's {key!r} must be seconds, not {brief(holder.get(key))}")
    return time


def _channels(value: Any) -> list[int]:
    if type(value) is str:  # A table's cell.
        value = int(value) if value.isdecimal() and len(value) < 9 else structured(value)
    channels = value if isinstance(value, list) else [value or 0]
    if not channels or not all(type(channel) is int for channel in channels):
        raise bad_record(f"lhotse's channels must be numbers, not {brief(value)}; correct them")
    return channels
