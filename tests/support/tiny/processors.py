"""A model type's real processor, with sizes that make an image tens of tokens."""

import ast
import inspect
import re

import transformers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tests.support.tiny.configs import PATCHES
from tests.support.tiny.tekken import make_tekken
from tests.support.tiny.vocabulary import chat_template, make_layout_tokenizer, make_tokenizer

FRAMES, TILES, MOST_TOKENS = 4, 4, 24
TOKEN = re.compile(r"</?[|A-Za-z][\w|:-]*>|\[[A-Z_]+\]")
PARTS = {
    "image_processor": ("image", IMAGE_PROCESSOR_MAPPING_NAMES),
    "video_processor": ("video", VIDEO_PROCESSOR_MAPPING_NAMES),
    "feature_extractor": ("audio", FEATURE_EXTRACTOR_MAPPING_NAMES),
    "audio_processor": ("audio", FEATURE_EXTRACTOR_MAPPING_NAMES),
}


def make_processor(model_type, spec, patch, scratch):
    """The processor for a vision tower whose patches are `patch` pixels wide.

    Its tokenizer may need files in the folder `scratch` until it is saved.
    """
    kind = _class(spec.classes.get("processor") or PROCESSOR_MAPPING_NAMES[model_type])
    accepted = inspect.signature(kind.__init__).parameters
    arguments = {"patch_size": patch} if "patch_size" in accepted else {}
    media = []
    for name in kind.get_attributes():
        if name in PARTS:
            medium, classes = PARTS[name]
            part = _class(spec.classes.get(name) or classes[model_type])
            arguments[name] = _part(part, medium, spec, patch)
            media.append(medium)
        else:
            arguments[name] = _tokenizer(kind, spec, scratch)
    processor = kind(**arguments | spec.processor)
    if isinstance(spec.chat, str):
        processor.chat_template = spec.chat
    elif spec.chat:
        markers = {medium: _marker(processor, spec, medium) for medium in media}
        markers = {medium: marker for medium, marker in markers.items() if marker}
        processor.chat_template = chat_template(markers, bos=spec.tokenizer == "bos")
    return processor


def _class(name):
    return getattr(
        transformers, name if isinstance(name, str) else name.get("torchvision") or name["pil"]
    )


def _marker(processor, spec, medium):
    marker = getattr(spec, medium)
    return getattr(processor, f"{medium}_token", None) if marker is None else marker


def _tokenizer(kind, spec, scratch):
    if spec.tokenizer == "tekken":
        return make_tekken(scratch, spec.tekken)
    if spec.tokenizer == "layout":
        return make_layout_tokenizer()
    return _inferred_tokenizer(kind, spec)


def _inferred_tokenizer(kind, spec):
    """With the tokens that the processor's source spells out, or asks its tokenizer for."""
    tree = ast.parse(inspect.getsource(inspect.getmodule(kind)))
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    texts = [
        node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in prose
    ]
    texts += [spec.image or "", spec.video or "", spec.audio or ""]
    spelt = [token for text in texts if len(text) < 200 for token in TOKEN.findall(text)]
    source = ast.unparse(tree)
    asked = set(re.findall(r"tokenizer\.(\w+)_token\b", source)) - {"bos", "eos", "pad", "unk"}
    optional = re.findall(r"(?:has|get)attr\(tokenizer, '(\w+)_token'", source)
    named = {
        role: f"<|{role}|>"
        for role in sorted(asked - {"add_bos", "add_eos", *optional, *spec.tokens})
    }
    return make_tokenizer(spec.tokenizer, named | spec.tokens, [*spelt, *spec.more_tokens])


def _part(kind, medium, spec, patch):
    if medium == "audio":
        return kind(**spec.sounds)
    given = spec.images if medium == "image" else spec.videos
    default = kind(**given).to_dict()
    small = _sizes(default, patch)
    if medium == "video":
        small |= {name: FRAMES for name in ("max_frames", "max_num_frames") if name in default}
        if default.get("num_frames") or not default.get("fps"):
            small["num_frames"] = FRAMES
    return kind(**small | given)


def _sizes(default, patch):
    side = PATCHES * patch
    small = {}
    for name in ("size", "crop_size"):
        edges = {edge for edge, value in dict(default.get(name) or {}).items() if value}
        if edges == {"shortest_edge", "longest_edge"} and "merge_size" in default:
            area = (2 * patch) ** 2  # these edges count pixels
            small[name] = {"shortest_edge": 4 * area, "longest_edge": MOST_TOKENS * area}
        elif edges:
            small[name] = dict.fromkeys(edges, side)
    if isinstance(default.get("patch_size"), int):
        small["patch_size"] = patch
    if default.get("image_grid_pinpoints"):
        small["image_grid_pinpoints"] = pinpoints(side)
    if "crop_to_patches" in default:
        small["max_patches"] = TILES
    return small


def pinpoints(side):
    return [[side * rows, side * columns] for rows, columns in ((1, 2), (2, 1), (2, 2), (1, 3))]
