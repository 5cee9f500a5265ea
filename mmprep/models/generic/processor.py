"""Calling a checkpoint's own processor. A worker imports transformers when it first does."""

import inspect
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from PIL import Image as Pillow
from torch import Tensor

from mmprep.errors import cause_of
from mmprep.models.isolation import thinker_of

MARK = "<|mmprep|>"
"""Stands between placeholders, so that the ids show what each one has become."""
GROUPS = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}


class Unsupported(Exception):
    """Why the processor's output cannot be reproduced. The message continues "its processor"."""


class Decoded(NamedTuple):
    """One item, as a processor takes it."""

    kind: str
    values: Any
    """uint8 [H, W, 3] or [frames, H, W, 3], or a waveform."""
    metadata: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Processor:
    pickled: bytes = field(repr=False)
    """The processor and the model's config, so that workers need no checkpoint."""
    arguments: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By the names in `GROUPS`."""
    nested: bool = True
    """Whether it takes a list of images for each text."""

    def __getstate__(self) -> dict[str, object]:
        return {known.name: getattr(self, known.name) for known in fields(self)}

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        processor, config = pickle.loads(self.pickled)
        processor.tokenizer.add_tokens([MARK], special_tokens=True)
        return processor, config

    @cached_property
    def listed(self) -> set[str]:
        """The outputs that it has given as lists."""
        return set()

    def changed(self, **changes: Any) -> "Processor":
        other = Processor(**self.__getstate__() | changes)  # type: ignore[arg-type]
        vars(other)["_loaded"] = self._loaded
        return other

    @property
    def wrapped(self) -> Any:
        return self._loaded[0]

    @cached_property
    def mark(self) -> int:
        return int(self.wrapped.tokenizer.convert_tokens_to_ids(MARK))

    def component(self, kind: str) -> Any:
        return component(self.wrapped, kind)

    def options(self, kind: str) -> dict[str, Any]:
        """What a component is called with: the processor's own defaults, and the arguments."""
        given = {group: dict(values) for group, values in self.arguments.items()}
        return dict(self.wrapped._merge_kwargs(**given)[GROUPS[kind]])

    def __call__(
        self, texts: Sequence[str], items: Sequence[Sequence[Decoded]], **more: Any
    ) -> dict[str, Any]:
        """For each text, its items. Without texts, only those are processed."""
        from transformers.video_utils import VideoMetadata

        every = [item for row in items for item in row]
        options = {GROUPS[i.kind]: dict(self.arguments.get(GROUPS[i.kind], {})) for i in every}
        images = [[Pillow.fromarray(i.values) for i in row if i.kind == "image"] for row in items]
        if any(images):
            more["images"] = images if self.nested else [image for row in images for image in row]
        if videos := [item for item in every if item.kind == "video"]:
            more["videos"] = [torch.from_numpy(v.values).permute(0, 3, 1, 2) for v in videos]
            options["videos_kwargs"] |= {
                "video_metadata": [VideoMetadata(**video.metadata or {}) for video in videos],
                "input_data_format": "channels_first",
                "do_sample_frames": False,
                "return_metadata": True,  # Some need it themselves, and do not ask.
            }
        if sounds := [item.values for item in every if item.kind == "audio"]:
            more["audio"] = sounds
            options["audio_kwargs"]["sampling_rate"] = self.component("audio").sampling_rate
        more |= self._for_model
        if len(texts) > 1:
            options["text_kwargs"] = {"padding": True}
        try:
            outputs = self.wrapped(text=list(texts) or None, return_tensors="pt", **options, **more)
        except MemoryError:
            raise
        except Exception as error:  # It is the checkpoint's program, and can raise anything.
            raise Unsupported(f"fails ({cause_of(error)})") from None
        given = {k: v for k, v in outputs.items() if v is not None and k != "video_metadata"}
        for name in [name for name, values in given.items() if isinstance(values, list)]:
            self.listed.add(name)
            with suppress(TypeError, ValueError, RuntimeError):  # It may be ragged, or hold text.
                given[name] = torch.tensor(given[name])
        return given

    @cached_property
    def _for_model(self) -> dict[str, Any]:
        return model_options(self._loaded[1])

    @cached_property
    def _rope_index(self) -> Any:
        return rope_index(self._loaded[1])

    def positions(self, outputs: Mapping[str, Any]) -> Tensor:
        try:
            return positions_by(self._rope_index, outputs)
        except Exception as error:
            raise Unsupported(f"gives what the model finds no positions for ({error})") from None


def rope_index(config: Any) -> Any:
    """That method of a model without weights: positions follow from the configuration."""
    config = thinker_of(config)
    with torch.device("meta"):
        model = model_class(config)._from_config(config)
    return next(m.get_rope_index for m in model.modules() if hasattr(m, "get_rope_index"))


def positions_by(rule: Any, outputs: Mapping[str, Any]) -> Tensor:
    """[axes, tokens] of one text, from what the processor gave for it."""
    names = inspect.signature(rule).parameters
    return torch.as_tensor(rule(**{n: outputs[n] for n in names if n in outputs})[0][:, 0])


def component(processor: Any, kind: str) -> Any:
    """The part of a transformers processor that takes this kind of media, or None."""
    names = [f"{kind}_processor", *["feature_extractor"] * (kind == "audio")]
    return next((vars(processor)[name] for name in names if vars(processor).get(name)), None)


def model_class(config: Any) -> Any:
    """The one that gives logits, or None."""
    import transformers

    mappings: tuple[Any, ...] = (
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
        transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    )
    if hasattr(config, "audio_config"):  # The Flamingos are listed only among translators.
        mappings += (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,)
    return next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)


@cache
def model_source(model_class: type) -> str:
    return inspect.getsource(inspect.getmodule(model_class) or model_class)


def is_unread(name: str, config: Any) -> bool:
    """Whether the model cannot need this output of its processor, since its code never names it."""
    kind = model_class(config)
    return kind is not None and name not in model_source(kind)


def has_rope_index(config: Any) -> bool:
    return not is_unread("def get_rope_index", config)


def model_options(config: Any) -> dict[str, Any]:
    """Asks for what the model needs, since not every processor gives that by itself."""
    needs = has_rope_index(config) and not is_unread("mm_token_type_ids", config)
    return {"return_mm_token_type_ids": True} if needs else {}
