"""Candidate captions as each text encoder's token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tokenizers
from numpy.typing import NDArray

from mmprep.errors import BadSample
from mmprep.format.generation import TextEncoder


@dataclass(frozen=True)
class CaptionTokenizer:
    definition: str
    """JSON for `tokenizers`, with the post-processor that adds special tokens."""
    controls: dict[int, str]
    encoder: TextEncoder
    cut_side: str

    @property
    def vocab_size(self) -> int:
        return int(tokenizers.Tokenizer.from_str(self.definition).get_vocab_size())

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_padding()
        backend.enable_truncation(self.encoder.length, direction=self.cut_side)
        backend.encode_special_tokens = True
        return backend

    def encode(
        self, captions: Sequence[str], notes: set[str]
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """[candidates, longest] ids, and their lengths."""
        rows = []
        for caption in captions:
            encoding = self._backend.encode(caption)
            rows.append(encoding.ids)
            if encoding.overflowing:
                notes.add(f"caption cut to {self.encoder.length} tokens")
            # A Unigram vocabulary, such as T5's, has its control tokens as ordinary pieces too.
            for token, added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
                if not added and token in self.controls and self.controls[token] in caption:
                    raise BadSample(
                        "template",
                        f"the caption holds {self.controls[token]}, which this tokenizer cannot "
                        "spell as ordinary text; remove it",
                    )
        lengths = np.array([len(row) for row in rows], np.int32)
        ids = np.full((len(rows), max(1, lengths.max())), self.encoder.pad_id, np.int32)
        for row, tokens in zip(ids, rows, strict=True):
            row[: len(tokens)] = tokens
        return ids, lengths
