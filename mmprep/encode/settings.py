"""The settings of `encode`."""

import json
import os.path
import re
from typing import TYPE_CHECKING, Annotated, Literal, Self

from msgspec import Meta, defstruct, structs

from mmprep import storage
from mmprep.chat.options import is_inline, read_tools
from mmprep.generation.settings import GenerationSettings
from mmprep.models.settings import ModelSettings
from mmprep.settings import PATH, Inapplicable

_FOR_GENERATORS = [
    field
    for field in structs.fields(GenerationSettings)
    if field.name not in ModelSettings.__struct_fields__
]

if TYPE_CHECKING:

    class _ForEither(ModelSettings, GenerationSettings, frozen=True, kw_only=True): ...

else:  # A Struct can have only one base with fields.
    _ForEither = defstruct(
        "_ForEither",
        [(field.name, field.type, field.default) for field in _FOR_GENERATORS],
        bases=(ModelSettings,),
        frozen=True,
        kw_only=True,
    )


class EncodeSettings(_ForEither, frozen=True, kw_only=True):
    """Those for a language model, those for a video generator, and the stage's own."""

    model: Annotated[
        str,
        PATH,
        Meta(min_length=1, description="A Hugging Face model name or a checkpoint folder."),
    ]
    store: Annotated[
        Literal["decoded", "compact"],
        Meta(description="`compact` keeps the files' own bytes, for the loader to decode."),
    ] = "decoded"
    seed: Annotated[
        int, Meta(ge=0, description="Seeds random choices, such as frames, points and the probe.")
    ] = 0
    limit: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="For a trial run: encode only the first N samples."),
    ] = None

    def for_generation(self) -> GenerationSettings:
        return GenerationSettings.pick(structs.asdict(self))

    def inapplicable(self) -> Inapplicable:
        """As far as that is known before the model is loaded."""
        if not self.generate:
            names = [field.name for field in _FOR_GENERATORS]
            return dict.fromkeys(names, "a language model; add --generate video")
        shared = GenerationSettings.__struct_fields__
        names = [name for name in ModelSettings.__struct_fields__ if name not in shared]
        return dict.fromkeys(names, "--generate") | self.for_generation().inapplicable()

    def resolved(self, base: str) -> Self:
        """With an absolute path for each name that is a folder or file under `base`.

        A file of tools is replaced by its content, so that the manifest holds that.
        """

        def path(name: str) -> str:
            return os.path.normpath(storage.join(base, os.path.expanduser(name)))

        def folder(name: str | None) -> str | None:
            found = name and storage.is_folder(re.sub(r"@\d+$", "", path(name)))
            return path(name) if name and found else name

        template = self.template
        # A bare word is a named template, even if a file happens to have that name.
        if template and re.search(r"[./]", template) and storage.exists(path(template)):
            template = path(template)
        tools = self.tools
        if tools and not is_inline(tools):
            tools = json.dumps(read_tools(path(tools)), ensure_ascii=False)
        return self.replace(
            tools=tools,
            model=folder(self.model),
            tokenizer=tuple(map(folder, self.tokenizer)),
            vision_tower=tuple(map(folder, self.vision_tower)),
            audio_tower=folder(self.audio_tower),
            speech_tower=folder(self.speech_tower),
            template=template,
        )
