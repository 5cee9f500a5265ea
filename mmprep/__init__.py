"""Offline preparation of multimodal training data."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from mmprep.moved import MovedModules

if TYPE_CHECKING:
    from mmprep.stream.batches import batch_loss
    from mmprep.stream.collator import Collator
    from mmprep.stream.dataset import PackedDataset
    from mmprep.stream.documents import document_logprobs
    from mmprep.stream.parallel.model import SplitModel
    from mmprep.stream.prompts import prompt_batches
    from mmprep.stream.reader import PackReader
    from mmprep.trainers.hf import PackedTrainer

__version__ = "0.1.0"
__all__ = [
    "Collator",
    "PackReader",
    "PackedDataset",
    "PackedTrainer",
    "SplitModel",
    "__version__",
    "batch_loss",
    "document_logprobs",
    "prompt_batches",
]

# These import torch, which takes seconds and which the command line mostly does not need.
_LAZY = {
    "Collator": "stream.collator",
    "PackReader": "stream.reader",
    "PackedDataset": "stream.dataset",
    "PackedTrainer": "trainers.hf",
    "SplitModel": "stream.parallel.model",
    "batch_loss": "stream.batches",
    "document_logprobs": "stream.documents",
    "prompt_batches": "stream.prompts",
}

sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> object:
    if name in _LAZY:
        return getattr(import_module(f"mmprep.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'mmprep' has no attribute {name!r}")
