"""decord as the decoder, for those files only on which it gives the right frames."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

from mmprep.errors import BadSample
from mmprep.media import faults
from mmprep.media.container import open_container
from mmprep.media.orientation import Orientation
from mmprep.media.resize import Pixels
from mmprep.media.video.coded import CodedVideo
from mmprep.media.video.display import orientation_of, pixel_aspect
from mmprep.media.video.timeline import Packet, needed_packets, video_stream


class DecordFrames:
    """Times still come from av's packets: decord's counts are the header's."""

    def __init__(self, file: BinaryIO) -> None:
        with CodedVideo.by_packets(file) as coded:
            self._file, self.timeline, packets = file, coded.timeline, coded.packets
        if doubt := _doubt(file, packets):
            raise BadSample(
                "unsupported_media",
                f"{file.name} {doubt}, and decord can then give wrong frames; "
                "encode without --video-decoder decord",
            )

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        import decord

        self._file.seek(0)
        try:
            reader = decord.VideoReader(self._file, num_threads=1)
            if len(reader) != len(self.timeline):
                raise faults.damaged(self._file.name, "decord and av count other frames")
            for number in numbers:
                yield reader[number].asnumpy()
        except (decord.DECORDError, RuntimeError) as error:
            raise faults.damaged(self._file.name, f"decord: {str(error)[:200]}") from None


def _doubt(file: BinaryIO, packets: Sequence[Packet] | None) -> str | None:
    with open_container(file, "video") as container:
        stream = video_stream(container, file.name)
        codec = stream.codec_context
        if not container.format.name.startswith("mov") or codec.name != "h264":
            return "is not H.264 in MP4"
        if codec.pix_fmt not in ("yuv420p", "yuvj420p"):
            return f"has {codec.pix_fmt} pixels"
        if len(container.streams.video) > 1:
            return "has several video streams"
        first = next(container.decode(stream), None)
        turned = first is not None and orientation_of(first) != Orientation()
        if turned or pixel_aspect(stream) != 1:
            return "is turned or stretched for display"
    if not packets or not all(packet.shown for packet in packets):
        return "has an edit list"
    if needed_packets(packets, []) is None:
        return "starts inside a group of pictures"
    key_time = 0
    for packet in packets:
        if packet.key:
            key_time = packet.pts or 0
        elif (packet.pts or 0) < key_time:
            return "has open groups of pictures"
    return None
