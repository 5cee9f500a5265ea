"""Which tokens are trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mmprep.chat.spans import TurnRanges
from mmprep.chat.tokenizer import Tokens
from mmprep.sample import Turn


@dataclass(frozen=True)
class OriginalTargets:
    """How the code that a template comes from departs from "each answer and its end marker"."""

    through: Literal["marker", "next token", "trailer"] = "marker"
    """Where an answer's targets end."""
    header: str = ""
    """Trained on before each answer."""
    anywhere: tuple[str, ...] = ()
    """Tokens that are trained on in any turn."""
    user_header: str = ""
    """Its first two tokens are trained on, and so is the end of the conversation."""


def is_answer(turn: Turn) -> bool:
    return turn.role in ("assistant", "document") and turn.train


def find_targets(
    tokens: Tokens,
    turns: Sequence[TurnRanges],
    which: str,
    original: OriginalTargets,
    anywhere: Sequence[int],
) -> NDArray[np.bool_]:
    """`anywhere` holds the ids of `original.anywhere`."""
    target = np.full(len(tokens), which == "all")

    def mark(start: int, end: int, value: bool = True) -> None:
        target[slice(*tokens.covering(start, end))] = value

    answers = [ranges for ranges in turns if is_answer(ranges.turn)]
    for ranges in answers[-1:] if which == "last" else answers:
        start = ranges.content[0]
        end = ranges.end if which == "with-newline" else ranges.end_marker[1]
        if which == "original" and ranges.turn.role == "assistant":
            start -= len(original.header)
            if original.through == "trailer":
                end = ranges.end
            elif original.through == "next token":
                end = ranges.content[1]
                target[tokens.covering(0, end)[1] :][:1] = True
        mark(start, end)
    if which == "original":
        target |= np.isin(tokens.ids, anywhere)
        if original.user_header:
            for ranges in turns:
                if ranges.turn.role == "user":
                    header = ranges.content[0] - len(original.user_header)
                    target[tokens.covering(header, header)[0] :][:2] = True
            target[tokens.covering(0, turns[-1].end)[1] :] = True
    for ranges in turns:
        if not ranges.turn.train and which in ("all", "original"):
            mark(ranges.content[0], ranges.end_marker[1], False)
    return target
