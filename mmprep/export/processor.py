"""Setting a checkpoint's own processor to what a `Model` does, as far as it has the settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmprep.chat.fixed import FixedTemplate
from mmprep.chat.options import template_arguments
from mmprep.chat.template import ChatTemplate
from mmprep.export.template import as_jinja, defaults, system_prompt
from mmprep.format.layouts import Patches
from mmprep.models.model import Checkpoint, Model
from mmprep.models.pretrained import affixes_of
from mmprep.settings import flag

SIZES = {
    "image": ("min_pixels", "max_pixels", "min_tiles", "max_tiles"),
    "video": ("video_min_pixels", "video_max_pixels"),
    "audio": (),
}
"""The budgets that `size_options` covers."""
_RATE = {"fps": "fps", "min_frames": "min_frames", "max_frames": "max_frames"}
_SAMPLING = {
    "qwen2-vl": ("qwen", _RATE),
    "qwen2.5-vl": ("qwen", _RATE),
    "qwen3-vl": ("qwen3", _RATE),
    "smolvlm": ("smolvlm", {"fps": "fps", "max_frames": "num_frames"}),
    "internvl": ("internvl", {"max_frames": "num_frames"}),
    "llava-onevision": ("onevision", {"max_frames": "num_frames"}),
}
"""By family, the rule that its video processor has, and its names for the budgets."""
_CHAT = {"template", "system", "system_mode", "tools", "template_arg", "media_position"}


def size_options(family: str, kind: str, own: Mapping[str, Any]) -> dict[str, Any] | None:
    """The sizes in effect, `own`, as the processor takes them; None if it cannot."""
    if family.startswith("qwen") and "vl" in family and (family, kind) != ("qwen3-vl", "video"):
        return {"size": {"shortest_edge": own["min_pixels"], "longest_edge": own["max_pixels"]}}
    if family in ("idefics3", "smolvlm") and kind == "image":
        return {"size": {"longest_edge": own["long_edge"]}, "do_image_splitting": own["split"]}
    if family == "internvl" and kind == "image":
        return {"min_patches": own["min_tiles"], "max_patches": own["max_tiles"]}
    return None


def configure(model: Model, checkpoint: Checkpoint) -> list[str]:
    """Changes the checkpoint's processor. Gives a line for each thing that it cannot do."""
    settings, chat = model.settings, model.chat
    done = {*_set_sizes(model, checkpoint.processor), *_set_sampling(model, checkpoint.processor)}
    if model.info.family == "audio-flamingo-3":
        seconds = checkpoint.processor.feature_extractor.chunk_length
        checkpoint.processor.max_audio_len = seconds * model.info.processor["audio"]["max_windows"]
        done.add("max_windows")
    lacking = [name for name in settings.given() if name not in done]
    lacking += ["image_as_video"] * bool(settings.image_as_video)
    gaps = []
    if chat and (_CHAT | {"image_start_end"}) & settings.changed().keys():
        source = _template(model, checkpoint)
        for owner in filter(None, (checkpoint.processor, checkpoint.tokenizer)):
            owner.chat_template = source
        if isinstance(chat.template, ChatTemplate) and chat.template.content == "parts":
            lacking += ["image_start_end"] * settings.image_start_end
        if model.info.family == "smolvlm":
            gaps.append(
                "SmolVLM's processor sets its template aside if there is a video; then pass "
                "chat_template=processor.chat_template to apply_chat_template"
            )
    if settings.placeholders == "sentinels":
        gaps.append("the processor writes placeholder tokens where the data has sentinels")
    return gaps + [
        f"the processor cannot apply {flag(name)} {getattr(settings, name)}, so its inputs differ "
        "wherever that had an effect; prepare the media likewise before serving"
        for name in lacking
    ]


def _set_sizes(model: Model, processor: Any) -> Iterator[str]:
    """Gives the budgets that it has expressed."""
    for kind, own in model.info.processor.items():
        if not any(getattr(model.settings, name) for name in SIZES.get(kind, ())):
            continue
        if options := size_options(model.info.family, kind, own):
            _update(getattr(processor, f"{kind}_processor"), options)
            yield from SIZES[kind]
        elif isinstance(layout := model.info.media[kind], Patches) and own.get("volume"):
            # Qwen3-VL's nearest setting. It counts whole tokens, and pads an odd frame otherwise.
            tokens = own["max_pixels"] // (layout.patch_size * layout.merge_size) ** 2
            size = {"shortest_edge": own["volume"][0], "longest_edge": 1 << 40}
            if tokens:
                cap = {"cap_pixels_per_frame": True, "max_video_tokens": tokens, "size": size}
                _update(processor.video_processor, cap)


def _set_sampling(model: Model, processor: Any) -> Iterator[str]:
    if model.info.family not in _SAMPLING:
        return
    (method, names), own = _SAMPLING[model.info.family], model.info.processor["video"]
    values = {"do_sample_frames": True, "num_frames": None}
    _update(processor.video_processor, values | {names[n]: own[n] for n in names if n in own})
    vars(processor.video_processor).pop("video_sampling", None)  # SmolVLM's older, winning copy.
    if method == "qwen":  # Its processor would round this down to whole groups of frames.
        processor.video_processor.min_frames += -own["min_frames"] % own["group"]
    if own["method"] == method:
        yield from ("frame_sampling", *names)


def _update(processor: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        setattr(processor, name, type(processor.size)(**value) if name == "size" else value)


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
    added = checkpoint.processor and prefix == affixes_of(checkpoint.tokenizer).prefix
    start = "" if added else "".join(checkpoint.tokenizer.convert_ids_to_tokens(list(prefix)))
    return (
        defaults(values)
        + system_prompt(message, settings.system_mode != "keep")
        + (f"{{{{ {start!r} -}}}}\n" if start else "")
        + as_jinja(template, model.chat.position, model.chat.wrapper)
    )
