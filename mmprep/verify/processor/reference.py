"""What the checkpoint's own transformers processor makes of a sample."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from msgspec import structs

from mmprep.chat.options import read_tools, template_arguments
from mmprep.chat.template import PRINTED_PART
from mmprep.errors import cause_of
from mmprep.format.layouts.base import NO_PLACEHOLDER
from mmprep.format.manifest import EncodeManifest
from mmprep.format.meta import MediaItem
from mmprep.models.budgets import SIZES
from mmprep.models.families import TEXT, family_named
from mmprep.models.family import Incomparable
from mmprep.models.generic.arguments import processor_arguments
from mmprep.models.generic.exchange import fixed_prompt
from mmprep.models.generic.processor import is_unread, model_options, positions_by, rope_index
from mmprep.models.generic.text import placeholder_token
from mmprep.models.pretrained import (
    add_tokens,
    affixes_of,
    is_allowed,
    pretrained,
    pretrained_processor,
)
from mmprep.models.renderers import tool_source
from mmprep.sample import Media, Part, Sample, Text, Turn
from mmprep.settings import flag
from mmprep.verify.processor.media import media_arguments

_OWN_TEXT = ("media_position", "image_start_end")
_OWN_MEDIA = {
    "image": ("image_as_video", "total_pixels", "total_tiles"),
    "video": ("total_pixels",),
    "audio": ("max_windows", "window_overlap", "audio_level", "audio_channel"),
}
_NEVER_NEEDED = ("labels", "video_metadata")
_TURN_FIELDS = ("tool_calls", "tool_call_id", "name", "reasoning_content")
_EXCHANGE = Turn("user", [Text("a")]), Turn("assistant", [Text("b")])


def require_processor(encoded: EncodeManifest) -> None:
    if encoded.model.generation:
        raise Incomparable("generation data has no transformers processor")
    if any(map(encoded.settings.get, ("preset", "vision_tower", "audio_tower", "speech_tower"))):
        raise Incomparable("a composed model has no transformers processor")


class ReferenceProcessor:
    def __init__(self, name: str, family: str, new_tokens: Sequence[str] = ()) -> None:
        self._name, self._family = name, family_named(family)
        if self._family is TEXT:
            self._processor = pretrained(transformers.AutoTokenizer, name)
        else:
            self._processor = pretrained_processor(name)
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        add_tokens(self._tokenizer, new_tokens)
        added = self._tokenizer.added_tokens_decoder.values()
        # Some tokenizers do not call the markers of their turns special.
        template = str(self._processor.chat_template or self._tokenizer.chat_template or "")
        self._controls = [
            str(t) for t in added if t.special or (str(t).strip() and str(t) in template)
        ]

    def why_other_ids(
        self, turns: Sequence[Turn], encoded: EncodeManifest, texts: Sequence[str]
    ) -> str | None:
        """Why the ids are meant to differ from the processor's, if they are."""
        settings = encoded.settings
        if turns[0].role == "document":
            return "a caption or a page is no conversation for the chat template"
        if settings.get("template") not in (None, "auto"):
            return "--template replaces the checkpoint's own"
        if any(layout.token_id < NO_PLACEHOLDER for layout in encoded.model.media.values()):
            return "the processor writes no sentinels"
        for name in _OWN_TEXT:
            if settings.get(name) not in (None, False, "inline"):
                return f"the processor has no {flag(name)}"
        live = {*settings.get("allow_token", ()), *settings.get("add_token", ())}
        typed = (c for c in self._controls for text in texts if c in text)
        if not all(is_allowed(control, live) for control in typed):
            return "a control token in the text is kept as text"
        if "strftime_now" in str(self._processor.chat_template):
            return "the chat template writes the day's date"
        return None

    def process(
        self,
        sample: Sample,
        turns: Sequence[Turn],
        items: Sequence[MediaItem],
        encoded: EncodeManifest,
    ) -> dict[str, Any]:
        """`items` say which frames of each video were kept."""
        media = [part for turn in turns for part in turn.content if isinstance(part, Media)]
        options = self._sizes(sample, {part.kind for part in media}, encoded)
        with _as_reference():
            text = self._text(turns, sample.tools, encoded.settings)
            if self._family is TEXT:
                return dict(self._tokenizer([text], add_special_tokens=False, return_tensors="pt"))
            if (bos := self._tokenizer.bos_token) and text.startswith(bos):
                options["add_special_tokens"] = False  # As the processor's own chat route does.
            return self._call(text, media, items, encoded, options)

    def _call(
        self,
        text: str | None,
        media: Sequence[Media],
        items: Sequence[MediaItem],
        encoded: EncodeManifest,
        options: dict[str, Any],
    ) -> dict[str, Any]:
        if arguments := encoded.settings.get("processor_arg"):
            options = options | processor_arguments(arguments, self._processor)
        given = self._family.reference(media_arguments(self._processor, media, items))
        # An argument must not be given both by itself and in its group.
        for name in [
            name for name in ("do_sample_frames", "input_data_format", "fps") if name in given
        ]:
            options["videos_kwargs"] = {**options.get("videos_kwargs", {}), name: given.pop(name)}
        if "videos" in given:
            options["videos_kwargs"] |= {"return_metadata": True}
        options |= model_options(self._config)
        texts = None if text is None else [text]
        outputs = dict(self._processor(text=texts, return_tensors="pt", **options, **given))
        heard = {"use_audio_in_video": True} if given.get("load_audio_from_video") else {}
        return outputs | heard

    def ask(
        self,
        question: str | None,
        media: Sequence[Media],
        items: Sequence[MediaItem],
        encoded: EncodeManifest,
    ) -> dict[str, Any]:
        """For a model that holds no chat. Some processors add the placeholder themselves."""
        (kind,), info = {part.kind for part in media}, encoded.model
        options = self._sizes(Sample("", "", 0, []), {kind}, encoded)
        if question is None:
            mask = {"return_attention_mask": True} if self._family.exchange else {}
            with _as_reference():
                return self._call(None, media, items, encoded, options | mask)
        if prompt := fixed_prompt(self._processor, kind):
            with _as_reference():
                return self._call(prompt, media, items, encoded, options)
        with suppress(Exception):
            outputs = self._call(question, media, items, encoded, options)
            if info.media[kind].token_id in (NO_PLACEHOLDER, *outputs["input_ids"][0].tolist()):
                return outputs
        with _as_reference():
            text = placeholder_token(self._processor, kind) + question
            return self._call(text, media, items, encoded, options)

    def tokens(self, text: str) -> Any:
        return torch.tensor(self._tokenizer.encode(text, add_special_tokens=False))

    def unended(self, ids: Any) -> Any:
        suffix = list(affixes_of(self._tokenizer).suffix)
        return ids[: -len(suffix)] if suffix and ids[-len(suffix) :].tolist() == suffix else ids

    def is_needed(self, key: str) -> bool:
        """Whether the model reads this output of the processor, and does worse without."""
        if key in (*_NEVER_NEEDED, *self._family.unneeded) or self._family is TEXT:
            return False
        return not is_unread(key, self._config)

    def _text(self, turns: Sequence[Turn], tools: Any, settings: Mapping[str, Any]) -> str:
        mode, arguments = settings.get("system_mode", "keep"), {}
        if settings.get("template") in (None, "auto"):  # Otherwise only the media is compared.
            arguments = template_arguments(settings.get("template_arg", ()))
        if settings.get("targets") == "none":
            arguments["add_generation_prompt"] = True
        if not tools and settings.get("tools"):
            tools = read_tools(settings["tools"])

        with_tools = tools or any(turn.tool_calls or turn.role == "tool" for turn in turns)
        source = tool_source(self._tokenizer)
        if with_tools and source and "tool_calls" not in str(self._processor.chat_template):
            if self._family is not TEXT and any(
                isinstance(p, Media) for t in turns for p in t.content
            ):
                turns = [self._with_placeholders(turn) for turn in turns]
            arguments["chat_template"] = source
        plain = self._family is TEXT or "chat_template" in arguments

        def render(*shown: Turn, tools: Any = tools) -> str:
            messages = [_message(turn, plain) for turn in shown]
            templated = self._processor.chat_template and not plain
            apply = (self._processor if templated else self._tokenizer).apply_chat_template
            text = str(apply(messages, tools=tools, tokenize=False, **arguments))
            if not PRINTED_PART.search(text):
                return text
            # The template wants a string where a turn has only text.
            has_media = [any(isinstance(part, Media) for part in turn.content) for turn in shown]
            messages = [_message(t, not media) for t, media in zip(shown, has_media, strict=True)]
            return str(apply(messages, tools=tools, tokenize=False, **arguments))

        turns = [turn for turn in turns if turn.role != "system" or mode == "keep"]
        if (system := settings.get("system")) is not None and turns[0].role != "system":
            turns = [Turn("system", [Text(system)]), *turns]
        text = render(*turns)
        if mode != "remove":
            return text
        # Where an empty system turn makes the text no longer, it has displaced a default one.
        blank, earlier = Turn("system", [Text("")]), _EXCHANGE
        try:
            if len(render(blank, *earlier, tools=None)) > len(render(*earlier, tools=None)):
                return text
        except TemplateError:  # It takes no system turn.
            return text
        if text != render(*turns, tools=None):
            return render(blank, *turns)
        later, bos = render(*earlier, *turns)[len(render(*earlier)) :], self._tokenizer.bos_token
        return bos + later if bos and text.startswith(bos) and not later.startswith(bos) else later

    def _with_placeholders(self, turn: Turn) -> Turn:
        """As text, for a template that takes no parts: what the usual one writes for each item."""

        def written(*parts: Part) -> str:
            message = _message(Turn("user", [Text("\0"), *parts, Text("\0")]), as_string=False)
            return str(self._processor.apply_chat_template([message]).split("\0")[1])

        content = [Text(written(p)) if isinstance(p, Media) else p for p in turn.content]
        return structs.replace(turn, content=content)

    def _sizes(self, sample: Sample, kinds: set[str], encoded: EncodeManifest) -> dict[str, Any]:
        """The budgets that were given, as the processor takes them."""
        options: dict[str, Any] = {}
        for kind in sorted(kinds):
            for name in (*_OWN_MEDIA[kind], *SIZES[kind]):
                if sample.extra.get(name) not in (None, ""):
                    raise Incomparable(f"the record has its own {name}")
                if name in _OWN_MEDIA[kind] and encoded.settings.get(name) not in (None, "keep"):
                    raise Incomparable(f"the processor has no {flag(name)}")
            if given := [name for name in SIZES[kind] if encoded.settings.get(name)]:
                arguments = self._family.size_arguments(kind, encoded.model.processor[kind])
                if arguments is None:
                    raise Incomparable(f"the processor has no {flag(given[0])}")
                options[f"{kind}s_kwargs"] = arguments
        return options

    @cached_property
    def _config(self) -> Any:
        return pretrained(transformers.AutoConfig, self._name)

    @cached_property
    def _rope_index(self) -> Any:
        return rope_index(self._config)

    def positions(self, inputs: Mapping[str, Any]) -> Any:
        """M-RoPE positions [3, tokens], by the model's own rule."""
        mask = inputs.get("feature_attention_mask")
        renamed = {  # As the Qwen Omnis' `forward` hands them on.
            "second_per_grids": inputs.get("video_second_per_grid"),
            "audio_seqlens": None if mask is None else mask.sum(-1),
        }
        return positions_by(self._rope_index, {**inputs, **renamed})


@contextmanager
def _as_reference() -> Iterator[None]:
    try:
        yield
    except Incomparable:
        raise
    except Exception as error:  # Decoders, templates and processors can raise anything.
        raise Incomparable(f"the reference failed on it ({cause_of(error)[:200]})") from None


def _message(turn: Turn, as_string: bool) -> dict[str, Any]:
    parts = [
        {"type": "text", "text": part.text} if isinstance(part, Text) else {"type": part.kind}
        for part in turn.content
        if isinstance(part, Text | Media)
    ]
    content = "".join(part["text"] for part in parts) if as_string else parts
    fields = {name: value for name in _TURN_FIELDS if (value := getattr(turn, name))}
    return {"role": turn.role, "content": content, **fields}
