"""How many copies of real media are found, and how many distinct items are taken for copies.

python -m benchmarks.matching [image] [video] [audio]
"""

import io
import sys
from collections import Counter
from fractions import Fraction
from itertools import islice

import av
import numpy as np
import soundfile
from PIL import Image

from mmprep.format.item_measures import ItemMeasures
from mmprep.media.audio import read_audio
from mmprep.media.image import read_image
from mmprep.media.meter import Meter
from mmprep.media.signatures import picture_signature
from mmprep.media.source import HeldAudio, HeldImage, HeldVideo
from mmprep.pack.curate.neighbours import NeighbourSearch, components
from tests.support import lookalikes
from tests.support.pipeline import DATA

_LOOKALIKES, _COPIED = 1000, 15
_HELD = {"image": HeldImage, "video": HeldVideo, "audio": HeldAudio}
# Other files of the folder are these again, or hold no speech.
_SPEECH = ["**/ES2011a*.wav", "**/common_voice*.mp3", "**/libri-*.wav", "**/LJ*.wav", "**/*.flac"]
_SPEECH += ["llama-factory/**/[12].[mw][pa][3v]"]
_CLIPS = ["**/big_buck*.mp4", "llama-factory/**/*.mp4", "**/bm_teaser.mp4", "qwen-vl/**/*.mp4"]
_CLIPS += ["**/nasa_13013.mp4", "vace/videos/test.mp4"]


def _files(patterns):
    return sorted({path for pattern in patterns for path in DATA.glob(pattern)})


def _measured(kind, data):
    return Meter(_HELD[kind]("held", data=data)).result()


def _drawn(image):
    return ItemMeasures("image", 0, picture_signature(np.asarray(image))[0])


def images():
    """Each of these gives a group's name, an original, and its copies by name."""
    paths = [p for p in _files(["**/*.jpg", "**/*.png"]) if "masks" not in p.parts]
    paths = [p for p in paths if not p.stem.startswith("Landscape") or p.stem[-1] == "1"]
    random, seen = np.random.default_rng(1), set()
    for path in {path.read_bytes(): path for path in paths}.values():
        image = Image.fromarray(read_image(str(path)))
        image.thumbnail((1600, 1600))
        copies = lookalikes.picture_copies(image)
        own = _measured("image", path.read_bytes())
        yield "photos", own, {name: _measured("image", data) for name, data in copies.items()}
        width, height = image.width // 6, image.height // 6
        for x, y in random.permutation(list(np.ndindex(6, 6))) if width > 60 else ():
            piece = image.crop((x * width, y * height, (x + 1) * width, (y + 1) * height))
            # Two pieces of a plain ground are rightly alike, and a diagram repeats some exactly.
            if np.ptp(np.asarray(piece)) > 48 and hash(piece.tobytes()) not in seen:
                seen.add(hash(piece.tobytes()))
                yield "pieces of photos", _drawn(piece), {}
    for draw in (lookalikes.chart, lookalikes.form, lookalikes.screenshot):
        for seed in range(_LOOKALIKES):
            image = draw(10_000 + seed)
            copies = lookalikes.picture_copies(image) if seed < _COPIED else {}
            measured = {name: _measured("image", data) for name, data in copies.items()}
            yield f"{draw.__name__}s", _drawn(image), measured


def videos():
    for path in _files(_CLIPS):
        with av.open(str(path)) as file:
            stream = file.streams.video[0]
            fps = Fraction(stream.average_rate).limit_denominator(1001)
            size = 480, 2 * round(240 * stream.height / stream.width)
            decoded = islice(file.decode(stream), 360)
            frames = [frame.reformat(*size, "rgb24").to_ndarray() for frame in decoded]
        whole = {"remuxed.mkv": _measured("video", lookalikes.remuxed(path, "matroska"))}
        yield "whole clips", _measured("video", path.read_bytes()), whole
        for start in range(0, len(frames) - 39, 40):

            def coded(*form, piece=frames[start : start + 40], fps=fps, **options):
                return _measured("video", lookalikes.transcoded(piece, fps, *form, **options))

            copies = start < 120 and {
                "crf30.mp4": coded(1, "mp4", "libx264", crf="30", preset="veryfast"),
                "half.mkv": coded(0.5, "matroska", "libx264", crf="23", preset="veryfast"),
                "mpeg4.avi": coded(0.75, "avi", "mpeg4", qmin="4", qmax="6"),
            }
            own = coded(1, "mp4", "libx264", crf="16", preset="ultrafast")
            yield "pieces of clips", own, copies or {}


def sounds():
    def measured(wave):
        copies = lookalikes.sound_copies(wave, 16000)
        return {name: _measured("audio", data) for name, data in copies.items()}

    def saved(wave):
        soundfile.write(data := io.BytesIO(), wave, 16000, format="WAV")
        return _measured("audio", data.getvalue())

    words = []
    for path in _files(_SPEECH):
        wave, _ = read_audio(str(path), 16000, 16000 * 60)
        yield "recordings", _measured("audio", path.read_bytes()), measured(wave)
        pieces = [wave[start : start + 6400] for start in range(0, len(wave) - 6399, 6400)]
        words += [piece for piece in pieces if piece.std() > wave.std() / 2]
    random = np.random.default_rng(1)
    for number in range(2000):  # Of one length, so that durations cannot tell them apart.
        wave = np.concatenate([words[n] for n in random.choice(len(words), 8, replace=False)])
        yield "spliced speech", saved(wave), measured(wave) if number < _COPIED else {}
    for _ in range(500):
        yield "white noise", saved(random.normal(0, 0.1, 16000 * 5)), {}


def report(kind, entries):
    items, owners, names = [], [], []
    for group, own, copies in entries:
        owners += [len(items)] * (1 + len(copies))
        names += [(group, name) for name in ("", *copies)]
        items += [own, *copies.values()]
    signatures = np.array([np.frombuffer(item.signature, np.uint8) for item in items])
    durations = np.array([item.duration for item in items], np.float32)
    search = NeighbourSearch(kind, durations, np.arange(len(items)), lambda n: [signatures[n]])
    owners, every = np.array(owners), np.arange(len(items))
    # As --decontaminate asks: a copy must match its own original, with no other copy between.
    matches = search.between(every[owners != every], every[owners == every], 1)
    found = set(matches.left[owners[matches.left] == matches.right].tolist())
    pairs = search.among(1)
    labels = components(len(items), pairs.left, pairs.right)
    shared = Counter(labels[owners == every].tolist())
    for group in dict.fromkeys(group for group, _ in names):
        own = [n for n in every if names[n] == (group, "")]
        copies = [n for n in every if names[n][0] == group and names[n][1]]
        missed = Counter(names[n][1] for n in copies if n not in found)
        print(
            f"{kind}, {group}: {len(copies) - missed.total()} of {len(copies)} copies found; "
            f"{sum(shared[labels[n]] > 1 for n in own)} of {len(own)} distinct items matched",
            *(f"; missed {count} {name}" for name, count in missed.items()),
            sep="",
        )


if __name__ == "__main__":
    sets = {"image": images, "video": videos, "audio": sounds}
    for kind in sys.argv[1:] or sets:
        report(kind, sets[kind]())
