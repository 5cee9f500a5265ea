"""The libraries' own limit: `python -m benchmarks.bare WORK RECORDS OUTPUT WORKERS`.

Each loop decodes, resizes or transforms, and writes. It has no checkpoint, tokens, checks,
checksums or index.
"""

import json
import math
import os
import sys
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

import numpy as np
import simplejpeg
import soundfile
import soxr
import torch

from mmprep.media.audio.mel import MelFilters, log_mel
from mmprep.media.resize import resize


def patches(path: str) -> list[np.ndarray]:
    photo = simplejpeg.decode_jpeg(Path(path).read_bytes())
    if photo.shape[0] * photo.shape[1] > MOST_PIXELS:
        shrink = math.sqrt(photo.shape[0] * photo.shape[1] / MOST_PIXELS)
        size = [28 * int(side / shrink / 28) for side in photo.shape[:2]]
    else:
        size = [28 * round(side / 28) for side in photo.shape[:2]]
    return [resize(photo, tuple(size), "bicubic")]


def tiles(path: str) -> list[np.ndarray]:
    """SmolVLM resizes to a longest side, then to whole tiles, then to an overview."""
    photo = simplejpeg.decode_jpeg(Path(path).read_bytes())
    size = [side * 2048 // max(photo.shape) for side in photo.shape[:2]]
    large = resize(photo, tuple(side + side % 2 for side in size), "lanczos")
    whole = resize(large, tuple(side + -side % 512 for side in size), "lanczos")
    return [whole, resize(whole, (512, 512), "lanczos")]


def mel(path: str) -> list[np.ndarray]:
    wave, rate = soundfile.read(path, dtype="float32")
    if wave.ndim > 1:
        wave = (wave[:, 0] + wave[:, 1]) / 2
    wave = soxr.resample(wave, rate, 16_000)[:480_000] if rate != 16_000 else wave
    return [log_mel(wave, min(len(wave) // 160 + 3, 3000), 480_000, 160, FILTERS)]


MOST_PIXELS = 1280 * 28 * 28
# Triangles that are spaced and as wide as a mel bank's, whose exact weights cost the same.
_EDGES = np.geomspace(20, 220, 130) - 20
FILTERS = MelFilters(
    np.float32([np.interp(range(201), _EDGES[n : n + 3], [0, 1, 0]) for n in range(128)])
)

if __name__ == "__main__":
    work, records, output, workers = sys.argv[1:]
    convert = {"patches": patches, "tiles": tiles, "mel": mel}[work]
    lines = Path(records).read_text().splitlines()
    os.mkdir(output)
    torch.set_num_threads(1)
    for worker in range(int(workers)):
        if not os.fork():
            with open(f"{output}/{worker}", "wb") as file:
                for line in lines[worker :: int(workers)]:
                    for array in convert(json.loads(line)["messages"][0]["content"][0]["path"]):
                        file.write(np.ascontiguousarray(array))
            os._exit(0)
    sys.exit(any(os.wait()[1] for _ in range(int(workers))))
