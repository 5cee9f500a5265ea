"""Images as square tiles and videos as square frames, for one vision encoder or several."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from mmprep.format.compact import Reverse, Steps
from mmprep.format.layouts import Tiles
from mmprep.media import faults
from mmprep.media.geometry import Size
from mmprep.media.image import Orientation, read_turned
from mmprep.media.resize import Pixels, canvas, canvases, resize, size_of, stack_tiles
from mmprep.media.source import name_of
from mmprep.media.video import Clip
from mmprep.models.budgets import Budgets
from mmprep.models.model import Context, EncodedMedia, MediaPart
from mmprep.models.parts.frames import Frames, frames_orientation, timing
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.sam import MAX_SAM_FRAMES, SAM_FRAMES, point_prompts
from mmprep.models.parts.squares import Square
from mmprep.models.parts.tiling import Grid, Tiling
from mmprep.sample import Media, Video


def tiles_for(square: Square, tokens: int, values_key: str = "pixel_values", **more: Any) -> Tiles:
    return Tiles(0, values_key, square.normalisation, square.side, tokens, **more)


@dataclass(frozen=True)
class _Tiled(MediaPart):
    layout: Tiles
    _: KW_ONLY
    squares: tuple[Square, ...]
    """One for each tower."""
    markup: Markup
    extra_tokens: int = 0
    """What the model adds at the end of an item."""
    points: int | None = None

    def _members(self) -> dict[str, Square]:
        names = ["pixels", *(tower.member for tower in self.layout.towers)]
        return dict(zip(names, self.squares, strict=True))

    def _prompts(
        self, size: Size, turned: Orientation, context: Context, name: str
    ) -> dict[str, NDArray[Any]]:
        return point_prompts(size, turned, self.points, context, name) if self.points else {}

    def _encoded(
        self,
        prompt: str,
        tokens: list[int],
        tensors: dict[str, NDArray[Any]],
        steps: dict[str, list[Steps]],
        turned: Orientation,
        **facts: Any,
    ) -> EncodedMedia:
        runs = self.markup.runs([*tokens[:-1], tokens[-1] + self.extra_tokens])
        cost = len(tensors["pixels"]) * sum(square.patches for square in self.squares)
        return EncodedMedia(prompt, runs, tensors, cost, facts, plan=steps, orientation=turned)


@dataclass(frozen=True, kw_only=True)
class TiledImage(_Tiled):
    cut: Tiling = field(default_factory=Tiling)
    prompt: Callable[[Grid], str] | None = None
    """If `markup` cannot write it."""

    @property
    def budgets(self) -> tuple[str, ...]:
        return self.cut.budgets

    @property
    def example_prompt(self) -> str:
        return self.prompt((16, 16)) if self.prompt else self.markup.prompt(2)

    def within(self, budgets: Budgets) -> Self:
        return replace(self, cut=self.cut.within(budgets, self.layout.size))

    def encode(self, media: Media, context: Context) -> EncodedMedia:
        (image, turned), name = read_turned(media), name_of(media)
        size = size_of(image)
        plan = self.cut.plan(size, self.layout.size, context)
        steps, tensors = {}, dict[str, NDArray[Any]]()
        for member, square in self._members().items():
            steps[member] = self.cut.steps(size, plan, square, name)
            tensors[member] = stack_tiles(canvases(image, steps[member]), square.side)
        if SAM_FRAMES in self.layout.listed:
            steps[SAM_FRAMES], tensors[SAM_FRAMES] = [(Reverse(),)], image[None, ..., ::-1]
        tokens = self.cut.tokens(plan, self.layout.tokens_per_tile)
        return self._encoded(
            self.prompt(plan.grid) if self.prompt else self.markup.prompt(len(tokens)),
            tokens,
            tensors | self._prompts(size, turned, context, name),
            steps,
            turned,
            grid=plan.grid,
            source_size=size,
            input_size=plan.size if self.layout.sizes_key and plan.size != size else None,
        )


@dataclass(frozen=True, kw_only=True)
class TiledVideo(_Tiled):
    frames: Frames
    prompt: Callable[[Clip[Any]], str] | None = None
    """If `markup` cannot write it."""

    @property
    def budgets(self) -> tuple[str, ...]:
        return self.frames.budgets

    def within(self, budgets: Budgets) -> Self:
        frames = self.frames.within(budgets)
        fixed = frames.rule.max_frames if frames.exact else None
        return replace(
            self, frames=frames, layout=msgspec.structs.replace(self.layout, frames=fixed)
        )

    def encode(self, media: Media, context: Context) -> EncodedMedia:
        assert isinstance(media, Video)
        name, turned = name_of(media), frames_orientation(media, context)
        clip = self.frames.read(media, context, lambda frames, n: self._collect(frames, n, name))
        count, size = len(clip.indices), clip.source_size
        steps = {member: [square.steps(size, name)] for member, square in self._members().items()}
        if SAM_FRAMES in self.layout.listed:
            steps[SAM_FRAMES] = [(Reverse(),)]
        encoded = self._encoded(
            self.prompt(clip) if self.prompt else self.markup.prompt(count),
            [self.layout.tokens_per_tile] * count,
            clip.pixels | self._prompts(size, turned, context, name),
            steps,
            turned,
            **timing(clip),
        )
        return replace(encoded, repeatable=clip.repeatable)

    def _collect(self, frames: Iterator[Pixels], count: int, name: str) -> dict[str, NDArray[Any]]:
        def room(count: int, size: Size) -> Pixels:
            faults.require_storable(name, count, *size)
            return np.empty((count, *size, 3), np.uint8)

        squares = self._members()
        tensors = {member: room(count, (s.side, s.side)) for member, s in squares.items()}
        for number, frame in enumerate(frames):
            for member, square in squares.items():
                tensors[member][number] = canvas(frame, square.steps(size_of(frame), name))
            if SAM_FRAMES in self.layout.listed and number < MAX_SAM_FRAMES:
                if not number:
                    size = size_of(frame)
                    tensors[SAM_FRAMES] = room(min(count, MAX_SAM_FRAMES), size)
                tensors[SAM_FRAMES][number] = resize(frame, size, "bicubic")[..., ::-1]
        return tensors
