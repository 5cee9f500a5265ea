"""Getting a video's sampled frames as RGB, beside decord and torchcodec.

One thread each, taking turns file by file, after their imports. A frame that differs from decord's
stops the benchmark.
"""

import random
import time
from collections import Counter
from functools import partial

import numpy as np

from benchmarks.bench import Bench, row
from benchmarks.encode import VIDEOS


def frames(bench: Bench) -> None:
    import torch

    from mmprep.media.video.sampling import FrameRule
    from tests.support.decoding import decode

    torch.set_num_threads(1)
    for title, (make, budgets) in VIDEOS.items():
        rule = FrameRule.of("qwen", group=2, **budgets)
        choose = partial(rule.choose, draw=random.Random())
        paths, seconds = make(bench.corpora, lambda count: bench.count(count // 10)), Counter()
        readers = _readers(str(paths[0]))
        for path in paths:
            path.read_bytes()
            start = time.perf_counter()
            clip = decode(str(path), choose)
            seconds["mmprep"] += time.perf_counter() - start
            for name, read in readers.items():
                start = time.perf_counter()
                pixels = read(str(path), clip.indices)
                seconds[name] += time.perf_counter() - start
                assert name != "decord" or np.array_equal(pixels, clip.pixels), path
        for name in readers:
            row(f"Frames: {title}", len(paths), name, seconds[name], seconds["mmprep"])


def _readers(example: str) -> dict:
    readers = {}
    try:
        from torchcodec.decoders import VideoDecoder

        VideoDecoder(example)  # It looks for FFmpeg only now.
    except (ImportError, OSError, RuntimeError):
        print("torchcodec is left out: it is not installed, or finds no FFmpeg libraries")
    else:
        options = {"seek_mode": "approximate", "num_ffmpeg_threads": 1, "dimension_order": "NHWC"}
        readers["torchcodec"] = lambda path, at: VideoDecoder(path, **options).get_frames_at(at)
    from decord import VideoReader

    return {
        "decord": lambda path, at: VideoReader(path, num_threads=1).get_batch(at).asnumpy(),
        **readers,
    }
