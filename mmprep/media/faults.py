"""The limits and rejects that all decoders share. Limits are checked before allocating."""

from mmprep.errors import BadSample
from mmprep.storage.signatures import format_of

MAX_PIXELS = 175_000_000
"""Of one image or frame, just under Pillow's own limit. Checked in the header, before decoding."""
MAX_STORED_PIXELS = 1 << 30
"""Over all tiles or frames of one item: 3 GiB, and far more tokens than any context holds."""
MAX_SECONDS = 12 * 3600
MAX_FRAMES = 3_000_000
"""Of a source video. Its packets are listed in memory, at about 150 bytes each."""
MAX_SOUND_SAMPLES = 1 << 29
"""Decoded at once, over all channels: 2 GiB, or 90 minutes of 48 kHz stereo."""


def truncated(path: str, evidence: str) -> BadSample:
    return BadSample("truncated_media", f"{path} is cut short ({evidence}); fetch it again")


def damaged(path: str, evidence: object) -> BadSample:
    return BadSample("bad_media", f"{path} is damaged ({evidence}); fetch it again or replace it")


def not_a(kind: str, path: str, content: bytes) -> BadSample:
    """For a file that no decoder of this kind recognises, given how it begins."""
    text = " ".join(content[:40].decode(errors="replace").split())
    looks = (
        f"is text ({text!r})" if text.isascii() and text.isprintable() else "has no known format"
    )
    if found := format_of(content[:1024]):
        looks = f"is {found.name}"
    return BadSample(
        "bad_media", f"{path} is no readable {kind} file: it {looks}; replace it with one"
    )


def require_sane_size(path: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadSample(
            "too_large", f"{path} is {width}x{height}, over {MAX_PIXELS:,} pixels; shrink it"
        )


def require_sane_length(path: str, frames: int, seconds: float = 0) -> None:
    if frames > MAX_FRAMES or seconds > MAX_SECONDS:
        raise BadSample(
            "too_large",
            f"{path} has over {MAX_FRAMES:,} frames or {MAX_SECONDS // 3600} hours; split it",
        )


def require_sane_sound(path: str, samples: int) -> None:
    if samples > MAX_SOUND_SAMPLES:
        raise BadSample(
            "too_large",
            f"{path} would decode to over {MAX_SOUND_SAMPLES:,} samples; "
            "lower --max-windows or give it a clip",
        )


def require_storable(path: str, count: int, height: int, width: int) -> None:
    if count * height * width > MAX_STORED_PIXELS or height * width > MAX_PIXELS:
        raise BadSample(
            "too_large",
            f"{path} would become {count} picture(s) of {width}x{height}; "
            "lower the pixel, tile or frame budget",
        )


class ClipOutside(BadSample):
    """The stream has ended when the clip starts. Another stream of the file may last longer."""


def clip_outside(path: str, start: float) -> ClipOutside:
    return ClipOutside(
        "bad_record", f"{path} ends before its clip starts at {start} s; mend the clip"
    )
