"""The ways to cut an image into square tiles."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from mmprep.errors import SettingsError
from mmprep.format.compact import Centre, Resize, Steps
from mmprep.format.layouts.tiles import unpadded_features
from mmprep.media import faults
from mmprep.media.geometry import (
    Size,
    best_canvas,
    closest_grid,
    fitted_size,
    long_edge_size,
    tile_grid,
)
from mmprep.models.budgets import Budgets
from mmprep.models.parts.base import Context
from mmprep.models.parts.squares import Square

Grid = tuple[int, int]
"""Rows and columns."""


class TilePlan(NamedTuple):
    grid: Grid
    """Zeros if there is only the overview."""
    tiles: int
    size: Size
    """What the image is brought to first."""


@dataclass(frozen=True)
class Tiling:
    """The image as one square. Subclasses plan from its size alone, as steps."""

    budgets: ClassVar[tuple[str, ...]] = ()

    def within(self, budgets: Budgets, side: int) -> Self:
        return self

    def plan(self, size: Size, side: int, context: Context) -> TilePlan:
        return TilePlan((0, 0), 1, size)

    def steps(self, size: Size, plan: TilePlan, square: Square, name: str) -> list[Steps]:
        """The steps to each picture that is cut into tiles."""
        return [square.steps(size, name)]

    def tokens(self, plan: TilePlan, per_tile: int) -> list[int]:
        """For each piece that the model sees."""
        return [per_tile] * plan.tiles


@dataclass(frozen=True, kw_only=True)
class _BudgetedTiling(Tiling, ABC):
    max_tiles: int
    total_tiles: int | None = None
    budgets: ClassVar[tuple[str, ...]] = ("max_tiles", "total_tiles")

    def within(self, budgets: Budgets, side: int) -> Self:
        total = budgets.total_tiles or self.total_tiles
        return replace(self, max_tiles=budgets.max_tiles or self.max_tiles, total_tiles=total)

    def _most(self, context: Context) -> int:
        if not self.total_tiles:
            return self.max_tiles
        return max(1, min(self.max_tiles, self.total_tiles // context.images))

    def steps(self, size: Size, plan: TilePlan, square: Square, name: str) -> list[Steps]:
        faults.require_storable(name, plan.tiles, square.side, square.side)
        return self._steps(size, plan, square, name)

    @abstractmethod
    def _steps(self, size: Size, plan: TilePlan, square: Square, name: str) -> list[Steps]: ...


def _stretch(grid: Grid, square: Square) -> Resize:
    return Resize((grid[0] * square.side, grid[1] * square.side), square.resample)


@dataclass(frozen=True, kw_only=True)
class LongEdgeTiling(_BudgetedTiling):
    """Idefics3: the long side to a fixed length, both up to whole tiles, then an overview."""

    long_edge: int
    split: bool

    def within(self, budgets: Budgets, side: int) -> Self:
        cut = super().within(budgets, side)
        if not budgets.max_tiles:
            return cut
        # The processor has only a longest edge to set, and a square image fills it both ways.
        return replace(cut, long_edge=math.isqrt(budgets.max_tiles) * side, split=True)

    def plan(self, size: Size, side: int, context: Context) -> TilePlan:
        most = self._most(context)
        size = long_edge_size(
            size, math.isqrt(most) * side if most < self.max_tiles else self.long_edge
        )
        rows, columns = tile_grid(size, side) if self.split else (1, 1)
        if rows * columns == 1:
            return TilePlan((0, 0), 1, size)
        return TilePlan((rows, columns), rows * columns + 1, size)

    def _steps(self, size: Size, plan: TilePlan, square: Square, name: str) -> list[Steps]:
        # The processor resizes up to three times in a row; one direct resize gives other pixels.
        steps: Steps = (Resize(plan.size, square.resample),)
        tiled = [] if plan.tiles == 1 else [steps := (*steps, _stretch(plan.grid, square))]
        return [*tiled, (*steps, _stretch((1, 1), square))]


@dataclass(frozen=True, kw_only=True)
class DynamicTiling(_BudgetedTiling):
    """InternVL and VILA: the grid nearest in aspect ratio, then a thumbnail."""

    min_tiles: int = 1
    thumbnail: bool = True
    shared: bool = False
    """A sample's images share `max_tiles`, unless `total_tiles` is given."""
    budgets = ("min_tiles", "max_tiles", "total_tiles")

    def within(self, budgets: Budgets, side: int) -> Self:
        least, most = budgets.bounds("min_tiles", "max_tiles", self.min_tiles, self.max_tiles)
        return replace(super().within(budgets, side), min_tiles=least, max_tiles=most)

    def plan(self, size: Size, side: int, context: Context) -> TilePlan:
        most = self._most(context)
        if self.shared and not self.total_tiles:
            most = max(1, most // context.images)
        grid = closest_grid(size, side, min(self.min_tiles, most), most)
        return TilePlan(grid, math.prod(grid) + (self.thumbnail and grid != (1, 1)), size)

    def _steps(self, size: Size, plan: TilePlan, square: Square, name: str) -> list[Steps]:
        grids = [plan.grid, (1, 1)] if plan.tiles > math.prod(plan.grid) else [plan.grid]
        return [(_stretch(grid, square),) for grid in grids]


@dataclass(frozen=True, kw_only=True)
class MultiScaleTiling(_BudgetedTiling):
    """VILA's dynamic S2: square grids at the lower scales, and a dynamic one at the last."""

    scales: tuple[int, ...]
    """In tiles a side."""

    def within(self, budgets: Budgets, side: int) -> Self:
        least = self.scales[-1] ** 2
        if (budgets.max_tiles or least) < least:
            raise SettingsError(
                f"--max-tiles {budgets.max_tiles} is below the last scale's {least}"
            )
        return super().within(budgets, side)

    def plan(self, size: Size, side: int, context: Context) -> TilePlan:
        least = self.scales[-1] ** 2
        grid = closest_grid(size, side, least, max(least, self._most(context)))
        return TilePlan(grid, sum(scale**2 for scale in self.scales[:-1]) + math.prod(grid), size)

    def _steps(self, size: Size, plan: TilePlan, square: Square, name: str) -> list[Steps]:
        grids = [*((scale, scale) for scale in self.scales[:-1]), plan.grid]
        return [(_stretch(grid, square),) for grid in grids]

    def tokens(self, plan: TilePlan, per_tile: int) -> list[int]:
        """The scales are merged along the channels, at the size of the last."""
        return [per_tile * math.prod(plan.grid)]


@dataclass(frozen=True, kw_only=True)
class AnyResTiling(_BudgetedTiling):
    """LLaVA-OneVision: an overview, then the image on the best canvas. One of several is padded."""

    canvases: tuple[Size, ...]
    feature_tiles: int
    """The features are shrunk to about this many tiles' worth."""

    def within(self, budgets: Budgets, side: int) -> Self:
        least = min(map(math.prod, self.canvases)) // side**2
        if min(budgets.max_tiles or least, budgets.total_tiles or least) < least:
            raise SettingsError(f"the tile budget is below this model's smallest canvas of {least}")
        return super().within(budgets, side)

    def plan(self, size: Size, side: int, context: Context) -> TilePlan:
        if context.images > 1:
            return TilePlan((0, 0), 1, size)
        canvas, most = best_canvas(size, self.canvases), self._most(context) * side**2
        if math.prod(canvas) > most:
            # The model finds the grid again from the image's size, so the image has to shrink.
            size = fitted_size(
                size, best_canvas(size, (c for c in self.canvases if math.prod(c) <= most))
            )
            canvas = best_canvas(size, self.canvases)
        grid = canvas[0] // side, canvas[1] // side
        return TilePlan(grid, math.prod(grid) + 1, size)

    def _steps(self, size: Size, plan: TilePlan, square: Square, name: str) -> list[Steps]:
        if plan.tiles == 1:
            return [replace(square, pad=True).steps(size, name)]
        first = Resize(plan.size, square.resample)
        canvas = plan.grid[0] * square.side, plan.grid[1] * square.side
        fitted = Resize(fitted_size(plan.size, canvas), square.resample)
        return [(first, _stretch((1, 1), square)), (first, fitted, Centre(canvas))]

    def tokens(self, plan: TilePlan, per_tile: int) -> list[int]:
        """The model ends each row of features with a newline of its own."""
        if plan.tiles == 1:
            return [per_tile + 1]
        side = math.isqrt(per_tile)
        features = plan.grid[0] * side, plan.grid[1] * side
        rows, columns = unpadded_features(plan.size, features, self.feature_tiles * side**2)
        return [per_tile + rows * (columns + 1)]
