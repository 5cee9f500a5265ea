"""Finding, embedding and downloading the media that records name."""
