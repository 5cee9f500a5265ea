"""`mmprep models`."""

from typing import Annotated

import typer


def models(
    text: Annotated[bool, typer.Option("--text", help="List the text-only types instead.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="As a Markdown table.")] = False,
) -> None:
    """List the model types of the installed transformers, with how each is encoded and batched."""
    from mmprep.models.listing import HEADER, listing

    rows = [HEADER, *listing(text)]
    if markdown:
        rows.insert(1, ("---",) * len(HEADER))
        cells = ([cell.replace("|", r"\|").replace("<", r"\<") for cell in row] for row in rows)
        print(*(f"| {' | '.join(row)} |" for row in cells), sep="\n")
        return
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
