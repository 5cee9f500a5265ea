"""Whisper: a sound of at most one window, and its text after the language and the task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from mmprep.chat.segments import Placeholder
from mmprep.errors import BadSample, SettingsError
from mmprep.format.batching import ENCODER_DECODER
from mmprep.format.layouts.base import NO_PLACEHOLDER, Comparison
from mmprep.format.model import ModelInfo
from mmprep.media.source import name_of
from mmprep.models.exchange import Exchange, Question
from mmprep.models.family import Checkpoint, Family
from mmprep.models.parts.base import Context, MediaPart
from mmprep.models.parts.markup import Markup
from mmprep.models.pretrained import added_tokens
from mmprep.models.processors import windows
from mmprep.models.settings import ModelSettings
from mmprep.sample import Media
from mmprep.settings import suggest

_LANGUAGE_FIELDS = ("source_lang", "language", "lang", "locale")
_TASKS = {"asr": "transcribe", "ast": "translate", "s2t_translation": "translate"}
"""As NeMo's manifests name them."""
_NEEDED = [
    f"<|{n}|>" for n in ("startoftranscript", "en", "transcribe", "translate", "notimestamps")
]
_ENGLISH_ONLY = 51864
"""The vocabulary of the `.en` models, which take no language and no task."""


@dataclass(frozen=True, kw_only=True)
class Transcription(Exchange):
    languages: Mapping[str, int]
    """Their tokens, by code and by English name."""
    tasks: Mapping[str, int]
    multilingual: bool
    no_timestamps: int
    language: str | None
    task: str | None

    def ask(
        self,
        part: MediaPart,
        media: Media,
        question: str,
        fields: Mapping[str, Any],
        context: Context,
    ) -> Question:
        if question:
            raise BadSample("template", "Whisper takes no question; give a sound and its text")
        start = [*self.start, *self.prefix(fields), self.no_timestamps]
        notes = set[str]()
        encoded = part.encode(media, replace(context, notes=notes))
        if any(note.startswith("sound cut") for note in notes):
            raise BadSample(
                "too_large",
                f"{name_of(media)} lasts longer than the {encoded.facts['duration']:.0f} s that "
                "Whisper hears, so its text would not match; divide it into records with a `clip`",
            )
        context.notes.update(notes)
        return Question([], replace(encoded, runs=[]), {}, start)

    def start_for(self, answer: str, start: Sequence[int]) -> Sequence[int]:
        """A text that begins with a time, such as <|0.00|>, is one with timestamps."""
        return (
            start[:-1] if answer.lstrip()[:2] == "<|" and answer.lstrip()[2:3].isdigit() else start
        )

    def prefix(self, fields: Mapping[str, Any]) -> list[int]:
        """The record's own language and task come before those of the flags."""
        given = {
            str(name).lower(): value for name, value in fields.items() if value not in (None, "")
        }
        spoken = next((given[name] for name in _LANGUAGE_FIELDS if name in given), self.language)
        if spoken is None and self.multilingual:
            raise BadSample(
                "bad_record", "Whisper needs its language; give it a `language`, or add --language"
            )
        language, english = self.language_token(spoken or "en"), self.languages["en"]
        written = self.language_token(given["target_lang"]) if "target_lang" in given else None
        implied = "translate" if written not in (None, language) else self.task or "transcribe"
        task = str(given.get("task", given.get("taskname", implied))).lower()
        task = _TASKS.get(task, task)
        if task not in self.tasks:
            raise BadSample(
                "bad_record", f"Whisper has no task {task!r}; {suggest(task, self.tasks)}"
            )
        if written not in (None, english if task == "translate" else language):
            raise BadSample(
                "bad_record",
                f"Whisper cannot {task} {spoken} into {given['target_lang']}; it translates only "
                "into English",
            )
        if not self.multilingual and (language, task) != (english, "transcribe"):
            raise BadSample("bad_record", "this Whisper only transcribes English; use another")
        return [language, self.tasks[task]] if self.multilingual else []

    def language_token(self, name: object) -> int:
        if (spelled := _code(name)) in self.languages:
            return self.languages[spelled]
        raise BadSample(
            "bad_record", f"Whisper has no language {name!r}; {suggest(spelled, self.languages)}"
        )


def _code(name: object) -> str:
    """
    >>> _code("de-AT"), _code("pt_BR"), _code(" German")
    ('de', 'pt', 'german')
    """
    return str(name).strip().lower().replace("_", "-").partition("-")[0]


def _media(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    audio = windows(
        checkpoint.processor.feature_extractor,
        Markup(""),
        ("input_features", "attention_mask", None),
        placeholder=Placeholder(""),
        max_windows=1,
        one_window=True,
    )
    layout = msgspec.structs.replace(audio.layout, token_id=NO_PLACEHOLDER)
    return {"audio": replace(audio, layout=layout)}


def _exchange(checkpoint: Checkpoint, settings: ModelSettings) -> Transcription:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    ids, config = added_tokens(checkpoint.tokenizer), checkpoint.config
    if lacking := [token for token in _NEEDED if token not in ids]:
        raise SettingsError(f"--model has no Whisper tokenizer: it lacks {lacking[0]}; restore it")
    codes = {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE
    exchange = Transcription(
        start=(ids["<|startoftranscript|>"],),
        end=(checkpoint.tokenizer.eos_token_id,),
        longest=config.max_target_positions,
        languages={name: ids[f"<|{c}|>"] for name, c in codes.items() if f"<|{c}|>" in ids},
        tasks={task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        multilingual=config.vocab_size != _ENGLISH_ONLY,
        no_timestamps=ids["<|notimestamps|>"],
        language=settings.language,
        task=settings.task,
    )
    try:
        exchange.prefix({"language": settings.language or "en"})
    except BadSample as error:
        raise SettingsError(f"--language or --task: {error.message}") from None
    return exchange


def _check(info: ModelInfo, config: Any) -> Iterator[Comparison]:
    yield "the number of mel bands", info.media["audio"].bands, config.num_mel_bins  # type: ignore[attr-defined]


def _export(info: ModelInfo, settings: ModelSettings, processor: Any) -> list[str]:
    if settings.language or settings.task:
        language = settings.language and _code(settings.language)
        processor.tokenizer.init_kwargs.update(
            language=language, task=settings.task or "transcribe"
        )
        processor.tokenizer.set_prefix_tokens(language, settings.task or "transcribe")
    return ["language", "task"]


WHISPER = Family(
    "whisper",
    ("whisper",),
    _media,
    export=_export,
    check=_check,
    batching=lambda _: ENCODER_DECODER,
    exchange=_exchange,
    settings=("language", "task"),
)
