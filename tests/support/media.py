"""Generated images, videos and sounds."""

from fractions import Fraction

import av
import numpy as np
import soundfile
from PIL import Image


def picture(width, height, seed=0):
    """Smooth colour with fine noise, so that any change of filter or geometry shows."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8))
    smooth = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC), np.int16)
    noisy = smooth + random.integers(-25, 26, smooth.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def write_image(path, width=64, height=48, seed=0, **options):
    picture(width, height, seed).save(path, **options)
    return str(path)


def write_video(
    path,
    frames=40,
    fps=10,
    size=(96, 64),
    codec="libx264",
    options=None,
    container_options=None,
    times=None,
    first_pts=0,
    rotation=0,
    aspect=None,
):
    """A moving picture in which no two frames are alike. `times` are in milliseconds."""
    with av.open(str(path), "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, rate=fps, options=options or {})
        stream.width, stream.height = size
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        stream.codec_context.thread_count = 1
        time_base = Fraction(1, 1000) if times else 1 / Fraction(fps)
        stream.codec_context.time_base = time_base
        if rotation:
            stream.set_display_rotation(rotation)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        base = np.array(picture(*size))
        for number in range(frames):
            pixels = np.roll(base, number, axis=1)
            pixels[:8, : number % size[0] + 1] = 255
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = times[number] if times else first_pts + number
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return str(path)


def all_frames(path):
    """The reference: every frame of a plain sequential decode, and its time."""
    with av.open(str(path)) as container:
        frames = [(f.to_ndarray(format="rgb24"), f.time) for f in container.decode(video=0)]
    return np.stack([pixels for pixels, _ in frames]), [time for _, time in frames]


def sound(seconds, rate=16000, channels=1, seed=0):
    random = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate))[:, None] / rate
    tone = np.sin(2 * np.pi * (200 + 90 * np.arange(channels) + 30 * time) * time)
    return (
        0.4 * tone * np.abs(np.sin(3 * time + 1)) + 0.02 * random.normal(size=tone.shape)
    ).astype(np.float32)


def write_sound(path, seconds=1.0, rate=16000, channels=1, seed=0, **options):
    soundfile.write(str(path), sound(seconds, rate, channels, seed), rate, **options)
    return str(path)


def write_compressed_sound(path, codec, seconds=2.0, rate=48000, container_options=None):
    with av.open(str(path), "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound(seconds, rate).T, format="fltp", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return str(path)


def cut(path, share=0.6):
    """Truncate a file."""
    with open(path, "r+b") as file:
        file.truncate(int(file.seek(0, 2) * share))
    return str(path)


def write_film(path, codecs=("libx264", "pcm_s16le"), picture_at=0, sound_at=((0, 4),), rate=16000):
    """10 frames a second from `picture_at` until 4 s, and the stretches `sound_at` of `sound(4)`.

    Without a codec for the picture, there is only the sound.
    """
    wave = (sound(4, rate).T * 32767).astype(np.int16)
    with av.open(str(path), "w") as container:
        video = codecs[0] and container.add_stream(codecs[0], rate=10, width=32, height=32)
        audio = container.add_stream(codecs[1], rate=rate, layout="mono")
        packets = []
        for number in range(round(10 * picture_at), 40) if video else ():
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 6 * number, np.uint8))
            frame.pts, frame.time_base = number, Fraction(1, 10)
            packets += video.encode(frame)
        for start, end in sound_at:
            for at in range(round(start * rate), round(end * rate), rate // 20):
                frame = av.AudioFrame.from_ndarray(wave[:, at : at + rate // 20], "s16", "mono")
                frame.sample_rate, frame.pts, frame.time_base = rate, at, Fraction(1, rate)
                packets += audio.encode(frame)
        container.mux(packets + (video.encode(None) if video else []) + audio.encode(None))
    return str(path)
