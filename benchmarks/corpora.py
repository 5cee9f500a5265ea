"""Corpora in which no file is like another, cut from the photos, videos and sounds of a folder."""

import json
import random
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import av
import numpy as np
import simplejpeg
import soundfile
import soxr
from PIL import Image, ImageOps

# Nine in ten have the sizes of COCO's photos.
PHOTO_SIZES = [(640, 480)] * 10 + [(640, 427)] * 5 + [(480, 640)] * 3 + [(1024, 768), (1600, 1200)]
WIDTH, HEIGHT, FPS, MARGIN = 640, 360, 25, 64
SOUNDS = {"wav": (16_000, 1), "flac": (44_100, 1), "mp3": (44_100, 2)}
"""Rate and channels."""


def _join(path: Path, sources: list[Path], keep: Callable[[list], list] = list) -> None:
    """Copy their packets into one file. Encoding anew would take longer than the benchmark."""
    with av.open(str(path), "w") as whole:
        stream, elapsed = None, 0
        for source in sources:
            with av.open(str(source)) as piece:
                stream = stream or whole.add_stream_from_template(piece.streams[0])
                packets = keep([packet for packet in piece.demux() if packet.size])
                shift = elapsed - packets[0].pts
                for packet in packets:
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    elapsed += packet.duration
                    whole.mux(packet)


def _shortened(packets: list, steps: int) -> list:
    """Cut only before a frame that is shown after all earlier ones, so that no gap is left."""
    ends = [n for n in range(1, len(packets)) if packets[n].pts > max(p.pts for p in packets[:n])]
    return packets[: ends[-1 - steps]]


class Corpora:
    """Files that are in `work` already are not made again."""

    def __init__(self, data: Path, work: Path) -> None:
        self.data, self.work = data, work
        work.mkdir(parents=True, exist_ok=True)

    def _found(self, *suffixes: str) -> list[Path]:
        paths = sorted(path for path in self.data.rglob("*") if path.suffix in suffixes)
        if not paths:
            sys.exit(f"{self.data} holds no {' or '.join(suffixes)} file")
        return paths

    def _files(
        self, name: str, count: int, write: Callable[[Path, random.Random], None]
    ) -> list[Path]:
        (folder := self.work / name.replace(".", "-")).mkdir(exist_ok=True)
        paths = [folder / f"{number}-{name}" for number in range(count)]

        for path in paths:
            if not path.exists():
                write(draft := path.with_stem(f"{path.stem}-draft"), random.Random(path.name))
                draft.rename(path)
        return paths

    @cached_property
    def _photos(self) -> dict[tuple[int, int], list[np.ndarray]]:
        photos = [ImageOps.exif_transpose(Image.open(path)) for path in self._found(".jpg")[:40]]
        return {
            (w, h): [
                np.asarray(ImageOps.fit(photo.convert("RGB"), (w + 200, h + 200)))
                for photo in photos
            ]
            for w, h in set(PHOTO_SIZES)
        }

    def photos(self, count: int) -> list[Path]:
        def write(path: Path, draw: random.Random) -> None:
            (w, h), left, top = draw.choice(PHOTO_SIZES), draw.randrange(200), draw.randrange(200)
            crop = draw.choice(self._photos[w, h])[top : top + h, left : left + w].copy()
            crop[0, :8] = np.frombuffer(draw.randbytes(24), np.uint8).reshape(8, 3)
            path.write_bytes(simplejpeg.encode_jpeg(crop, 90, colorsubsampling="420"))

        return self._files("photo.jpg", count, write)

    @cached_property
    def _footage(self) -> list[list[np.ndarray]]:
        """Of each video that is long and fluent enough, frames forth and back, as Y, U and V."""
        reels, size = [], {"width": WIDTH + MARGIN, "height": HEIGHT + MARGIN}
        for path in self._found(".mp4", ".avi"):
            with av.open(str(path)) as container:
                stream = container.streams.video[0]
                if stream.frames >= 75 and stream.average_rate >= 15:
                    frames = zip(range(250), container.decode(stream), strict=False)
                    reel = [frame.to_ndarray(format="yuv444p", **size) for _, frame in frames]
                    reels.append(reel + reel[::-1])
        return reels

    def _masters(self) -> list[Path]:
        """H.264 of 6 to 14 s, with x264's own B-frames and keyframe spacing."""

        def write(path: Path, draw: random.Random) -> None:
            reel, first = draw.choice(self._footage), draw.randrange(500)
            left, top = draw.randrange(MARGIN), draw.randrange(MARGIN)
            with av.open(str(path), "w") as container:
                options = {"preset": "veryfast", "crf": "21", "x264-params": "stitchable=1"}
                stream = container.add_stream("libx264", FPS, options, width=WIDTH, height=HEIGHT)
                for number in range(first, first + draw.randint(6 * FPS, 14 * FPS)):
                    crop = reel[number % len(reel)][:, top : top + HEIGHT, left : left + WIDTH]
                    planes = np.concatenate([crop[0].ravel(), crop[1:, ::2, ::2].ravel()])
                    frame = av.VideoFrame.from_ndarray(planes.reshape(-1, WIDTH), "yuv420p")
                    container.mux(stream.encode(frame))
                container.mux(stream.encode())

        return self._files("master.mp4", 100, write)

    def clips(self, count: int) -> list[Path]:
        """The masters, each without another number of its last frames."""
        masters = self._masters()

        def write(path: Path, draw: random.Random) -> None:
            turn, number = divmod(int(path.name.partition("-")[0]), len(masters))
            _join(path, [masters[number]], lambda packets: _shortened(packets, turn))

        return self._files("clip.mp4", count, write)

    def films(self, count: int, minutes: int) -> list[Path]:
        """Masters in a row, in another order for each."""
        masters = self._masters()

        def write(path: Path, draw: random.Random) -> None:
            _join(path, draw.choices(masters, k=6 * minutes))

        return self._files(f"film{minutes}.mp4", count, write)

    @cached_property
    def _speech(self) -> dict[int, np.ndarray]:
        read = [
            soundfile.read(p, dtype="float32", always_2d=True) for p in self._found(".wav", ".flac")
        ]
        return {
            rate: np.concatenate([soxr.resample(wave[:, 0], own, rate) for wave, own in read])
            for rate, _ in SOUNDS.values()
        }

    def sounds(self, count: int, kind: str) -> list[Path]:
        """Stretches of 2 to 30 s."""
        rate, channels = SOUNDS[kind]

        def stretch(draw: random.Random, seconds: float) -> np.ndarray:
            speech, length = self._speech[rate], int(seconds * rate)
            starts = [draw.randrange(len(speech)) for _ in range(channels)]
            return 0.9 * np.stack(
                [speech.take(np.arange(n, n + length), mode="wrap") for n in starts]
            )

        def write(path: Path, draw: random.Random) -> None:
            soundfile.write(path, stretch(draw, draw.uniform(2, 30)).T, rate)

        def encode(path: Path, draw: random.Random) -> None:
            with av.open(str(path), "w") as container:
                # Without the bit reservoir, any run of its frames is a whole sound.
                stream = container.add_stream(
                    "libmp3lame", rate, {"reservoir": "0"}, bit_rate=128_000
                )
                frame = av.AudioFrame.from_ndarray(stretch(draw, 60), "fltp", "stereo")
                frame.sample_rate = rate
                container.mux([*stream.encode(frame), *stream.encode()])

        def cut(path: Path, draw: random.Random) -> None:
            first, frames = draw.randrange(1000), int(draw.uniform(2, 30) * rate / 1152)
            _join(path, [draw.choice(masters)], lambda packets: packets[first : first + frames])

        masters = self._files("master.mp3", 4, encode) if kind == "mp3" else []
        return self._files(f"sound.{kind}", count, cut if masters else write)

    @cached_property
    def _words(self) -> list[str]:
        texts = [path.read_text(errors="replace") for path in self._found(".json", ".jsonl")]
        return [word for text in texts for word in text.split() if word.rstrip(".,?").isalpha()]

    def _sentence(self, draw: random.Random, least: int, most: int) -> str:
        """One word in 25 is made up, since a small vocabulary would flatter tokenizers' caches."""
        start = draw.randrange(len(self._words) - most)
        words = self._words[start : start + draw.randint(least, most)]
        return " ".join(w + draw.choice(self._words) if draw.random() < 0.04 else w for w in words)

    def annotate(self, kind: str, paths: list[Path | None]) -> Path:
        """A record for each path, of one exchange. Without a path, of one to four."""
        draw, lines = random.Random(0), []
        for path in paths:
            messages = []
            for _ in range(1 if path else draw.randint(1, 4)):
                prompt, answer = self._sentence(draw, 5, 40), self._sentence(draw, 10, 120)
                if path:
                    prompt = [{"type": kind, "path": str(path)}, {"type": "text", "text": prompt}]
                    answer = [{"type": "text", "text": answer}]
                messages += [{"role": "user", "content": prompt}]
                messages += [{"role": "assistant", "content": answer}]
            lines.append(json.dumps({"messages": messages}) + "\n")
        (file := self.work / "records.jsonl").write_text("".join(lines))
        return file
