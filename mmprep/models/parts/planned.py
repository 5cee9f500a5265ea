"""Parts for pictures that plan an item from its header, and only then decode it."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from mmprep.format.compact import Steps
from mmprep.media.compact import keeps_original
from mmprep.media.geometry import Size
from mmprep.media.image import ImageFile
from mmprep.media.orientation import UPRIGHT
from mmprep.media.resize import render
from mmprep.media.source import name_of
from mmprep.media.video import ChosenFrames, VideoHeader
from mmprep.media.video.listed import listed_frames
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.models.parts.frames import Frames, timing
from mmprep.sample import Media, Video

StepsByTensor = Mapping[str, list[Steps]]


class ImagePart(MediaPart):
    @abstractmethod
    def plan(self, size: Size, name: str, context: Context) -> EncodedMedia:
        """From the upright size alone: all but the tensors, of which it has `shapes` and `plan`."""

    def encode(self, media: Media, context: Context) -> EncodedMedia:
        image = ImageFile(media)
        context.notes.update(image.notes)
        planned = self.plan(image.size, name_of(media), context)
        steps = planned.plan
        assert isinstance(steps, Mapping)
        # A subclass with an `encode` of its own may look at the tensors.
        unseen = context.compact and planned.repeatable and type(self).encode is ImagePart.encode
        if unseen and keeps_original(media, image.data, planned.shapes):
            image.check()
            tensors = {}
        else:
            tensors = render([image.pixels()], planned.shapes, lambda _: steps)
        facts = {"source_size": image.size, **planned.facts}
        encoded = replace(planned, tensors=tensors, facts=facts, orientation=image.orientation)
        return self.completed(encoded, media, context)


class VideoPart(MediaPart):
    frames: Frames
    """A subclass has it as a field, where it suits the order of the manifest's entries."""

    @abstractmethod
    def plan(self, video: Video, header: VideoHeader, context: Context) -> EncodedMedia:
        """All but the tensors, of which it has `shapes`, and the first frame's `plan`."""

    @abstractmethod
    def steps(
        self, size: Size, video: Video, header: VideoHeader, context: Context
    ) -> StepsByTensor:
        """For a frame of this size, which may differ from the first."""

    def encode(self, media: Media, context: Context) -> EncodedMedia:
        video = media
        assert isinstance(video, Video)

        def decode(frames: ChosenFrames, _: int) -> EncodedMedia:
            header = frames.header
            planned = self.plan(video, header, context)
            steps = cache(lambda size: self.steps(size, video, header, context))
            tensors = render(frames, planned.shapes, steps)
            return replace(planned, tensors=tensors, facts=timing(header) | planned.facts)

        clip = self.frames.read(video, context, decode)
        # Frames that are images may have been turned, which matters only to a box.
        images = listed_frames(video) if context.prompts else None
        orientation = ImageFile(images[0], whole=True).orientation if images else UPRIGHT
        encoded = replace(clip.pixels, repeatable=clip.repeatable, orientation=orientation)
        return self.completed(encoded, media, context)
