"""Tokenising word by word gives the tokenizer's own ids and offsets."""

import json
import random

import pytest
import transformers as tf
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from mmprep.chat import words
from mmprep.models.pretrained import tokenizer_of
from tests.support.checkpoints import SMOLLM, llama_tokenizer

PIECES = [
    *" " * 12, *"\n\n\r\t\v\f\x7f\xa0\u3000\u2028\x1c\x85\u180e\x00\x04",
    *"'.,!<>|_-é世😀\u0301\u0338٣²",
    *("'s", "'LL", "the", "The", "123456", "7", "e\u0301", "\u1100\u1161", "long" * 9),
    *("<|im_end|>", "<|im_start|>", "<|im_", "<seg>", "<seg2>", "<soft>", "[X]", "[X"),
    *(" the,", " long?"),
]  # fmt: skip


@pytest.fixture(scope="module")
def source():
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOLLM)
    exact = [AddedToken(token, normalized=False) for token in ("<seg>", "<seg2>", "[X]")]
    tokenizer.add_tokens([*exact, AddedToken("<soft>", normalized=True)])
    return tokenizer


def test_any_text_gets_the_same_tokens_and_offsets(source, monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 500)
    backend, draw = source.backend_tokenizer, random.Random(0)
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.post_processor = None
    for pattern in (None, *sorted(words._PATTERNS)):
        if pattern:
            split = pre_tokenizers.Split(Regex(pattern), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence([split, plain])
            backend.normalizer = normalizers.NFC()
        assert tokenizer_of(source, ()).by_words
        cache, answered = words.WordCache(backend), 0
        for pieces in [PIECES] * 1000 + [[piece for piece in PIECES if piece.isascii()]] * 500:
            text = "".join(draw.choices(pieces, k=draw.randrange(14)))
            whole = backend.encode(text, add_special_tokens=False)
            if (rows := cache.rows(text)) is not None:
                expected = [[n, *span] for n, span in zip(whole.ids, whole.offsets, strict=True)]
                assert rows.tolist() == expected, ascii(text)
                answered += 1
        assert answered > 1200


def test_tokenizers_whose_tokens_can_cross_a_space_are_left_alone():
    assert not tokenizer_of(llama_tokenizer(), ()).by_words
    level = json.loads(pre_tokenizers.ByteLevel(add_prefix_space=False).__getstate__())
    token = {"content": "<a>", "lstrip": False, "rstrip": False, "single_word": False}
    assert words.splits_at_words(None, level, [token])
    for change in ({"rstrip": True}, {"content": "a b"}, {"content": "a<a>"}):
        assert not words.splits_at_words(None, level, [token | change])
    for change in ({"use_regex": False}, {"add_prefix_space": True}):
        assert not words.splits_at_words(None, level | change, [])
    assert not words.splits_at_words({"type": "NFKC"}, level, [])
