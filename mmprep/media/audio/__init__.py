"""Sound: decoding it, and its mel features."""

from mmprep.media.audio.decode import read_audio, sound_track

__all__ = ["read_audio", "sound_track"]
