"""The `inspect` command."""

import io
import sys
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from mmprep import storage
from mmprep.cli.console import say
from mmprep.errors import SettingsError
from mmprep.jobs.progress import format_bytes
from mmprep.pack.settings import PackSettings

if TYPE_CHECKING:
    from mmprep.inspect.outputs import StageOutput
    from mmprep.inspect.terminal import Terminal


def inspect(
    folder: Annotated[str, typer.Argument(help="The output of any stage, or of a recipe.")],
    id: Annotated[
        str | None, typer.Option(help="Show the sample with this id, with its targets marked.")
    ] = None,
    pack: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Show this pack, counted from 0.")
    ] = None,
    html: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write a page with plots, packs, samples and media."),
    ] = None,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print each sample, or each pack, as a line of JSON.")
    ] = False,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0, help="The most lines of --jsonl, matches of --id (1), or samples of --html (8)."
        ),
    ] = None,
    seq_len: Annotated[
        list[int] | None,
        typer.Option(help="For encoded samples, a row length to plan exactly. Repeatable."),
    ] = None,
    align: Annotated[int, typer.Option(min=1, help="The --align for those plans.")] = 1,
    ranks: Annotated[
        list[int] | None,
        typer.Option(min=2, help="For shards, show the waiting among so many ranks. Repeatable."),
    ] = None,
    sp_size: Annotated[
        int | None, typer.Option(min=2, max=64, help="For --html, the ranks that share a pack.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The checkpoint whose tokenizer decodes ids, if it moved.")
    ] = None,
) -> None:
    """Show what a stage made: counts, rejects, lengths and mixture, or one sample or pack."""
    from mmprep.inspect.outputs import open_output

    output = open_output(folder)
    if jsonl + (id is not None) + (pack is not None) > 1:
        raise SettingsError("give only one of --jsonl, --id and --pack")
    if (jsonl and html) or (sp_size and not html):
        raise SettingsError("--html writes a page, which --sp-size is for and --jsonl is not")
    if html and storage.is_remote(html):
        raise SettingsError(f"--html {html} is remote; name a local file")
    if (seq_len or align > 1) and not _can_be_planned(output):
        raise SettingsError(
            f"--seq-len and --align are for samples encoded for a language model, which {folder} "
            "does not hold; remove them"
        )
    if ranks and not (output.manifest and output.manifest.stage() == "pack"):
        raise SettingsError(f"--ranks is for shards, which {folder} does not hold; remove it")
    for length in seq_len or ():
        PackSettings(seq_len=length, align=align)
    if jsonl:
        _print_records(output, limit)
        return
    from mmprep.inspect import lookup, terminal
    from mmprep.inspect.overview import overview
    from mmprep.inspect.vocabulary import vocabulary_of

    chosen = list[lookup.Chosen]()
    if id is not None:
        chosen += lookup.with_id(output.folder, output.finished(), id, limit or 1)
    elif pack is not None:
        chosen += lookup.in_pack(output.folder, output.finished(), pack)
    blocks = overview(output, seq_len or (), align, ranks or ()) if html or not chosen else []
    if html:
        from mmprep.inspect.html.page import page

        _write(html, page(output, blocks, chosen, limit, model, sp_size).encode())
    elif chosen:
        vocabulary = vocabulary_of(output.finished(), model)
        _print(terminal.sample_lines(_terminal(), chosen, vocabulary))
    else:
        _print(terminal.overview_lines(_terminal(), output, blocks))


def _terminal() -> "Terminal":
    from rich.console import Console

    from mmprep.inspect.terminal import Terminal

    console = Console()
    return Terminal(colour=bool(console.color_system) and not console.no_color)


def _print(lines: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(*lines, sep="\n", flush=True)


def _write(path: str, data: bytes) -> None:
    try:
        with storage.Writer(storage.absolute(path)) as file:
            file.write(data)
    except OSError as error:
        raise SettingsError(f"--html cannot be written ({error}); name another file") from None
    say(f"wrote {path} ({format_bytes(len(data))})")


def _can_be_planned(output: "StageOutput") -> bool:
    from mmprep.format.manifest import EncodeManifest

    return isinstance(output.manifest, EncodeManifest) and not output.manifest.model.generation


def _print_records(output: "StageOutput", limit: int | None) -> None:
    from mmprep.inspect.jsonl import records

    for record in islice(records(output.folder, output.finished()), limit):
        sys.stdout.buffer.write(msgspec.json.encode(record) + b"\n")
    sys.stdout.buffer.flush()
