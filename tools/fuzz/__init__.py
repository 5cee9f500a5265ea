"""Seeded fuzzing of our parsers, against the standard library's reading of the same input.

Each target draws a valid input, which must be read exactly, and often damages it. The result must
then be the standard library's, or a refusal. Any other exception is a failure too.
"""

import random
from pathlib import Path

from tools.fuzz import json_files, tables, tars, where

TARGETS = {"json": json_files.case, "tables": tables.case, "tars": tars.case, "where": where.case}


def run_case(target: str, seed: int, folder: Path) -> str:
    """What became of it, in a word or two."""
    try:
        return TARGETS[target](random.Random(seed), folder)
    except Exception as error:
        error.add_note(f"repeat it with: python -m tools.fuzz {target} --seed {seed} --cases 1")
        raise
