"""Setting a checkpoint's own processor to what a `Model` does, as far as it has the settings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mmprep.chat.fixed import FixedTemplate
from mmprep.chat.options import template_arguments
from mmprep.chat.template import ChatTemplate
from mmprep.export.template import as_jinja, defaults, system_prompt
from mmprep.models.budgets import SIZES
from mmprep.models.families import family_named
from mmprep.models.family import Checkpoint, Family
from mmprep.models.model import Model
from mmprep.models.pretrained import affixes_of
from mmprep.models.processors import set_options
from mmprep.models.settings import FOR_SOME
from mmprep.settings import flag

_CHAT = {"template", "system", "system_mode", "tools", "template_arg", "media_position"}
_TOOLS = (
    "the processor's template has no place for tools; with them, pass "
    "chat_template=processor.tokenizer.chat_template to apply_chat_template"
)


def configure(model: Model, checkpoint: Checkpoint) -> list[str]:
    """Changes the checkpoint's processor. Gives a line for each thing that it cannot do."""
    settings, chat = model.settings, model.chat
    family, processor = family_named(model.info.family), checkpoint.processor
    done = {*_set_sizes(model, family, processor), *family.export(model.info, settings, processor)}
    lacking = [name for name in settings.given() if name not in done]
    lacking += [name for name in ("image_as_video", "snap_frames") if getattr(settings, name)]
    lacking += [name for name in FOR_SOME if getattr(settings, name) and name not in done]
    gaps = []
    if chat and getattr(chat.template, "for_tools", None):
        gaps += [_TOOLS] * bool(settings.tools)
    if chat and (_CHAT | {"image_start_end"}) & settings.changed().keys():
        source = _template(model, checkpoint)
        for owner in filter(None, (checkpoint.processor, checkpoint.tokenizer)):
            owner.chat_template = source
        if for_tools := getattr(chat.template, "for_tools", None):
            with_tools = replace(model, chat=replace(chat, template=for_tools))
            checkpoint.tokenizer.chat_template = _template(with_tools, checkpoint)
        if isinstance(chat.template, ChatTemplate) and chat.template.content == "parts":
            lacking += ["image_start_end"] * settings.image_start_end
        if family.video_template:
            gaps.append(
                "the processor sets its template aside if there is a video; then pass "
                "chat_template=processor.chat_template to apply_chat_template"
            )
    if settings.placeholders == "sentinels":
        gaps.append("the processor writes placeholder tokens where the data has sentinels")
    return gaps + [
        f"the processor cannot apply {flag(name)} {getattr(settings, name)}, so its inputs differ "
        "wherever that had an effect; prepare the media likewise before serving"
        for name in lacking
    ]


def _set_sizes(model: Model, family: Family, processor: Any) -> Iterator[str]:
    """Gives the budgets that it has expressed."""
    for kind, values in model.info.processor.items():
        given = any(getattr(model.settings, name) for name in SIZES.get(kind, ()))
        if given and (options := family.size_arguments(kind, values)):
            set_options(getattr(processor, f"{kind}_processor"), options)
            yield from SIZES[kind]


def _template(model: Model, checkpoint: Checkpoint) -> str:
    assert model.chat
    settings, template, message = model.settings, model.chat.template, None
    assert isinstance(template, FixedTemplate | ChatTemplate)
    if settings.system is not None:
        message = {"role": "system", "content": settings.system}
        if isinstance(template, ChatTemplate):
            message = template.message("system", settings.system)
    values = template_arguments(settings.template_arg)
    values |= {"tools": model.tools} if model.tools else {}
    # A processor adds the tokenizer's BOS to a rendered chat, and a tokenizer does not.
    prefix = model.chat.affixes.prefix
    usual = isinstance(template, ChatTemplate) or prefix == affixes_of(checkpoint.tokenizer).prefix
    added = checkpoint.processor and usual
    start = "" if added else "".join(checkpoint.tokenizer.convert_ids_to_tokens(list(prefix)))
    return (
        defaults(values)
        + system_prompt(message, settings.system_mode != "keep")
        + (f"{{{{ {start!r} -}}}}\n" if start else "")
        + as_jinja(template, model.chat.position, model.chat.wrapper)
    )
