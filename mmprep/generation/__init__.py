"""Data for models that generate video: captions, pixels and precomputed features."""
