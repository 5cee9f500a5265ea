"""Turning stored ids back into text, with the checkpoint's tokenizer if it can be had."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import tokenizers

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import EncodeManifest, Manifest, PackManifest
from mmprep.format.vocabulary import vocabulary_mismatch

_CONTEXT = 4
_Encoded = EncodeManifest | PackManifest


class Vocabulary:
    def __init__(self, manifest: _Encoded, checkpoint: str | None = None) -> None:
        info = manifest.model
        self._backend: Any = None
        self.problem = ""
        """Why ids are shown as numbers, if they are."""
        name = checkpoint or info.name
        try:
            self._backend = _load(re.sub(r"@\d+$", "", name) if info.generation else name, manifest)
        except SettingsError as error:
            fix = "Correct --model" if checkpoint else "Name the checkpoint with --model"
            self.problem = f"Tokens are shown as ids: {error}. {fix}."
        added = self._backend.get_added_tokens_decoder() if self._backend else {}
        self.controls = {number for number, token in added.items() if token.special}
        self._placeholders = {
            layout.token_id: kind for kind, layout in reversed(info.media.items())
        }

    def token(self, number: int) -> str:
        known = self._backend and number >= 0 and self._backend.id_to_token(number)
        return known or f"{self._placeholders.get(number, 'id')} {number}"

    def text(self, ids: Sequence[int], before: Sequence[int] = ()) -> str:
        """Some decoders drop a leading space, unless they see the ids that come `before`."""
        if not self._backend:
            return "".join(f"{number} " for number in ids)
        context = [number for number in before[-_CONTEXT:] if number >= 0]
        head, whole = self._decode(context), self._decode([*context, *ids])
        return whole.removeprefix(head) if whole.startswith(head) else self._decode(ids)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))


def vocabulary_of(manifest: Manifest, checkpoint: str | None) -> Vocabulary | None:
    if isinstance(manifest, EncodeManifest | PackManifest):
        return Vocabulary(manifest, checkpoint)
    return None


def _load(name: str, manifest: _Encoded) -> Any:
    """By `tokenizers` alone where that will do, since importing transformers takes seconds."""
    definition = _file(name, "tokenizer.json")
    with suppress(Exception):  # All that tokenizers raises for a file that it cannot read.
        if definition:
            return _checked(tokenizers.Tokenizer.from_buffer(definition), name, manifest)
    if not (definition or _file(name, "tokenizer_config.json")):
        raise SettingsError(f"no tokenizer was found at {name}")
    import transformers

    from mmprep.models.pretrained import pretrained, pretrained_processor, require_usable

    # It converts other files, and adds the tokens that only the configuration lists.
    source = pretrained(transformers.AutoTokenizer, name)
    require_usable(source, name)
    if len(source) + len(manifest.model.added_tokens) < manifest.model.vocab_size:
        with suppress(SettingsError):  # A processor may add more.
            source = getattr(pretrained_processor(name), "tokenizer", source)
    return _checked(source.backend_tokenizer, name, manifest)


def _file(name: str, file: str) -> bytes | None:
    if storage.is_folder(name):
        path = storage.join(name, file)
        return storage.read(path) if storage.exists(path) else None
    from huggingface_hub import hf_hub_download

    for cached in (True, False):
        with suppress(Exception):  # Not a model's name, not there, not allowed, or no network.
            return storage.read(hf_hub_download(name, file, local_files_only=cached))
    return None


def _checked(backend: Any, name: str, manifest: _Encoded) -> Any:
    """With the tokens that encoding added."""
    info = manifest.model
    backend.add_special_tokens(sorted(info.added_tokens, key=info.added_tokens.__getitem__))
    placeholders = {layout.token_id for layout in info.media.values() if layout.token_id >= 0}
    if (size := backend.get_vocab_size()) != info.vocab_size:
        raise SettingsError(f"{name} has {size:,} tokens, and this data {info.vocab_size:,}")
    if not placeholders <= backend.get_added_tokens_decoder().keys():
        raise SettingsError(f"the special tokens of {name} have other ids than in this data")
    if mismatch := vocabulary_mismatch(backend.get_vocab(), manifest):
        raise SettingsError(f"{name} {mismatch}")
    return backend
