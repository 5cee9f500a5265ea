"""Adding tokens to a tokenizer, and deciding which control tokens the data may write."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tokenizers import AddedToken

from mmprep.chat.spans import turn_markers
from mmprep.chat.tokenizer import Tokenizer
from mmprep.errors import SettingsError
from mmprep.models.model import Renderer
from mmprep.models.parts.base import MediaPart
from mmprep.models.pretrained import added_tokens, tokenizer_of
from mmprep.models.renderers import START_END
from mmprep.models.settings import ModelSettings
from mmprep.settings import suggest


def add_tokens(hf_tokenizer: Any, tokens: Iterable[str]) -> dict[str, int]:
    """Gives the new ones. They are not special, so that decoding an answer keeps them."""
    known = added_tokens(hf_tokenizer)
    new = [token for token in dict.fromkeys(tokens) if token not in known]
    for token in new:
        # The longer would be found first, also where the template writes the shorter.
        if inner := next(
            (
                known_token
                for known_token in known
                if known_token[0] in "<[" and known_token in token
            ),
            None,
        ):
            raise SettingsError(
                f"--add-token {token!r} holds the token {inner}, whose place it would take; "
                "add only the rest"
            )
    hf_tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])
    ids = added_tokens(hf_tokenizer)
    return {token: ids[token] for token in new}


def make_tokenizer(
    hf_tokenizer: Any,
    chat: Renderer | None,
    media: Mapping[str, MediaPart],
    settings: ModelSettings,
) -> Tokenizer:
    """What is allowed does not change its `definition`, so such datasets mix with others."""
    known, reserved = added_tokens(hf_tokenizer), set(START_END)
    if chat:
        reserved.update(turn_markers(chat.template, known), chat.wrapper)
        reserved.update(closing.marker for closing in chat.framing.closings)
    for part in media.values():
        reserved.update([part.placeholder.token], part.placeholder.vocabulary)
    tokenizer = tokenizer_of(hf_tokenizer, reserved)

    reserved.update([hf_tokenizer.bos_token, hf_tokenizer.eos_token, hf_tokenizer.pad_token])
    prompts = "".join(part.example_prompt for part in media.values())
    free = {t for t in tokenizer.controls.values() if t not in reserved and t not in prompts}
    for token in settings.allow_token:
        if token not in known:
            near = f"{suggest(token, free)} Or " if free else ""
            raise SettingsError(
                f"--allow-token {token} is no control token of this tokenizer; "
                f"{near}use --add-token for a new one"
            )
        if token in tokenizer.controls.values() and token not in free:
            raise SettingsError(
                f"--allow-token {token} marks a turn, media or padding, so in the data it would "
                "break the labels; give turns and media as such, and leave it as text"
            )
    allowed = free & {*settings.allow_token, *settings.add_token}
    return replace(tokenizer, allowed=frozenset(allowed), allowable=frozenset(free))
