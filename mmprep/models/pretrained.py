"""Loading with transformers, and taking over its tokenizer: added, reserved and allowed tokens."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import msgspec
from tokenizers import AddedToken

from mmprep.chat.spans import turn_markers
from mmprep.chat.tokenizer import Affixes, Tokenizer
from mmprep.chat.words import splits_at_words
from mmprep.errors import SettingsError, cause_of
from mmprep.models.model import Renderer
from mmprep.models.parts.base import MediaPart
from mmprep.models.requirements import unmet
from mmprep.models.settings import ModelSettings
from mmprep.settings import suggest

_listener: ContextVar[Callable[[str], object]] = ContextVar("listener", default=str)


@contextmanager
def before_loading(listener: Callable[[str], object]) -> Iterator[None]:
    """Meanwhile, it is told the name of each checkpoint that is about to be read."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def pretrained(loader: Any, name: str, flag: str = "--model") -> Any:
    _listener.get()(name)
    if lacking := unmet("transformers", "tokenizers", "torchvision", "av"):
        raise SettingsError(
            f"loading {name} needs {lacking}; run this where mmprep has its own dependencies"
        )
    try:
        return loader.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # A damaged file in the checkpoint can raise anything.
        cause = cause_of(error, 400)
        if "trust_remote_code" in str(error):
            raise SettingsError(
                f"{flag} {name} needs its own code, which mmprep never runs. Give its conversion "
                "for transformers, whose name often ends in -hf (OpenGVLab/InternVL3-2B-hf), or "
                "compose it from its tokenizer with --vision-tower or a --preset, such as "
                "mindspeed-internvl for InternVL's own trainer"
            ) from None
        raise SettingsError(
            f"{flag} {name} cannot be loaded; give a Hugging Face model that you can access, "
            f"or a checkpoint folder with its config.json. transformers says: {cause}"
        ) from None


def pretrained_processor(name: str) -> Any:
    """Published TrOCR checkpoints name no processor, so it goes by their decoder's type."""
    import transformers

    processor = pretrained(transformers.AutoProcessor, name)
    if not isinstance(processor, transformers.ProcessorMixin):
        decoder = getattr(pretrained(transformers.AutoConfig, name), "decoder", None)
        if loader := transformers.PROCESSOR_MAPPING.get(type(decoder), None):
            return pretrained(loader, name)
    return processor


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


START_END = "<im_start>", "<im_end>"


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
    named = {t for t in free if is_allowed(t, settings.allow_token)}
    for token in settings.allow_token:
        if token not in known and any(is_allowed(match, [token]) for match in named):
            continue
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
    allowed = named | free.intersection(settings.add_token)
    return replace(tokenizer, allowed=frozenset(allowed), allowable=frozenset(free))


def is_allowed(token: str, patterns: Iterable[str]) -> bool:
    """
    >>> [is_allowed(token, ["<loc_*>", "[x]"]) for token in ("<loc_7>", "[x]", "x")]
    [True, True, False]
    """
    return any(re.fullmatch(".*".join(map(re.escape, p.split("*"))), token) for p in patterns)
