"""`encode` with an image decoder that misbehaves as a file's name says."""

import os.path
import time
from pathlib import Path

from mmprep.encode.stage import EncodeStage
from mmprep.media.image import ImageFile
from tests.support.faulty import misbehave


class Trapped(EncodeStage):
    stall = None
    """A folder. On a node whose variable DOOMED is set, a part marks it and then waits."""

    def run(self, part, out):
        if self.stall and os.environ.get("DOOMED"):
            Path(self.stall, "stalled").write_text(str(os.getpid()))
            time.sleep(600)
        decode = ImageFile.pixels

        def trapped(image):
            misbehave(Path(image._name).stem, os.path.dirname(image._name))
            return decode(image)

        ImageFile.pixels = trapped
        try:
            super().run(part, out)
        finally:
            ImageFile.pixels = decode
