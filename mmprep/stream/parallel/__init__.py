"""Sequence parallelism: each rank's tokens, and the exchange of media features."""
