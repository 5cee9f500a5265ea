"""What a processor writes around placeholders and chats, and the proof that it writes no more."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mmprep.chat.segments import Placeholder
from mmprep.chat.tokenizer import Affixes
from mmprep.format.meta import first_difference
from mmprep.models.generic.blocks import collapsed
from mmprep.models.generic.layout import (
    Outputs,
)
from mmprep.models.generic.part import ProcessedPart
from mmprep.models.generic.processor import (
    Decoded,
    Processor,
    Unsupported,
)
from mmprep.models.pretrained import added_tokens


def placeholder_token(processor: Any, kind: str) -> str:
    names = f"{kind}_placeholder_token", f"{kind}_token"
    found = (getattr(o, name, None) for o in (processor, processor.tokenizer) for name in names)
    return str(next(filter(None, found), ""))


def learn_placeholder(processor: Any, kind: str) -> Placeholder:
    """With the markers that the checkpoint's template writes right beside it."""
    if not (token := placeholder_token(processor, kind)):
        raise Unsupported(f"names no placeholder for the {kind}")
    text, around = _chat(processor, ["a", {"type": kind}, "b"]), _chat(processor, ["ab"])
    new = [t for t in added_tokens(processor.tokenizer) if t in text and t not in around]
    markers = "|".join(re.escape(t) for t in new if t != token) or "(?!)"
    found = re.search(f"((?:{markers})*){re.escape(token)}((?:{markers})*)", text)
    before, after = found.groups() if found else ("", "")
    return Placeholder(token, before, after, keeps_markers=False)


def _chat(processor: Any, content: Sequence[Any]) -> str:
    """As the checkpoint's template writes a question. Empty if it cannot."""
    parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
    messages = [{"role": "user", "content": parts}]
    owner = processor if processor.chat_template else processor.tokenizer
    with suppress(Exception):  # A template is a program of the checkpoint's.
        return str(owner.apply_chat_template(messages, tokenize=False))
    return ""


def learn_affixes(processor: Processor, outputs: Outputs, text: str, item: Decoded) -> Affixes:
    """`outputs` are those for this marked text."""

    def around(outputs: Outputs) -> tuple[tuple[int, ...], tuple[int, ...]]:
        ids = outputs["input_ids"][0].tolist()
        marks = [place for place, number in enumerate(ids) if number == processor.mark]
        return tuple(ids[: marks[0]]), tuple(ids[marks[-1] + 1 :])

    bos = processor.wrapped.tokenizer.bos_token
    if bos and _chat(processor.wrapped, ["a"]).startswith(bos):
        prefix, suffix = around(processor([bos + text], [[item]], add_special_tokens=False))
        if prefix[1:] or suffix:  # It adds these although it is told not to.
            return Affixes(prefix[:-1], suffix)
    return Affixes(*around(outputs), bos)


def prove(part: ProcessedPart, item: Decoded, affixes: Affixes) -> None:
    """A processor may rewrite text that is no placeholder. Then its ids would not be ours."""
    processor = part.dialogue.processor
    written, tokenizer = part.placeholder.text, processor.wrapped.tokenizer
    chat = _chat(processor.wrapped, ["Is", {"type": part.kind}, "\nthis it?"])
    start = tokenizer.bos_token if chat.startswith(tokenizer.bos_token or "\0") else ""
    texts = [chat] * (chat.count(written) == 1)
    texts += [f"{start}Is{written}it?", f"{start}Are{written}{written}these. {written} b"]
    for text in texts:
        items = [item] * text.count(written)
        bare = text.startswith(tokenizer.bos_token or "\0")
        try:
            blocks, _ = part.dialogue.blocks(items)
            theirs = processor([text], [items], **{"add_special_tokens": False} if bare else {})
        except Unsupported:
            if len(items) == 1:
                raise
            continue  # Such samples are rejected one by one.
        first, *rest = text.split(written)
        ours = first + "".join(b.prompt + after for b, after in zip(blocks, rest, strict=True))
        ids = tokenizer.encode(ours, add_special_tokens=False)
        ids = ids if bare and affixes.bos else [*affixes.prefix, *ids, *affixes.suffix]
        ids, expected = (
            collapsed(np.array(some), [part.layout.token_id])[0].tolist()
            for some in (ids, theirs["input_ids"][0].tolist())
        )
        if ids != expected:
            at = first_difference(ids, expected)
            before, after = (
                "".join(tokenizer.convert_ids_to_tokens(some[at : at + 4]))
                for some in (ids, expected)
            )
            raise Unsupported(
                f"rewrites the text around a placeholder: {before!r} becomes {after!r}"
            )
