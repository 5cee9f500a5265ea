"""What must be as it was for earlier work to be taken over."""

import inspect
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

from mmprep.encode.settings import EncodeSettings
from mmprep.format.manifest import digest
from mmprep.format.model import ModelInfo
from mmprep.media.versions import key_of
from mmprep.models.budgets import Budgets
from mmprep.models.model import Model
from mmprep.sample import MEDIA_TYPES

if TYPE_CHECKING:
    from mmprep.generation.encoder import GenerationEncoder

_TEXT_ONLY = {
    *("template", "template_arg", "system", "system_mode", "tools", "targets", "allow_token"),
    *("caption_as_answer", "media_position", "page_images", "box_format", "split_answers"),
    *("tokenizer", "clean", "keep_chinese", "fps_in_caption"),
}
"""Any setting that is not listed here is taken to change the tensors."""
_KNOWN_OTHERWISE = {"model", "limit", "seed"}
_PACKAGE = Path(__file__).parent.parent
ENCODING = ("chat", "encode", "format", "generation", "media", "models")
_LIBRARIES = (
    *("av", "decord", "numpy", "pi-heif", "pillow", "pypdfium2", "scipy", "simplejpeg"),
    *("soundfile", "soxr", "torch", "torchvision", "transformers", "tokenizers", "jinja2", "ftfy"),
)


def encoder_digest(
    encoder: "Model | GenerationEncoder", settings: Mapping[str, object], info: ModelInfo
) -> str:
    """For whole documents. `settings` are as a manifest has them."""
    return digest([{**settings, "limit": None}, info.identity(), _code(encoder)])


def media_digests(encoder: "Model | GenerationEncoder", settings: EncodeSettings) -> dict[str, str]:
    """For the items of each kind of media."""
    info, ignored = encoder.info, _TEXT_ONLY | _KNOWN_OTHERWISE
    given = {name: value for name, value in settings.saved().items() if name not in ignored}
    if not isinstance(encoder, Model):
        return dict.fromkeys(MEDIA_TYPES, digest([given, info.processor, _code(encoder)]))
    common, digests = [info.family, info.model_type, info.tokenizer, _code(encoder)], {}
    for kind in MEDIA_TYPES:
        parts = {n: p for n, p in encoder.media.items() if n.replace("speech", "audio") == kind}
        # A video may have frames that are images, and sound.
        idle = set() if kind == "video" else set(Budgets.__struct_fields__)
        idle -= {name for part in parts.values() for name in part.budgets}
        described = [
            (info.processor.get(name), part.layout, part.placeholder, part.example_prompt)
            for name, part in parts.items()
        ]
        digests[kind] = digest([common, described, {n: given[n] for n in given.keys() - idle}])
    return digests


def _code(encoder: "Model | GenerationEncoder") -> list[str]:
    """Another release may encode otherwise, and so may an edited family of another package."""
    hooks: list[object] = []
    if isinstance(encoder, Model):
        hooks = [*map(type, encoder.media.values()), *encoder.token_arrays.values()]
    modules = {inspect.getmodule(hook) for hook in hooks}
    paths = {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
    return [code_digest(*ENCODING), _sources(sorted(p for p in paths if p.is_file()))]


@cache
def code_digest(*packages: str) -> str:
    """Of these of our own, and of the versions of our libraries."""
    paths = sorted(path for name in packages for path in (_PACKAGE / name).rglob("*.py"))
    return key_of([_sources(paths), list(map(_version, _LIBRARIES))])


def _sources(paths: Iterable[Path]) -> str:
    return key_of([path.read_bytes() for path in paths])


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
