"""What the general rules cannot infer about a model type."""

from dataclasses import dataclass, field, fields, replace


@dataclass(frozen=True)
class Spec:
    # What the chat template writes for a medium, where that is not the processor's placeholder.
    # An empty string says that the model does not take the medium.
    image: str | None = None
    video: str | None = None
    audio: str | None = None
    # Whether it has a template, or that template.
    chat: bool | str = True
    # Byte-level without or with a BOS ("bytes", "bos"), or like Llama's ("metaspace").
    # Some processors need their own: "layout", or "tekken" with its audio settings.
    tokenizer: str = "bytes"
    tekken: dict = field(default_factory=dict)
    # Special tokens by role: "boi" is the tokenizer's `boi_token` and the config's `boi_token_id`.
    tokens: dict = field(default_factory=dict)
    more_tokens: tuple = ()
    # Arguments for the config before it is shrunk, such as towers that it lacks by default.
    defaults: dict = field(default_factory=dict)
    # Config values by dotted path. A function is given the tokenizer.
    config: dict = field(default_factory=dict)
    # Classes by the processor's argument, or "processor", where the auto classes name none.
    classes: dict = field(default_factory=dict)
    # Arguments of the processor, its image and video processors, and its feature extractor.
    processor: dict = field(default_factory=dict)
    images: dict = field(default_factory=dict)
    videos: dict = field(default_factory=dict)
    sounds: dict = field(default_factory=dict)

    def but(self, **changes):
        """This with some fields replaced, and its dictionaries updated."""
        for name in (each.name for each in fields(self)):
            if isinstance(changes.get(name), dict):
                changes[name] = getattr(self, name) | changes[name]
        return replace(self, **changes)
