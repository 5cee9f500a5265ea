"""Sound: decoding it, and its mel features."""

from mmprep.media.audio.decode import read_audio

__all__ = ["read_audio"]
