"""The eight ways in which a file's pixels can be turned upright."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Orientation(NamedTuple):
    """Swap the axes, then step through rows and columns."""

    swap: bool = False
    rows: int = 1
    columns: int = 1

    def apply(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return (pixels.swapaxes(0, 1) if self.swap else pixels)[:: self.rows, :: self.columns]


UPRIGHT = Orientation()

BY_EXIF = {
    2: Orientation(False, 1, -1),
    3: Orientation(False, -1, -1),
    4: Orientation(False, -1, 1),
    5: Orientation(True, 1, 1),
    6: Orientation(True, 1, -1),
    7: Orientation(True, -1, -1),
    8: Orientation(True, -1, 1),
}
