"""Running a model's encoders, and proving that its decoder takes their output in place of media."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor

from mmprep.errors import SettingsError, cause_of
from mmprep.format.layouts import DeviceMedia
from mmprep.format.layouts.base import NO_PLACEHOLDER
from mmprep.format.layouts.features import Features, Nesting
from mmprep.format.model import ModelInfo
from mmprep.models.isolation import batching_of
from mmprep.stream.batches import TRAINERS, RankRow
from mmprep.stream.features import as_arguments, feature_rows, takes_features, weights_digests
from mmprep.stream.media import EncoderBatch, expand_all
from mmprep.stream.row import Row

EncoderLevels = list[Tensor | Sequence[Tensor]]
"""An encoder's output, and then any for DeepStack, as the model gives them."""


class _Reached(Exception):
    """Carries the decoder's arguments out of a forward pass that has gone far enough."""


@dataclass(frozen=True)
class Encoders:
    model: Any
    info: ModelInfo
    """Of the samples that still have their media."""
    device: torch.device

    def argument(self, kind: str) -> Literal["image", "video", "audio"]:
        """Some models take frames as images."""
        key = self.info.media[kind].values_key
        first = next(name for name, layout in self.info.media.items() if layout.values_key == key)
        return cast(Literal["image", "video", "audio"], first)

    def features(self, items: Sequence[DeviceMedia]) -> list[Tensor]:
        """For items of one kind, each one's [placeholders, levels, width]."""
        rows = _rows(self._levels(items))
        counts = [sum(length for _, _, length in item.meta.spans) for item in items]
        if len(rows) != sum(counts):
            raise self._unfit(f"gives {len(rows)} features for {sum(counts)} placeholders")
        return list(rows.split(counts))

    @torch.no_grad()
    def _levels(self, items: Sequence[DeviceMedia]) -> EncoderLevels:
        argument = self.argument(items[0].meta.kind)
        inputs = expand_all(self.info.media, items, self.model.dtype)
        if argument != "audio":
            encode = getattr(self.model.base_model, f"get_{argument}_features")
            output = encode(**inputs, return_dict=True)
            return [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        # Models differ in how far `get_audio_features` goes, so the decoder's input is taken.
        token = self.info.media[argument].token_id
        count = sum(length for item in items for _, _, length in item.meta.spans)
        batch = self._batch({"input_ids": [token] * count}) | inputs
        return [self._decoder_inputs(batch)["inputs_embeds"][0]]

    def _batch(self, document: Mapping[str, Sequence[int]]) -> dict[str, Any]:
        row = Row.of([document], self.info, self.device)
        rank_row = RankRow(
            row, self.info, False, None, row, batching_of(self.info), self.model.dtype
        )
        return {name: v for name, v in TRAINERS["padded"](rank_row).items() if name != "labels"}

    @torch.no_grad()
    def _decoder_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        def stop(_: object, __: object, arguments: dict[str, Any]) -> None:
            raise _Reached(arguments)

        with self.model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self.model(**batch)
            except _Reached as reached:
                return cast(dict[str, Any], reached.args[0])
        raise self._unfit("never calls its decoder")

    def layouts(self) -> dict[str, Features]:
        """By kind. Refuses the model unless its decoder gets the same from them as from media.

        Sound that fails the trial is left out, since a model takes it beside features of pictures.
        """
        if not self.info.media:
            raise SettingsError(f"{self.info.name} takes no media; remove --features")
        if any(layout.token_id == NO_PLACEHOLDER for layout in self.info.media.values()):
            raise self._unfit("takes its media apart from the text")
        if self.info.media.keys() & {"image", "video"} and not takes_features(self.model):
            raise self._unfit("takes no mm_encoder_outputs")
        weights, layouts = weights_digests(self.model), dict[str, Features]()
        for kind in sorted(self.info.media, key=lambda kind: kind == "audio"):
            try:
                with self._refusing(kind):
                    layouts[kind] = self._tried(EncoderBatch(kind, self.info.media, []), weights)
            except SettingsError:
                if not (kind == "audio" and layouts):
                    raise
        return layouts

    @contextmanager
    def _refusing(self, kind: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise self._unfit(f"fails a trial with {kind} ({cause_of(error, 200)})") from None

    def _tried(self, encoder: EncoderBatch, weights: tuple[str, ...]) -> Features:
        """On two dummy items."""
        kind, source = encoder.kind, encoder.layout
        items = source.dummy(kind, self.device) * 2
        levels = self._levels(items)
        if not items[0].meta.block[2]:  # That of a model without a chat has no placeholders.
            items = [DeviceMedia.dummy(kind, len(_rows(levels)) // 2, items[0].tensors)] * 2
        rows = torch.cat(self.features(items))
        layout = Features(
            source.token_id,
            f"features of {source.values_key}",
            self.argument(kind),
            rows.shape[-1],
            str(rows.dtype).removeprefix("torch."),
            tuple(map(_nesting, levels)),
            weights,
            source.groups_by_document or kind in self.info.alone,
        )
        document = {name: values * 2 for name, values in encoder.dummy_tokens().items()}
        document = (
            document if document["input_ids"] else {"input_ids": [source.token_id] * len(rows)}
        )
        media = expand_all(self.info.media, items, self.model.dtype)
        stored = self._batch(document) | {layout.values_key: rows}
        embeddings = self.model.get_input_embeddings()
        expected, found = (
            list(_floats(self._decoder_inputs(batch)))
            for batch in (
                self._batch(document) | media,
                as_arguments(stored, {layout.values_key: layout}, embeddings),
            )
        )
        rounding = 8 * torch.finfo(rows.dtype).eps
        if not expected or not all(
            torch.allclose(ours, theirs, rtol=rounding, atol=rounding * float(rows.abs().mean()))
            for ours, theirs in zip(found, expected, strict=True)
        ):
            raise self._unfit(f"gives its decoder something else for stored {kind} features")
        return layout

    def _unfit(self, why: str) -> SettingsError:
        return SettingsError(
            f"--features cannot serve {self.info.name}, which {why}; train it on the samples as "
            "they are encoded"
        )


def _rows(levels: EncoderLevels) -> Tensor:
    return torch.stack(list(map(feature_rows, levels)), 1)


def _nesting(level: Tensor | Sequence[Tensor]) -> Nesting:
    if isinstance(level, Tensor):
        return Nesting(False, level.ndim)
    return Nesting(True, level[0].ndim)


def _floats(value: object) -> Iterator[Tensor]:
    if isinstance(value, Mapping):
        value = [value[name] for name in sorted(value) if name.endswith(("embeds", "inputs"))]
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _floats(inner)
    elif isinstance(value, Tensor) and value.is_floating_point():
        yield value.flatten().float()
