"""Whether a tokenizer gives the stored ids their meaning, judged from the manifest alone."""

from collections.abc import Mapping
from typing import Any

import msgspec

from mmprep.format.manifest import EncodeManifest, PackManifest, digest


class _TokenModel(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]
    """A unigram model lists its tokens, with their scores."""


class _Definition(msgspec.Struct):
    model: _TokenModel
    added_tokens: list[dict[str, Any]]


def vocabulary_in(definition: str) -> dict[str, int]:
    """What `get_vocab` gives for this JSON of `tokenizers`, several times faster."""
    parsed = msgspec.json.decode(definition, type=_Definition)
    vocab = parsed.model.vocab
    ids = vocab if isinstance(vocab, dict) else {token: n for n, (token, _) in enumerate(vocab)}
    return ids | {token["content"]: token["id"] for token in parsed.added_tokens}


def vocabulary_digest(ids: Mapping[str, int], size: int) -> str:
    """Of the first `size` ids, since a trainer may add tokens of its own."""
    tokens = [""] * size
    for token, number in ids.items():
        if number < size and token > tokens[number]:  # Two tokens may share an id.
            tokens[number] = token
    return digest(tokens)


def vocabulary_mismatch(
    ids: Mapping[str, int], manifest: EncodeManifest | PackManifest
) -> str | None:
    """How a tokenizer differs from the data's, to follow its name."""
    info = manifest.model
    if lacking := [token for token in info.added_tokens if token not in ids]:
        return f"lacks {len(lacking)} token(s) that encoding added, such as {lacking[0]}"
    if len(ids) < info.vocab_size:
        return f"has {len(ids):,} tokens, and this data {info.vocab_size:,}"
    for token, number in info.added_tokens.items():
        if ids[token] != number:
            return f"has the id {ids[token]} for {token}, and this data {number}"
    if manifest.vocabulary and vocabulary_digest(ids, info.vocab_size) != manifest.vocabulary:
        return "has other tokens for the ids than this data was encoded with"
    return None
