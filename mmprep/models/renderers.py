"""Choosing how conversations and documents are rendered: by name, by file, or as the checkpoint."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmprep import storage
from mmprep.chat.fixed import DocumentTemplate, FixedTemplate
from mmprep.chat.jinja import variables_of
from mmprep.chat.named import TEMPLATES
from mmprep.chat.options import template_arguments
from mmprep.chat.segments import EXCHANGE, Placeholder, text_of
from mmprep.chat.spans import Closing, Framing, find_framing, turn_ranges
from mmprep.chat.system import without_default_system
from mmprep.chat.targets import OriginalTargets
from mmprep.chat.template import PRINTED_PART, ChatTemplate
from mmprep.chat.tokenizer import Affixes, Tokenizer
from mmprep.errors import BadSample, SettingsError
from mmprep.models.family import Checkpoint, Family
from mmprep.models.model import Renderer
from mmprep.models.presets import Preset
from mmprep.models.pretrained import START_END, added_tokens, affixes_of
from mmprep.models.settings import ModelSettings
from mmprep.sample import MEDIA_TYPES, Part, Text, Turn
from mmprep.settings import Inapplicable, suggest

_NO_END = "the chat template ends no answer, so the model cannot learn to stop; see --template"
_OURS = {"messages", "tools", "documents", "add_generation_prompt"}
"""The variables that no --template-arg can set."""
_CONTROL = re.compile(r"<\|\w+\|>|</?s>")


def make_renderers(
    name: str,
    checkpoint: Checkpoint,
    family: Family,
    placeholders: Mapping[str, Placeholder],
    settings: ModelSettings,
    preset: Preset,
) -> tuple[Renderer | None, Renderer, Inapplicable]:
    """For chats and for documents, and the settings that they do not take."""
    choice, tokenizer = settings.template or preset.template, checkpoint.tokenizer
    named, chat = TEMPLATES.get(choice), None
    inapplicable = _inapplicable(choice, settings)
    if named:
        system = None if settings.system_mode == "remove" else named.system
        chat = _named(replace(named, placeholders=placeholders, system=system), tokenizer)
    elif choice != "none":
        source = _checkpoint_source(checkpoint, name) if choice == "auto" else _file_source(choice)
        chat = _jinja(choice, source, name, checkpoint, family, placeholders, settings)
        for_tools = isinstance(chat.template, ChatTemplate) and chat.template.for_tools
        if settings.tools and "tools" not in variables_of(source) and not for_tools:
            inapplicable["tools"] = "a chat template that has no place for them; see --template"
    usual = chat.position if chat else "line" if settings.composed else "inline"
    captions = bool(named and named.captions)
    position = settings.media_position or (usual if captions else preset.position or usual)
    inner = START_END if settings.image_start_end else ("", "")
    if chat:
        wrapper = chat.wrapper[0] + inner[0], inner[1] + chat.wrapper[1]
        chat = replace(chat, position=position, trim=preset.trim, wrapper=wrapper)

    # Under `plain`, a caption comes out the same whether it is a document or an exchange.
    marker = "\n" if captions else tokenizer.eos_token or ""
    document = Renderer(
        DocumentTemplate(marker, placeholders),
        Framing((Closing(marker),)),
        replace(affixes_of(tokenizer), suffix=(), bos=None),
        "inline" if position in ("inline", "written") else "line",  # Others would reorder a page.
        wrapper=inner,
    )
    return chat, document, inapplicable


def _inapplicable(choice: str, settings: ModelSettings) -> Inapplicable:
    inapplicable = {"system": "--system-mode remove"} if settings.system_mode == "remove" else {}
    if choice in TEMPLATES or choice == "none":
        what = f"--template {choice}, which is not Jinja"
        inapplicable |= dict.fromkeys(["tools", "template_arg"], what)
    if choice in ("none", "plain"):
        inapplicable.setdefault("system", f"--template {choice}")
    if choice == "none":
        inapplicable |= dict.fromkeys(["caption_as_answer", "system_mode"], "--template none")
    return inapplicable


def _named(template: FixedTemplate, tokenizer: Any) -> Renderer:
    def single(token: str) -> int | None:
        if token in added:
            return added[token]
        ids = tokenizer.encode(token, add_special_tokens=False)
        return int(ids[0]) if len(ids) == 1 else None

    added = added_tokens(tokenizer)
    written = "".join([template.start, *template.forms.values(), template.last_marker or ""])
    return Renderer(
        template,
        template.framing,
        Affixes(affixes_of(tokenizer).prefix if template.bos else ()),
        template.position,
        wrapper=template.wrapper,
        original=template.original,
        anywhere=tuple(n for n in map(single, template.original.anywhere) if n is not None),
        notes=spelled_out(_CONTROL.findall(written), tokenizer),
    )


def spelled_out(tokens: Iterable[str], tokenizer: Any) -> tuple[str, ...]:
    """A note, if the tokenizer lacks any of these."""
    missing = " ".join(sorted(set(tokens) - added_tokens(tokenizer).keys()))
    return (f"{missing} spelled out, since the tokenizer lacks them",) if missing else ()


def _jinja(
    choice: str,
    source: str,
    name: str,
    checkpoint: Checkpoint,
    family: Family,
    placeholders: Mapping[str, Placeholder],
    settings: ModelSettings,
) -> Renderer:
    tokenizer, has_processor = checkpoint.tokenizer, checkpoint.processor is not None
    variables = {key: str(token) for key, token in tokenizer.special_tokens_map.items()}
    arguments = template_arguments(settings.template_arg)
    template = ChatTemplate(source, variables | arguments, placeholders)
    if choice == "auto" and has_processor:
        video_source = family.video_template and family.video_template()
        as_parts = replace(template, content="parts", video_source=video_source)
        as_parts = replace(as_parts, strings=_prints(as_parts))
        writes_media = any(
            _renders(as_parts, MEDIA_TYPES[k]()) for k in MEDIA_TYPES if k in placeholders
        )
        template = as_parts if writes_media else _with_content(template)
    else:
        template = _with_content(template)
    try:
        framing = find_framing(template, added_tokens(tokenizer))
    except BadSample as error:
        culprit = f"--model {name}" if choice == "auto" else f"--template {choice}"
        raise SettingsError(f"{culprit} fails on a plain conversation: {error}") from None
    if choice == "auto" and "tool_calls" not in source:
        template = replace(template, for_tools=_for_tools(template, framing, tokenizer))
    if arguments:
        _require_read(source, arguments)
    if settings.system_mode == "remove":
        tools = template.for_tools and without_default_system(template.for_tools, framing)
        template = replace(without_default_system(template, framing), for_tools=tools)
    return Renderer(
        template,
        framing,
        # Processors add them to a rendered chat; tokenizers do not.
        family.affixes or (affixes_of(tokenizer) if has_processor else Affixes()),
        "line" if placeholders and template.content != "parts" else "inline",
        original=OriginalTargets("next token"),
        notes=() if framing.closings else (_NO_END,),
    )


def _require_read(source: str, arguments: Mapping[str, Any]) -> None:
    """A template ignores what it does not know, so a misspelt name would go unnoticed."""
    read = variables_of(source)
    for name in arguments:
        if name not in read - _OURS:
            others = suggest(name, read - _OURS) if read - _OURS else "it takes none"
            raise SettingsError(f"--template-arg {name} is no argument of the template; {others}")


def _renders(template: ChatTemplate, *media: Part) -> bool:
    turns = [Turn("user", [*media, Text("a")]), Turn("assistant", [Text("b")])]
    with suppress(BadSample):
        return bool(template.render(turns, None, set()))
    return False


def _prints(template: ChatTemplate) -> bool:
    """Whether it prints the parts of a plain exchange, where it wants a string."""
    with suppress(BadSample):
        return bool(PRINTED_PART.search(template.plain(EXCHANGE)))
    return False


def _with_content(template: ChatTemplate) -> ChatTemplate:
    """With parts if it writes all of this model's placeholders, or else with the text it takes."""
    parts, one_part = replace(template, content="parts"), replace(template, content="one part")
    kinds = template.placeholders
    if kinds and all(
        kind in MEDIA_TYPES and _renders(parts, MEDIA_TYPES[kind]()) for kind in kinds
    ):
        return replace(parts, strings=_prints(parts))
    return one_part if not _renders(template) and _renders(one_part) else template


def tool_source(tokenizer: Any) -> str | None:
    """A checkpoint may keep its tool calls in the tokenizer's template, or in one of that name."""
    source = tokenizer.chat_template
    source = source.get("tool_use") if isinstance(source, dict) else source
    return source if source and "tool_calls" in source else None


def _for_tools(usual: ChatTemplate, framing: Framing, tokenizer: Any) -> ChatTemplate | None:
    """Only one that opens and closes answers as the usual one does."""
    if source := tool_source(tokenizer):
        other = _with_content(ChatTemplate(source, usual.variables, usual.placeholders))
        with suppress(BadSample):
            found = find_framing(other, added_tokens(tokenizer))
            return other if found == framing else None
    return None


def _checkpoint_source(checkpoint: Checkpoint, name: str) -> str:
    source = (
        getattr(checkpoint.processor, "chat_template", None) or checkpoint.tokenizer.chat_template
    )
    if isinstance(source, dict):
        source = source.get("default")
    if not source:
        raise SettingsError(
            f"--model {name} has no chat template; give --template a name or a Jinja file, "
            "or `none` if there are only captions and documents. For the text encoder of a video "
            "generator, add --generate video"
        )
    return str(source)


def _file_source(path: str) -> str:
    if storage.file_size(path) is None:
        raise SettingsError(
            f"--template {path} is neither a file nor a name; "
            + suggest(path, [*TEMPLATES, "auto", "none"])
        )
    try:
        text = storage.read(path).decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"--template {path} cannot be read ({error}); give UTF-8") from None
    try:
        saved = json.loads(text)
    except ValueError as error:
        if path.lower().endswith(".json"):
            raise SettingsError(f"--template {path} is no valid JSON ({error}); mend it") from None
        return text
    # As in chat_template.json, tokenizer_config.json and processor_config.json.
    match saved.get("chat_template") if isinstance(saved, dict) else saved:
        case str(source):
            return source
        case [*named]:
            for entry in named:
                match entry:
                    case {"name": "default", "template": str(source)}:
                        return source
    raise SettingsError(
        f"--template {path} is JSON without a `chat_template`; give one that has it, or Jinja"
    )


def prompt_ids(renderer: Renderer, tokenizer: Tokenizer) -> list[int] | None:
    """The tokens that follow a user's turn with `add_generation_prompt=True`."""
    try:
        segments = renderer.template.render(EXCHANGE, None, set())
        text = text_of(segments)
        ranges = turn_ranges(text, segments, EXCHANGE, renderer.framing)
    except BadSample:
        return None
    if len(ranges) < len(EXCHANGE):
        return None  # It leaves out the question.
    # A space before an answer is mostly part of the answer's first token.
    asking = text[: ranges[1].content[0]].rstrip(" ")
    if isinstance(renderer.template, ChatTemplate) and renderer.framing.prompt:
        asking = renderer.template.plain(EXCHANGE[:1], prompt=True)
    if not asking.startswith(text[: ranges[0].end]):
        return None
    tokens, _ = tokenizer.encode(asking, [], renderer.affixes)
    stop = len(tokens) - len(renderer.affixes.suffix)
    return tokens.ids[tokens.covering(0, ranges[0].end)[1] : stop].tolist() or None
