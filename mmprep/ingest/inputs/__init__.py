"""Which files to read: paths, indexes, the Hub, and records from Python."""

from mmprep.ingest.inputs.given import Given, InputFiles, inapplicable_to

__all__ = ["Given", "InputFiles", "inapplicable_to"]
