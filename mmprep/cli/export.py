"""The `export` command."""

from typing import Annotated

import typer

from mmprep.cli.console import say


def export(
    folder: Annotated[str, typer.Argument(help="The output of encode or pack.")],
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="DIR", help="A new folder, or the trained model's."),
    ],
    source: Annotated[
        str | None, typer.Option(help="The dataset to follow, if a mixture's differ.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The checkpoint, if it moved.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a processor that the folder has.")
    ] = False,
) -> None:
    """Save the transformers processor that matches the data, for serving."""
    from mmprep.export.command import export_processor

    warnings = export_processor(folder, output, source=source, model=model, overwrite=overwrite)
    say(f"export {output}: the processor of {folder}")
    for warning in warnings:
        say(f"  warning: {warning}")
