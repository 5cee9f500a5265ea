"""Tiny random checkpoints of transformers' language models, made without a download."""

from tests.support.tiny.checkpoints import MULTIMODAL, TEXT, Unbuildable, build, load_model

__all__ = ["MULTIMODAL", "TEXT", "Unbuildable", "build", "load_model"]
