"""Loading with transformers, and taking over the tokenizer that it built."""

from collections.abc import Collection
from typing import Any

import msgspec

from mmprep.chat.tokenizer import Affixes, Tokenizer
from mmprep.chat.word_cache import splits_at_words
from mmprep.errors import SettingsError


def pretrained(loader: Any, name: str, flag: str = "--model") -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # A damaged file in the checkpoint can raise anything.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise SettingsError(
            f"{flag} {name} cannot be loaded; give a Hugging Face model that you can access, "
            f"or a checkpoint folder with its config.json. transformers says: {cause}"
        ) from None


def require_usable(hf_tokenizer: Any, name: str) -> None:
    if not hasattr(hf_tokenizer, "backend_tokenizer"):
        raise SettingsError(f"--model {name} needs a tokenizer.json; convert its tokenizer")
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if "word" not in hf_tokenizer.decode(hf_tokenizer.encode("a word")):
        raise SettingsError(f"--model {name} has no vocabulary; restore its tokenizer.json")


def added_tokens(hf_tokenizer: Any) -> dict[str, int]:
    tokens = hf_tokenizer.added_tokens_decoder
    return {str(token): number for number, token in tokens.items() if str(token).strip()}


def tokenizer_of(hf_tokenizer: Any, reserved: Collection[str]) -> Tokenizer:
    """Of the tokenizer that transformers built, which can differ from `tokenizer.json`."""
    # Left unparsed, since the vocabulary would take seconds.
    fields = msgspec.json.decode(
        hf_tokenizer.backend_tokenizer.to_str(), type=dict[str, msgspec.Raw]
    )
    added = msgspec.json.decode(fields["added_tokens"])
    for token in added:
        # Only special tokens can be kept as text, and a typed placeholder must never be live.
        token["special"] |= token["content"] in reserved
    # A post-processor may trim the offsets that labels come from. `affixes_of` has what it adds.
    removed = dict.fromkeys(["truncation", "padding", "post_processor"])
    definition = msgspec.json.encode({**fields, **removed, "added_tokens": added}).decode()
    controls = {t["id"]: t["content"] for t in added if t["special"]}
    normalizer, splitter = (msgspec.json.decode(fields[n]) for n in ("normalizer", "pre_tokenizer"))
    return Tokenizer(definition, controls, by_words=splits_at_words(normalizer, splitter, added))


def affixes_of(hf_tokenizer: Any) -> Affixes:
    bare, full = (hf_tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    start = full.index(bare[0])
    return Affixes(tuple(full[:start]), tuple(full[start + len(bare) :]), hf_tokenizer.bos_token)
