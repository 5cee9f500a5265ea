"""Images as square tiles and videos as square frames, for one vision encoder or several."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import msgspec

from mmprep.format.compact import Resize, Reverse
from mmprep.format.layouts import Tiles
from mmprep.media import faults
from mmprep.media.geometry import Size
from mmprep.media.source import name_of
from mmprep.media.video import VideoHeader
from mmprep.models.budgets import Budgets
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.models.parts.coordinates import MAX_SAM_FRAMES, SAM_FRAMES, point_prompts
from mmprep.models.parts.frames import Frames, timing
from mmprep.models.parts.markup import Markup
from mmprep.models.parts.planned import ImagePart, StepsByTensor, VideoPart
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

    def completed(self, encoded: EncodedMedia, media: Media, context: Context) -> EncodedMedia:
        if not self.points:
            return encoded
        size, name = encoded.facts["source_size"], name_of(media)
        prompts = point_prompts(size, encoded.orientation, self.points, context, name)
        return replace(encoded, tensors=encoded.tensors | prompts)

    def _planned(
        self, prompt: str, tokens: list[int], tiles: int, steps: StepsByTensor, **facts: Any
    ) -> EncodedMedia:
        runs = self.markup.runs([*tokens[:-1], tokens[-1] + self.extra_tokens])
        cost = tiles * sum(square.patches for square in self.squares)
        shapes: dict[str, tuple[int, ...]] = {
            name: (tiles, s.side, s.side, 3) for name, s in self._members().items()
        }
        if SAM_FRAMES in steps:
            frames = min(len(facts.get("frame_indices", [0])), MAX_SAM_FRAMES)
            shapes[SAM_FRAMES] = frames, *facts["source_size"], 3
        return EncodedMedia(prompt, runs, {}, cost, facts, plan=steps, shapes=shapes)


@dataclass(frozen=True, kw_only=True)
class TiledImage(_Tiled, ImagePart):
    cut: Tiling = field(default_factory=Tiling)
    prompt: Callable[[Grid], str] | None = None
    """If `markup` cannot write it."""
    after_tile: str | None = None
    """Text that follows each piece."""

    @property
    def budgets(self) -> tuple[str, ...]:
        return self.cut.budgets

    @property
    def example_prompt(self) -> str:
        return self.prompt((16, 16)) if self.prompt else self.markup.prompt(2)

    def within(self, budgets: Budgets) -> Self:
        return replace(self, cut=self.cut.within(budgets, self.layout.size))

    def plan(self, size: Size, name: str, context: Context) -> EncodedMedia:
        tiling = self.cut.plan(size, self.layout.size, context)
        squares = self._members().items()
        steps = {member: self.cut.steps(size, tiling, square, name) for member, square in squares}
        if SAM_FRAMES in self.layout.listed:
            steps[SAM_FRAMES] = [(Reverse(),)]
        tokens = self.cut.tokens(tiling, self.layout.tokens_per_tile)
        markup = replace(self.markup, end=self.markup.end + (self.after_tile or ""))
        return self._planned(
            self.prompt(tiling.grid) if self.prompt else markup.prompt(len(tokens)),
            tokens,
            tiling.tiles,
            steps,
            grid=tiling.grid,
            source_size=size,
            input_size=tiling.size if self.layout.sizes_key and tiling.size != size else None,
        )


@dataclass(frozen=True, kw_only=True)
class TiledVideo(_Tiled, VideoPart):
    frames: Frames
    prompt: Callable[[VideoHeader], str] | None = None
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

    def plan(self, video: Video, header: VideoHeader, context: Context) -> EncodedMedia:
        count = len(header.indices)
        planned = self._planned(
            self.prompt(header) if self.prompt else self.markup.prompt(count),
            [self.layout.tokens_per_tile] * count,
            count,
            self.steps(header.source_size, video, header, context),
            **timing(header),
        )
        for frames, height, width, _ in planned.shapes.values():
            faults.require_storable(name_of(video), frames, height, width)
        return planned

    def steps(
        self, size: Size, video: Video, header: VideoHeader, context: Context
    ) -> StepsByTensor:
        name, first = name_of(video), header.source_size
        steps = {member: [square.steps(size, name)] for member, square in self._members().items()}
        if SAM_FRAMES in self.layout.listed:
            fitted = () if size == first else (Resize(first, "bicubic"),)
            steps[SAM_FRAMES] = [(*fitted, Reverse())]
        return steps
