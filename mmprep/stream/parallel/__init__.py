"""Sequence parallelism: each rank's tokens, the exchange of media features, and the attention."""
