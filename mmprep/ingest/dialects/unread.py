"""Fields that may not go unread: they could change what is trained, or what media is shown.

Any other key that no dialect reads is metadata. These are told by name, and then by whether the
value could mean anything for this sample. --ignore declares one harmless.
"""

import base64
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mmprep.errors import BadSample
from mmprep.ingest.fields import FIELD_OF, MEDIA_FIELDS, SPELLINGS
from mmprep.ingest.locate.embedded import BASE64_MEDIA
from mmprep.ingest.values import (
    TarMedia,
    as_number,
    bad_record,
    brief,
    kind_of,
    seconds,
    structured,
    suffix_of,
    truth,
)
from mmprep.query.lookup import plain_key
from mmprep.sample import Audio, Image, Sample, Text, Turn, Video

_START = r"(start|begin)(_?(time|sec|secs|seconds?|s|ms|offset|timestamp))?|time_?start|onset"
_END = r"(end|stop)(_?(time|sec|secs|seconds?|s|ms|offset|timestamp))?|time_?end"
_TIMES = rf"((clip|video|audio|segment|seg)_?)?({_START}|{_END})"
_RANGES = r"clips?|timestamps?|segment|span|interval|time_?(range|span|stamps?)"
_FRAMES = r"(start|begin|end)_?frame(_?(idx|index))?|frame_?(start|end|range|idx|ids|index|indices)"
_CROPS = r"crop(_?(box|bbox|region))?"
_WEIGHTS = (
    r"(loss|sample|example)_?(weights?|scale)|weight|loss|train|trainable"
    r"|(loss|label|completion|assistant|train)_masks?|train_(detail|on_inputs?)"
)
_MEDIA_KEYS = "|".join(key for field in MEDIA_FIELDS for key in SPELLINGS[field])
_OTHER_SIDE = r"messages|response|output|answer|images?|videos?|audios?|tools"


@dataclass(frozen=True)
class Rule:
    keys: str
    """A pattern for the whole key, as `plain_key` spells it."""
    matters: Callable[[Any, Sample], object]
    meaning: str
    """What the field could say. Like `fix`, it may name the {key}."""
    fix: str
    dialects: tuple[str, ...] = ()
    """The only ones that it holds for, and then only if no flag has chosen the dialect."""
    beside: tuple[str, ...] = ()
    """If there are any, it holds only in a record with one of these unread keys."""


def _shows(sample: Sample, *kinds: type) -> bool:
    return any(isinstance(media, kinds) for media in sample.media())


def _turns(sample: Sample) -> list[Turn]:
    return [*sample.messages, *(sample.chosen or ()), *(sample.rejected or ())]


def _texts(sample: Sample) -> list[Text]:
    return [part for turn in _turns(sample) for part in turn.content if type(part) is Text]


def _answered(sample: Sample) -> bool:
    return any(turn.role == "assistant" for turn in _turns(sample))


def _leaves(value: Any, depth: int = 3) -> list[Any]:
    items = list(value.values()) if isinstance(value, dict) else value
    if not (depth and isinstance(items, list)):
        return [value]
    return [leaf for item in items for leaf in _leaves(item, depth - 1)]


def _unsaid(value: Any, sample: Sample) -> bool:
    """Whether it holds text that the sample lacks."""
    thoughts = [turn.reasoning_content or "" for turn in _turns(sample)]
    said = " ".join(" ".join([*(part.text for part in _texts(sample)), *thoughts]).split())
    texts = (leaf for leaf in _leaves(structured(value)) if isinstance(leaf, str))
    return any(" ".join(re.sub(r"<\w+>", " ", text).split()) not in said for text in texts)


_MODES = frozenset(["on", "off", "true", "false", "none", "auto", "low", "medium", "high"])


def is_new_reasoning(value: Any, sample: Sample) -> bool:
    """A word such as `off` only says how the answer was generated."""
    return not (type(value) is str and value.strip().lower() in _MODES) and _unsaid(value, sample)


def _is_option(value: Any, sample: Sample) -> bool:
    """An answer of one letter means nothing without them."""
    answers = [part for part in sample.messages[-1].content if type(part) is Text]
    is_letter = any(re.fullmatch(r"\(?[A-J][.)]?", part.text.strip()) for part in answers)
    return is_letter and _unsaid(value, sample)


def _other_prompt(value: Any, sample: Sample) -> bool:
    """A prompt that repeats the one that was read, with more around it, is that one."""
    asked = [part for turn in _turns(sample) if turn.role == "user" for part in turn.content]
    texts = (part.text.strip() for part in asked if type(part) is Text)
    return _unsaid(value, sample) and not any(text and text in str(value) for text in texts)


def _is_time(value: Any, sample: Sample) -> bool:
    """Dates and Unix times say when a recording was made."""
    if not _shows(sample, Video, Audio):
        return False
    value = structured(value)
    leaves = _leaves(value) if isinstance(value, list) else [value]
    return all((time := seconds(leaf)) is not None and time < 1e8 for leaf in leaves)


def _is_range(value: Any, sample: Sample) -> bool:
    return isinstance(structured(value), list) and _is_time(value, sample)


def _is_weight(value: Any, _: Sample) -> bool:
    leaves = _leaves(structured(value))
    return any(truth(leaf) is False or as_number(leaf) not in (None, 1) for leaf in leaves)


def _is_verdict(value: Any, sample: Sample) -> bool:
    """Beside a caption, a number is a class."""
    word = value.strip().lower() if type(value) is str else value
    if value is False or word == "false":
        return True
    is_bad = word in ("bad", "undesirable", "rejected") or as_number(value) in (0, -1)
    return is_bad and _answered(sample)


def _other_side(value: Any, sample: Sample) -> bool:
    return sample.chosen is None and truth(value) is None


_NO_WEIGHTS = "mmprep can only train on a whole answer or leave it out: give turns `train: false`"
_AS_PROMPT = "add --user '{{{key}}}\\n{{QUESTION}}', with the question's key,"
_AS_CLIP = (
    "if the file is the whole recording, name the seconds with --column clip_start=KEY --column "
    "clip_end=KEY, or with --column offset=KEY beside a 'duration',"
)
_SIDES = ("a", "b", "left", "right")
_QUESTIONS = ("alpaca", "preference", "rejected")
_CAPTIONS = ("caption", "segment", "text", "media")

RULES = (
    # What is trained.
    Rule(r"loss", lambda value, _: truth(value) is False, "the loss is off", _NO_WEIGHTS + ","),
    Rule(
        rf"(?!loss$)({_WEIGHTS})",
        _is_weight,
        "how much is trained",
        "add --column loss_weight={key} if it is one number above 0 for the whole record, give "
        "its turns a `loss_weight` or `train: false`,",
    ),
    Rule(
        r"mask",
        lambda value, _: str(value).lower() in ("assistant", "gpt"),
        "that the answers are no targets",
        "swap the speakers' roles,",
    ),
    Rule(
        r"label|kto_\w+|(is_)?(correct|preferred|desirable)|is_chosen",
        _is_verdict,
        "that the text is a bad example",
        "add --column kto_tag={key} if 0 or false marks an undesirable answer, select by it with "
        "--where and --ignore it,",
    ),
    Rule(
        r"labels|step_labels",
        lambda value, _: any(leaf is False or leaf == -100 for leaf in _leaves(structured(value))),
        "which steps or tokens are trained",
        _NO_WEIGHTS + ",",
    ),
    Rule(
        rf"chosen|rejected|(chosen|rejected|preferred|non_preferred)_({_OTHER_SIDE})|completions",
        _other_side,
        "that this is one side of a preference",
        "name both sides with --column chosen=KEY --column rejected=KEY,",
        ("messages", "alpaca", "interleaved", *_CAPTIONS),
    ),
    Rule(
        r"(chosen|rejected)_(images?|videos?|audios?|tools)|(positive|negative)_messages",
        lambda value, sample: value != sample.tools,
        "what another side is shown",
        "write each side as whole turns under 'chosen' and 'rejected',",
    ),
    Rule(
        r"margin",
        lambda value, sample: sample.chosen and as_number(value),
        "by how much one side must win",
        "no loss of mmprep's has a margin: remove it,",
    ),
    Rule(
        "|".join(SPELLINGS["output"]),
        lambda _, sample: sample.messages[-1].role != "assistant",
        "the answer to the last turn",
        "add --column prompt=messages, with the conversation's key, to train on it alone,",
        ("messages",),
    ),
    Rule(
        r"solution|ground_truth|reward_model|reference_answer",
        lambda _, sample: sample.messages[-1].role == "user",
        "that the turns are only a prompt, as for GRPO, so that their answers are no targets",
        "add --format prompt to keep it as their ground truth, add --column prompt=messages "
        "--column answer={key}, with the conversation's key, to train on that answer alone,",
        ("messages",),
    ),
    Rule(
        "|".join(SPELLINGS["output"]),
        _unsaid,
        "what is to be trained in place of the text",
        "add --column caption={key} to train on it alone, --column question=text, with the text's "
        "key, if it answers the text,",
        _CAPTIONS,
    ),
    Rule(
        r"translation|translated_text|t(gt|arget)_text",
        lambda value, sample: _shows(sample, Audio) and _unsaid(value, sample),
        "the text in the target language",
        "add --column caption={key},",
        _CAPTIONS,
        beside=("target_lang", "task", "taskname"),
    ),
    Rule(
        r"reasoning|reasoning_content|thinking|thoughts?|(complex_|long_)?cot|chain_of_thought",
        is_new_reasoning,
        "the answer's reasoning",
        "add --column reasoning_content={key},",
        ("alpaca", "messages"),
    ),
    Rule(
        r"reflection|corrected|revision|critiques",
        lambda value, sample: " " in str(value) and _unsaid(value, sample),
        "a better answer",
        "write the target with --assistant, as in --assistant '{{{key}}}',",
        ("alpaca",),
    ),
    Rule(
        r"labels?|correct(_answer)?|answer_(idx|index)|gold|scores|ranks",
        lambda _, sample: any(part.alternatives for part in _texts(sample)),
        "which of the answers is right",
        "pick it with --assistant, as in '{{answers[{key}]}}',",
        ("alpaca",),
    ),
    Rule(
        r"_skipme|custom",
        lambda value, _: truth(value.get("_skipme") if isinstance(value, dict) else value),
        "that NeMo skips the record",
        "leave such records out with --where,",
    ),
    Rule(
        r"rttm_filepath",
        lambda _, sample: [part.text for part in _texts(sample)] == ["-"],
        "that the target is who speaks when, and the text a stand-in",
        "give the record a transcript,",
    ),
    # What the model is asked.
    Rule(r"context|article|passage", _unsaid, "what is asked about", _AS_PROMPT, _QUESTIONS),
    Rule(
        r"instruction|prompt|question|query",
        _other_prompt,
        "a part of the prompt",
        _AS_PROMPT,
        _QUESTIONS,
    ),
    Rule(
        r"choices|options",
        _unsaid,
        "what the answer is chosen from",
        "add --user '{{QUESTION}}\\n{{{key}:lettered}}', with the question's key,",
        _QUESTIONS,
    ),
    Rule(
        r"[a-j]|(option|choice)_?[a-j\d]|candidates",
        _is_option,
        "what the answer is chosen from",
        "write the options into the prompt with --user, as in '{{QUESTION}}\\n{{{key}}}',",
        ("alpaca",),
    ),
    Rule(
        r"instruction|question",
        _unsaid,
        "what the text is an answer to",
        "fill in the answer, add --user '{{{key}}}' if the text is the answer,",
        _CAPTIONS,
    ),
    Rule(
        r"context",
        lambda value, sample: _shows(sample, Audio) and _unsaid(value, sample),
        "what the text is an answer to",
        "add --user '{{{key}}}',",
        _CAPTIONS,
    ),
    Rule(
        "|".join(["history", *SPELLINGS["system"]]),
        lambda value, sample: _answered(sample) and _unsaid(value, sample),
        "how the conversation begins",
        "move it into the turns,",
    ),
    Rule(
        r"chat_template_kwargs|mm_processor_kwargs|enable_thinking",
        lambda value, _: any(leaf is not None for leaf in _leaves(structured(value))),
        "how this record is rendered",
        "give encode a --template-arg for all records, or write a budget such as 'max_pixels' as "
        "a field of the record,",
    ),
    # Which media, and which stretch of it.
    Rule(
        r"(image|img|video|audio)_?\d+",
        lambda value, _: as_number(value) is None,
        "that further media is shown",
        "name each such key, as in --column image={key},",
    ),
    Rule(rf"{_TIMES}|offset", _is_time, "which stretch is shown", _AS_CLIP),
    Rule(
        _RANGES,
        _is_range,
        "which stretch is shown",
        "add --column clip={key} if it is [start, end] in the whole recording,",
    ),
    Rule(
        rf"{_FRAMES}|cut|timestamp",
        lambda value, sample: _shows(sample, Video) and _is_time(value, sample),
        "which frames are shown",
        "give the stretch in seconds as 'clip',",
    ),
    Rule(
        r"recording_id",
        lambda _, sample: not any(sample.media()),
        "that the text belongs to a recording",
        "ingest lhotse's cuts, or its recordings with their supervisions,",
        ("text",),
    ),
    Rule(
        r"channels?|channel_index",
        lambda value, sample: (
            _shows(sample, Audio)
            and (isinstance(structured(value), list) or str(value).lower() in _SIDES)
        ),
        "which channels are heard",
        "give one 'channel' as a number from 0,",
    ),
    Rule(
        r"channel_selector",
        lambda value, sample: _shows(sample, Audio) and value != "average",
        "which channels are heard",
        "give one 'channel' as a number from 0,",
    ),
    Rule(
        r"pages|page_range",
        lambda value, sample: _shows(sample, Image) and isinstance(structured(value), list),
        "which pages are shown",
        "write each as an image part with its 'page',",
    ),
    Rule(
        _CROPS,
        lambda value, sample: (
            _shows(sample, Image, Video) and isinstance(structured(value), list | dict)
        ),
        "which part of the picture is shown",
        "mmprep shows whole pictures: crop the file,",
    ),
    Rule(
        r"rotate|rotation",
        lambda value, sample: _shows(sample, Image) and as_number(value) in (90, 180, 270, -90),
        "which way up the picture is",
        "turn the file,",
    ),
)

Suspect = tuple[str, Rule]
"""An unread key, and a rule that its name falls under."""


def suspects(keys: Sequence[str], dialect: str | None) -> list[Suspect]:
    """`dialect` is None if flags have chosen it."""
    return [
        (key, rule)
        for key in keys
        for rule in _rules_for(plain_key(key))
        if (not rule.dialects or dialect in rule.dialects)
        and (not rule.beside or any(plain_key(other) in rule.beside for other in keys))
    ]


@lru_cache(4096)
def _rules_for(key: str) -> list[Rule]:
    rules = [rule for rule in RULES if re.fullmatch(rule.keys, key)]
    if (field := FIELD_OF.get(key)) in MEDIA_FIELDS:
        rules.append(_other_media("audio" if field == "speech" else field.removesuffix("s")))
    return rules


def _other_media(kind: str) -> Rule:
    """A second key for a kind that is shown, such as `image_url`, only says where it came from."""
    return Rule(
        "",
        lambda _, sample: all(media.kind != kind for media in sample.media()),
        f"that there is {kind} media too",
        "this dialect has no place for it: write the record as 'messages',",
    )


def require_harmless(found: Sequence[Suspect], record: dict[str, Any], sample: Sample) -> None:
    for key, rule in found:
        if not rule.matters(record[key], sample):
            continue
        keys = ",".join(
            k for k, other in found if other is rule and rule.matters(record[k], sample)
        )
        raise bad_record(
            f"the field {brief(key)} is {brief(record[key])}, which could say {rule.meaning}; "
            f"{rule.fix.format(key=key[:80])} or add {ignoring(keys)} if it is harmless"
        )


_OFTEN_NO_MEDIA = ("ts", "pt", "pth", "pdf")
"""TypeScript, Portugal's hosts, and the documents that a text was taken from."""


def require_no_media(key: str, value: Any) -> None:
    """Of an unread key, in a sample that has no media."""
    first = value[0] if type(value) is list and value else value
    name = first.get("path") if type(first) is dict else first
    kind = None
    if type(name) is str and "." in name and len(name) < 500 and "\n" not in name:
        kind = None if suffix_of(name) in _OFTEN_NO_MEDIA else kind_of(name)
    elif type(first) is TarMedia:
        kind = kind_of(first.name)
    elif type(first) is bytes and BASE64_MEDIA.match(base64.b64encode(first[:48]).decode()):
        kind = "image"
    if kind or (type(first) is dict and first.get("bytes")):
        raise bad_record(
            f"the sample has no media, but the field {brief(key)} looks like some: {brief(value)}; "
            f"add --column {kind or 'image'}={key[:80]}, or {ignoring(key)} if it only says where "
            "the text came from"
        )


def ignoring(keys: str) -> str:
    """The flag for these keys, which commas part.

    >>> ignoring("Start Time,end")
    '--ignore start_time,end'
    """
    return f"--ignore {plain_key(keys)[:200]}"


_IN_ANY = (
    (r"(\w+_)?(loss|weights?|mask(s|ed)?|train(able|ing)?)(_\w+)?", "how much of it is trained"),
    (rf"{_MEDIA_KEYS}|attachments|files|documents?", "what media it shows"),
)
_IN_MEDIA = (
    *_IN_ANY,
    (rf"{_CROPS}|rotate|rotation|pages?(_\w+)?|channel(_\w+)?", "which part of it is shown"),
)
_STRETCH = ((rf"{_TIMES}|{_RANGES}|{_FRAMES}|offset", "which stretch is shown"),)
_INSIDE = {
    "turn": (
        *_IN_ANY,
        (r"kto_tag|desirable|candidates|(chosen|rejected)(_\w+)?", "which answer is wanted"),
        (r"(tool|function)_?(calls?|uses?)|tools|refusal|recipient", "what it says"),
        (r"(reasoning|thinking|thoughts?)_?(details|blocks|text)?", "what it says"),
    ),
    "part": (*_IN_ANY, (r"text", "what it says")),
    "media": _IN_MEDIA,
    "media part": (*_IN_MEDIA, (r"text", "what is said beside it")),
    # These hold as well where there is a video or a sound.
    "timed turn": ((rf"{_TIMES}|clip|offset", "which stretch is shown"),),
    "timed media": _STRETCH,
    "timed part": _STRETCH,
}


@lru_cache(4096)
def _meaning_inside(what: str, key: str) -> str | None:
    return next((said for keys, said in _INSIDE.get(what, ()) if re.fullmatch(keys, key)), None)


def refusal_inside(what: str, key: str, value: Any) -> BadSample | None:
    """For an unread key of a turn, a part, or an object that stands for media."""
    if not (meaning := _meaning_inside(what, plain_key(key))):
        return None
    return bad_record(
        f"the {what.split()[-1]} field {brief(key)} is {brief(value)}, which could say {meaning}, "
        f"and mmprep cannot honour it there; rewrite it, or add {ignoring(key)} if it is harmless"
    )
