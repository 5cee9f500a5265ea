"""From a checkpoint to a `Model`. Only the parent process does this, and imports transformers."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import msgspec
import transformers

from mmprep.chat.boxes import BOX_FORMATS
from mmprep.chat.options import read_tools
from mmprep.chat.template import ChatTemplate
from mmprep.errors import SettingsError
from mmprep.format.batching import PACKED, Batching
from mmprep.format.layouts import Layout, layout_type
from mmprep.format.manifest import digest
from mmprep.format.model import MROPE_POSITIONS, NO_CHAT, ModelInfo
from mmprep.models.budgets import Budgets
from mmprep.models.composed import composed_media, for_checkpoint
from mmprep.models.detect import detect
from mmprep.models.families import FAMILIES, TEXT
from mmprep.models.families.generic import GENERIC
from mmprep.models.family import Checkpoint, Family
from mmprep.models.isolation import batching_for, batching_of, decoder_of, known_obstacle
from mmprep.models.model import Model, Renderer
from mmprep.models.parts.base import MediaPart
from mmprep.models.parts.patches import PatchedImage
from mmprep.models.presets import PRESETS, Preset
from mmprep.models.pretrained import (
    START_END,
    add_tokens,
    added_tokens,
    make_tokenizer,
    pretrained,
    require_usable,
)
from mmprep.models.renderers import make_renderers, prompt_ids, spelled_out
from mmprep.models.settings import FOR_SOME, FOR_TOWERS, ModelSettings
from mmprep.models.sizes import sizes_of
from mmprep.settings import Inapplicable, as_saved, flag

_DERIVED = ("for_tools", "strings", "call_closing", "resumption")
_MOST_SPARE = 256
"""Tokens that a tokenizer may have beyond its model's embeddings. More mean a wrong config."""
_FOR_CHATS = (
    *("system", "system_mode", "tools", "template_arg", "caption_as_answer", "targets"),
    *("page_images", "media_position", "placeholders", "image_start_end", "box_format", "box_grid"),
)
SENTINELS = {"image": -200, "video": -300, "audio": -400, "speech": -500}
_ARRAY_NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
"""It becomes part of a tar member's name, and WebDataset lowers those."""
_TAKEN = (
    *("input_ids", "labels", "position_ids", "mrope_position_ids", "seqlens", "padded_seqlens"),
    *("attention_mask", "shift_labels", "loss_weights", "tokens", "loss_mask", "token_index"),
)


def load_model(name: str, settings: ModelSettings) -> Model:
    return load_with_checkpoint(name, settings)[0]


def load_with_checkpoint(name: str, settings: ModelSettings) -> tuple[Model, Checkpoint]:
    """The checkpoint's tokenizer has the added tokens.

    Settings that do not apply are not refused here, but listed in the model: a recipe drops those
    that a dataset only inherits.
    """
    tools = read_tools(settings.tools) if settings.tools else None
    preset = PRESETS[settings.preset] if settings.preset else Preset()
    if settings.composed:
        checkpoint = Checkpoint(None, None, pretrained(transformers.AutoTokenizer, name))
        preset = for_checkpoint(preset, name, settings)
        media, inapplicable = composed_media(settings, preset)
        mrope = isinstance(media.get("image"), PatchedImage)
        family = Family(settings.preset or "composed", mrope=mrope, box_format=preset.box_format)
    else:
        checkpoint, family, media = detect(name, settings)
        what = f"{name} ({family.name}); it is for a model with a --vision-tower"
        inapplicable = dict.fromkeys(FOR_TOWERS, what)
    hf_tokenizer = checkpoint.tokenizer
    require_usable(hf_tokenizer, name)
    media = {kind: part.within(preset.budgets).within(settings) for kind, part in media.items()}
    exchange = family.exchange
    inapplicable |= _inapplicable_to_family(family, media, f"{name} ({family.name})")
    added: dict[str, int] = {}
    if not exchange:
        media, added = _with_ids(media, hf_tokenizer, settings, preset, name)
    embeddings = _embeddings(checkpoint.config, len(hf_tokenizer))
    added |= add_tokens(hf_tokenizer, settings.add_token)

    placeholders = {kind: part.placeholder for kind, part in media.items()}
    chat, document, unrendered = make_renderers(
        name,
        checkpoint,
        family,
        placeholders,
        settings.replace(template="none") if exchange else settings,
        preset,
    )
    inapplicable = unrendered | inapplicable if exchange else inapplicable | unrendered
    tokenizer = make_tokenizer(hf_tokenizer, chat, media, settings)

    pad_id = (
        hf_tokenizer.eos_token_id
        if hf_tokenizer.pad_token_id is None
        else hf_tokenizer.pad_token_id
    )
    info = ModelInfo(
        name=name,
        family=family.name,
        model_type=getattr(checkpoint.config, "model_type", ""),
        tokenizer=digest(tokenizer.definition),
        template=NO_CHAT if exchange else digest([_identity(chat), _identity(document)]),
        vocab_size=len(hf_tokenizer),
        pad_id=pad_id or 0,
        mrope=family.mrope,
        prompt_ids=prompt_ids(chat, tokenizer) if chat else None,
        media={kind: part.layout for kind, part in media.items()},
        processor={kind: as_saved(part.describe()) for kind, part in media.items()},
        added_tokens=added,
        settings=settings.changed(),
        token_arrays=tuple(a for a in family.token_arrays if a != MROPE_POSITIONS) or msgspec.UNSET,
        embeddings=embeddings,
    )
    if checkpoint.config is not None:
        sizes = sizes_of(checkpoint.config, info.media, in_tokens=bool(family.together))
        info = msgspec.structs.replace(info, sizes=sizes)
    answering = exchange(checkpoint, settings) if exchange else None
    if answering and answering.prompt_end:
        info = msgspec.structs.replace(info, prompt_ids=list(answering.prompt_end))
    batching = _batching(family, checkpoint.config)
    if batching != PACKED or batching != batching_of(info):
        info = msgspec.structs.replace(info, batching=batching)
    _require_readable(info)
    boxes = BOX_FORMATS.get(
        settings.box_format or (not settings.points and family.box_format) or ""
    )
    notes = spelled_out(boxes.tokens if boxes else (), hf_tokenizer)
    model = Model(
        info,
        settings,
        tokenizer,
        chat,
        document,
        media,
        tools,
        boxes,
        notes,
        inapplicable,
        family.token_arrays,
        answering,
        family.together,
        family.refused,
        family.budget_advice,
    )
    return model, checkpoint


def _batching(family: Family, config: Any) -> Batching:
    """A composed model's trainer, or a family of another package, answers for what is untried."""
    if config is None:
        return PACKED
    found = batching_for(config)
    # The table's masks have the window of the checkpoint that was tried.
    batching = family.batching(config) or (Batching("leaks") if found.masks else found)
    batching = msgspec.structs.replace(batching, alone=batching.alone or found.alone)
    ours = family.name in {built_in.name for built_in in (*FAMILIES, TEXT, GENERIC)}
    return batching if ours or family.batching(config) or known_obstacle(config) else PACKED


def _embeddings(config: Any, tokens: int) -> int | msgspec.UnsetType:
    rows = getattr(decoder_of(config), "vocab_size", None)
    return (
        rows if isinstance(rows, int) and tokens - _MOST_SPARE <= rows < tokens else msgspec.UNSET
    )


def _require_readable(info: ModelInfo) -> None:
    """What another package's family could get wrong, and only a later stage would show."""
    for kind in {type(layout) for layout in info.media.values()}:
        if layout_type(kind.tag()) is not kind:
            raise SettingsError(f"the tag of {kind.__name__} is another layout's; give it its own")
        for method in ("expand", "dummy", "feature_count"):
            if getattr(kind, method) is getattr(Layout, method):
                raise SettingsError(f"the layout {kind.__name__} lacks `{method}`; define it")
    names = [array.name for array in info.family_arrays]
    keys = [layout.values_key for layout in info.media.values()]
    for name in names:
        if not _ARRAY_NAME.fullmatch(name) or [*names, *keys, *_TAKEN].count(name) > 1:
            raise SettingsError(
                f"the family {info.family} names a per-token array {name!r}; give it a name of "
                "lower-case letters, digits and _ that rows and batches do not have already"
            )


def _identity(renderer: Renderer | None) -> object:
    """Without the day, and without fields that older folders' digests do not cover."""
    if renderer is None:
        return None
    template: object = renderer.template
    if isinstance(template, ChatTemplate):
        names = (field.name for field in fields(template) if field.name not in _DERIVED)
        template = {name: getattr(template, name) for name in names} | {"now": None}
    framing = {k: v for k, v in vars(renderer.framing).items() if k not in _DERIVED}
    return {**vars(renderer), "template": template, "framing": framing}


def _inapplicable_to_family(
    family: Family, parts: Mapping[str, MediaPart], model: str
) -> Inapplicable:
    honoured = list(dict.fromkeys(name for part in parts.values() for name in part.budgets))
    unused = [name for name in Budgets.__struct_fields__ if name not in honoured]
    others = ", ".join(filter(None, [*map(flag, honoured), family.budget_advice])) or "none"
    inapplicable = dict.fromkeys(unused, f"{model}; its budgets: {others}")
    inapplicable |= {name: model for name in FOR_SOME if name not in family.settings}
    if family.exchange:
        inapplicable |= dict.fromkeys([*_FOR_CHATS, "template"], f"{model}, which holds no chat")
    elif family.name == GENERIC.name:
        inapplicable["placeholders"] = f"{model}, whose own processor writes them"
    for lacking, takes, names in (
        ("video", "video" in parts, ["image_as_video", "snap_frames", "video_decoder"]),
        ("media", parts, ["media_position", "placeholders"]),
        (
            "images",
            parts.keys() & {"image", "video"},
            ["image_start_end", "box_format", "box_grid"],
        ),
    ):
        if not takes:
            inapplicable |= dict.fromkeys(names, f"{model}, which takes no {lacking}")
    return inapplicable


def _with_ids(
    media: Mapping[str, MediaPart],
    hf_tokenizer: Any,
    settings: ModelSettings,
    preset: Preset,
    name: str,
) -> tuple[dict[str, MediaPart], dict[str, int]]:
    """Give each layout its placeholder's id. Also gives the tokens that had to be added."""
    known = added_tokens(hf_tokenizer)
    fillers = {kind: part.placeholder.filler for kind, part in media.items()}
    lacking = settings.composed and not set(fillers.values()) <= known.keys()
    style = settings.placeholders or preset.placeholders or ("sentinels" if lacking else "tokens")
    sentinels: dict[str, int] = {}
    if style == "sentinels":
        for kind, filler in fillers.items():
            sentinels.setdefault(filler, SENTINELS[kind])
    needed = [token for part in media.values() for token in part.placeholder.vocabulary]
    missing = [token for token in needed if token not in known and token not in sentinels]
    if missing and not settings.composed:
        raise SettingsError(f"--model {name}: its tokenizer lacks the token {missing[0]}; add it")
    missing += [token for token in START_END if settings.image_start_end and token not in known]
    hf_tokenizer.add_tokens(list(dict.fromkeys(missing)), special_tokens=True)
    ids = added_tokens(hf_tokenizer) | sentinels
    return {
        kind: replace(
            part, layout=msgspec.structs.replace(part.layout, token_id=ids[fillers[kind]])
        )
        for kind, part in media.items()
    }, {token: ids[token] for token in missing}
