"""Samples become tokens, labels and media tensors for one language model."""
