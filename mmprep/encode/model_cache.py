"""Loaded models, kept in the user's cache folder so that transformers need not be imported again.

No run depends on it: an entry that is damaged, stale or cannot be written is passed over.
"""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mmprep import storage
from mmprep.encode.digests import ENCODING, code_digest
from mmprep.encode.settings import EncodeSettings
from mmprep.media.versions import key_of
from mmprep.models.pretrained import before_loading
from mmprep.models.records import NotPlain, as_data, from_data

T = TypeVar("T")

_KEPT = 32
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
_MOST_READ = 256 << 20


class _KeptModel(msgspec.Struct):
    versions: dict[str, str]
    """Of each checkpoint that was read."""
    model: Any


def cached(settings: EncodeSettings, load: Callable[[], T]) -> T:
    """What `load` gives for these settings."""
    if not (folder := _folder()) or entry_points(group="mmprep.families"):
        return load()
    template = settings.template and storage.file_size(settings.template)
    given = settings.saved(), template and storage.read(str(settings.template))
    path = folder / f"{key_of([given, code_digest(*ENCODING)])}.model"
    with suppress(Exception):  # Whatever a file holds, it is only a miss.
        data = path.read_bytes()
        if data.startswith(_seal(path, data[24:])):
            entry = msgspec.msgpack.decode(data[24:], type=_KeptModel)
            if all(_version(name) == version for name, version in entry.versions.items()):
                model: T = from_data(entry.model)
                with suppress(OSError):
                    path.touch()
                return model

    versions: dict[str, str] = {}
    with before_loading(lambda name: name in versions or versions.setdefault(name, _version(name))):
        model = load()
    with suppress(NotPlain, OSError, OverflowError, UnicodeError):
        data = msgspec.msgpack.encode(_KeptModel(versions, as_data(model)))
        # What follows from a template that prints the date holds only for today.
        if all(versions.values()) and b"strftime_now" not in data:
            _write(path, _seal(path, data) + data)
    return model


def _folder() -> Path | None:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mmprep")
    chosen = os.path.expanduser(os.environ.get("MMPREP_CACHE", usual))
    return Path(chosen, "models") if chosen and not chosen.startswith("~") else None


def _seal(path: Path, data: bytes) -> bytes:
    return key_of([path.name, data]).encode()


def _version(name: str) -> str:
    """Of a checkpoint's files but for its weights, or the Hub's commit. Empty if it is unknown."""
    with suppress(Exception):  # Loading it will tell what is wrong.
        if not os.path.exists(name):
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(name, "config.json")).parent.name
        paths = sorted([*Path(name).iterdir(), *Path(name).glob("additional_chat_templates/*")])
        small = (p for p in paths if p.is_file() and p.stat().st_size <= _MOST_READ)
        return key_of([(p.name, p.read_bytes()) for p in small if p.suffix not in _WEIGHTS])
    return ""


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f"{uuid.uuid4().hex}.model")).write_bytes(data)
    draft.replace(path)
    for old in sorted(path.parent.glob("*.model"), key=os.path.getmtime)[:-_KEPT]:
        old.unlink(missing_ok=True)
