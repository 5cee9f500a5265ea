"""The commands. Each imports its stage only when it runs, so that `--help` is quick."""

import gc
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mmprep import __version__
from mmprep.cli.console import make_progress, printable, say
from mmprep.cli.flags import Sectioned, with_flags
from mmprep.cli.inspect import inspect
from mmprep.cli.models import models
from mmprep.cli.run import RunCommand, run, schema
from mmprep.encode.settings import EncodeSettings
from mmprep.errors import RunError, SettingsError
from mmprep.ingest.settings import IngestSettings
from mmprep.jobs.options import ENCODE_ONLY, LIMITS, ArrayStep, RunOptions
from mmprep.pack.settings import PackSettings
from mmprep.precompute.settings import PrecomputeSettings

if TYPE_CHECKING:
    from mmprep.jobs.stage import Stage

app = typer.Typer(
    help="Turn image, video and audio conversations into packed shards for training.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
OutputOption = Annotated[
    str, typer.Option("--output", "-o", metavar="DIR", help="The output folder.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mmprep {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def _run_step(step: ArrayStep, stage: "Stage[Any, Any]", output: str, options: RunOptions) -> None:
    from mmprep.format.tables import forgo_pandas
    from mmprep.jobs.run import plan_stage, run_share, run_stage

    forgo_pandas()
    if step.plan:
        print(plan_stage(stage, output, options, make_progress()))
    elif step.part:
        run_share(stage, output, step.share(), options, make_progress())
    else:
        run_stage(stage, output, options, make_progress())


@app.command(cls=Sectioned)
@with_flags(without=ENCODE_ONLY)
def ingest(
    files: Annotated[
        list[str],
        typer.Argument(
            help="Annotations: JSON, JSON Lines, CSV, TSV, Parquet, Excel, text or tars, as "
            "files, folders, globs or URLs; - for a pipe."
        ),
    ],
    output: OutputOption,
    settings: IngestSettings,
    options: RunOptions,
    step: ArrayStep,
) -> None:
    """Read annotations into samples, and find their media."""
    from mmprep.ingest.stage import IngestStage

    _run_step(step, IngestStage(files, settings), output, options)


@app.command(cls=Sectioned)
@with_flags()
def encode(
    samples: Annotated[str, typer.Argument(help="The output of ingest.")],
    output: OutputOption,
    settings: EncodeSettings,
    options: RunOptions,
    step: ArrayStep,
) -> None:
    """Tokenise, label and decode samples for one model.

    Budgets that are not given are the checkpoint's own.
    """
    from mmprep.encode.stage import EncodeStage

    _run_step(step, EncodeStage(samples, settings), output, options)


@app.command(cls=Sectioned)
@with_flags(without=(*LIMITS, "retry_rejects", "max_rejects", "strict"))
def precompute(
    encoded: Annotated[str, typer.Argument(help="The output of encode.")],
    output: OutputOption,
    settings: PrecomputeSettings,
    options: RunOptions,
    step: ArrayStep,
) -> None:
    """Run a frozen model once, so that training need not.

    The result is packed like any encoded folder.
    """
    from mmprep.precompute.stage import PrecomputeStage

    _run_step(step, PrecomputeStage(encoded, settings), output, options)


@app.command(cls=Sectioned)
@with_flags(without=(*ENCODE_ONLY, "retry_rejects"))
def pack(
    folders: Annotated[
        list[str],
        typer.Argument(
            help="Outputs of encode, each as DIR, DIR:WEIGHT or NAME=DIR:WEIGHT. A weight of 3 "
            "uses each sample three times, and 0.5 uses half of them."
        ),
    ],
    output: OutputOption,
    held_out: Annotated[
        list[str],
        typer.Option(
            default_factory=list,
            show_default=False,
            metavar="DIR",
            rich_help_panel="Validation",
            help="An output of encode that goes whole into the validation shards. Repeatable.",
        ),
    ],
    settings: PackSettings,
    options: RunOptions,
    step: ArrayStep,
) -> None:
    """Pack encoded samples into fixed-length rows in WebDataset shards."""
    from mmprep.pack.mixture import Input
    from mmprep.pack.stage import PackStage

    mixture = [Input.parse(folder) for folder in folders]
    mixture += [Input.parse(folder, held_out=True) for folder in held_out]
    _run_step(step, PackStage(mixture, settings), output, options)


app.command(cls=RunCommand)(run)
app.command()(schema)
app.command()(inspect)
app.command()(models)


@app.command()
def export(
    folder: Annotated[str, typer.Argument(help="The output of encode or pack.")],
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="DIR", help="A new folder, or the trained model's."),
    ],
    source: Annotated[
        str | None, typer.Option(help="The dataset whose settings to save, if they differ.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The checkpoint, if it has moved.")] = None,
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


@app.command()
def verify(
    folder: Annotated[str, typer.Argument(help="The output of any stage.")],
    against_processor: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Also compare N documents with the checkpoint's own transformers processor.",
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="DIR",
            help="An earlier stage's output that the comparison cannot find. Repeatable.",
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The checkpoint, if it has moved.")] = None,
) -> None:
    """Check every file, count and record of a stage's output. Exit 0 only if it is whole."""
    from mmprep.verify.command import verify

    lines = verify(folder, _show, against_processor or 0, inputs or (), model, make_progress())
    say("\n".join(lines))


def _show(fault: object) -> None:
    print(printable(str(fault)), flush=True)


def main() -> None:
    # The parent only loads the checkpoint's tokenizer; downloads keep their own bars.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    gc.set_threshold(100_000)  # Searching imports for garbage takes a fifth of their time.
    try:
        app(prog_name="mmprep")
    except SettingsError as error:
        say(f"error: {error}")
        sys.exit(2)
    except RunError as error:
        say(f"error: {error}")
        sys.exit(1)
    except OSError as error:
        if error.errno is None:
            raise
        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
        say(f"error: {error}{notes}. Once that is mended, the same command resumes the run")
        sys.exit(1)
    finally:
        gc.freeze()  # Collecting transformers' objects on the way out takes over a second.
