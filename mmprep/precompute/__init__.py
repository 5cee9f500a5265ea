"""Frozen models, run once: the only part of mmprep that loads weights."""
