"""Distinct pictures that share a template, and copies of pictures, clips and sounds."""

import io
import random

import av
import numpy as np
import soundfile
import soxr
from PIL import Image, ImageDraw, ImageFont

_FONT = ImageFont.load_default(16)
_LABELS = ("Name", "Street", "City", "Date", "Account", "Amount", "Reference", "Signed")


def _words(draw, most):
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ("".join(draw.choices(letters, k=draw.randint(3, 8))) for _ in range(most))
    return " ".join(list(words)[: draw.randint(1, most)]).capitalize()


def chart(seed):
    """Five bars on the same axes, in the same colour, under the same title."""
    draw, pen = random.Random(seed), ImageDraw.Draw(image := Image.new("RGB", (640, 480), "white"))
    pen.text((240, 12), "Revenue by year", "black", _FONT)
    for step in range(6):
        pen.line((60, 430 - 75 * step, 620, 430 - 75 * step), "lightgrey" if step else "black")
        pen.text((20, 420 - 75 * step), str(20 * step), "black", _FONT)
    for bar in range(5):
        pen.rectangle((85 + 108 * bar, draw.randint(60, 400), 160 + 108 * bar, 430), "steelblue")
        pen.text((102 + 108 * bar, 440), str(2019 + bar), "black", _FONT)
    return image


def form(seed):
    """One printed form, filled in differently."""
    draw, pen = random.Random(seed), ImageDraw.Draw(image := Image.new("RGB", (600, 800), "white"))
    pen.text((200, 30), "APPLICATION FOR PAYMENT", "black", _FONT)
    for row, label in enumerate(_LABELS):
        pen.text((40, 110 + 80 * row), label, "black", _FONT)
        pen.rectangle((150, 100 + 80 * row, 560, 140 + 80 * row), outline="black")
        value = str(draw.randrange(10**7, 10**8)) if row in (3, 4, 5) else _words(draw, 2)
        pen.text((160, 110 + 80 * row), value, "black", _FONT)
    return image


def screenshot(seed):
    """One application's window, with other lines in its list."""
    draw, pen = random.Random(seed), ImageDraw.Draw(image := Image.new("RGB", (960, 600), "white"))
    pen.rectangle((0, 0, 960, 50), "midnightblue")
    pen.rectangle((0, 50, 190, 600), "gainsboro")
    for row, label in enumerate(_LABELS):
        pen.text((20, 80 + 40 * row), label, "black", _FONT)
        pen.text((220, 80 + 60 * row), _words(draw, 6), "black", _FONT)
        pen.line((210, 120 + 60 * row, 940, 120 + 60 * row), "lightgrey")
    return image


def _saved(image, scale, kind, resample=Image.Resampling.BICUBIC, **options):
    size = scale if isinstance(scale, tuple) else [round(side * scale) for side in image.size]
    image.resize(size, resample).save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def picture_copies(image):
    return {
        "q75.jpg": _saved(image, 1, "JPEG", quality=75),
        "q40.jpg": _saved(image, 1, "JPEG", quality=40),
        "q70.webp": _saved(image, 1, "WEBP", quality=70, method=0),
        "lossless.bmp": _saved(image, 1, "BMP"),
        "half.png": _saved(image, 0.5, "PNG", Image.Resampling.LANCZOS, compress_level=1),
        "0.7.jpg": _saved(image, 0.7, "JPEG", Image.Resampling.BILINEAR, quality=85),
        "larger.jpg": _saved(image, 1.3, "JPEG", quality=85),
        "square.jpg": _saved(image, (336, 336), "JPEG", quality=90),
    }


def remuxed(path, container):
    with av.open(str(path)) as source, av.open(data := io.BytesIO(), "w", container) as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    return data.getvalue()


def transcoded(frames, fps, scale, container, codec, **options):
    with av.open(data := io.BytesIO(), "w", container) as target:
        stream = target.add_stream(codec, fps, options)
        stream.height, stream.width = (2 * round(side * scale / 2) for side in frames[0].shape[:2])
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            size = stream.width, stream.height
            target.mux(stream.encode(frame.reformat(*size, "yuv420p", interpolation="BICUBIC")))
        target.mux(stream.encode())
    return data.getvalue()


def sound_copies(wave, rate):
    def saved(to, kind, gain=1):
        samples = soxr.resample(wave, rate, to).clip(-1, 1) * gain
        soundfile.write(data := io.BytesIO(), samples, to, format=kind)
        return data.getvalue()

    def coded(to, container, codec, bits):
        samples = soxr.resample(wave, rate, to)[None]
        frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
        frame.sample_rate = to
        with av.open(data := io.BytesIO(), "w", container) as target:
            stream = target.add_stream(codec, to, layout="mono", bit_rate=bits)
            target.mux([*stream.encode(frame), *stream.encode()])
        return data.getvalue()

    return {
        "lossless.flac": saved(rate, "FLAC"),
        "8k.wav": saved(8000, "WAV"),
        "quiet.wav": saved(22050, "WAV", np.float32(0.5)),
        "vorbis.ogg": saved(16000, "OGG"),
        "64k.mp3": coded(44100, "mp3", "libmp3lame", 64_000),
        "48k.m4a": coded(44100, "ipod", "aac", 48_000),
        "48k.aac": coded(16000, "adts", "aac", 48_000),
        "24k.webm": coded(48000, "webm", "libopus", 24_000),
    }
