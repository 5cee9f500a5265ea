"""Putting the page together. Its templates escape every value."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

import jinja2
from markupsafe import Markup

from mmprep import __version__
from mmprep.format.layouts.base import evenly
from mmprep.format.manifest import Manifest, PackManifest
from mmprep.inspect import summary
from mmprep.inspect.blocks import Block, Shares, percent
from mmprep.inspect.html import strips
from mmprep.inspect.html.cards import cards, first, varied
from mmprep.inspect.html.pairs import matched_pairs
from mmprep.inspect.lookup import Chosen, InspectedDocument, read_pack
from mmprep.inspect.outputs import StageOutput
from mmprep.inspect.vocabulary import vocabulary_of
from mmprep.jobs.progress import visible

_SAMPLES = 8
_PACKS = 8


def page(
    output: StageOutput,
    blocks: Sequence[Block],
    chosen: Sequence[Chosen] = (),
    most: int | None = None,
    checkpoint: str | None = None,
    ranks: int | None = None,
) -> str:
    """With the `chosen` samples and their packs, or else with some from all over the folder."""
    folder, manifest = output.folder, output.finished()
    most = _SAMPLES if most is None else most
    packs = list(
        {
            entry.row.name: entry.row for entry in chosen if isinstance(entry, InspectedDocument)
        }.values()
    )
    if isinstance(manifest, PackManifest) and not chosen:
        count = max(_PACKS, most) if manifest.layout == "rows" else _PACKS
        packs = [read_pack(folder, manifest, n) for n in evenly(manifest.packs, count)]
    shown = first(chosen, most) if chosen else varied(folder, manifest, packs, most)
    vocabulary = vocabulary_of(manifest, checkpoint) if shown else None
    lanes = []
    if isinstance(manifest, PackManifest) and packs and not manifest.model.generation:
        lanes = strips.lanes(packs[0], manifest.align, ranks)
    pairs = []
    if isinstance(manifest, PackManifest) and not chosen:
        pairs = list(matched_pairs(folder, manifest, most))
    style = (files(__package__) / "templates" / "page.css").read_text("utf-8")
    return (
        _environment()
        .get_template("page.html")
        .render(
            style=Markup(style),
            style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
            version=__version__,
            folder=folder,
            stage=manifest.stage(),
            facts=list(summary.facts(manifest)),
            headlines=_headlines(manifest, output.rejected_earlier),
            shares=[block for block in blocks if isinstance(block, Shares)],
            blocks=[block for block in blocks if not isinstance(block, Shares)],
            strips=[strips.strip(row) for row in packs[:_PACKS]] if lanes else [],
            lanes=lanes,
            pairs=pairs,
            cards=list(cards(folder, manifest, shown, vocabulary)),
            unshown=max(len(chosen) - len(shown), 0),
            problem=vocabulary and vocabulary.problem,
        )
    )


def _headlines(manifest: Manifest, rejected_earlier: int) -> dict[str, str]:
    counts = manifest.counts
    figures = {"read": counts.read, "kept": counts.kept, "rejected": counts.rejected}
    rarer = {"rejected earlier": rejected_earlier, "left out": counts.unselected}
    figures |= {name: count for name, count in rarer.items() if count}
    lines = {name: f"{count:,}" for name, count in figures.items()}
    if isinstance(manifest, PackManifest):
        lines["packs"] = f"{manifest.packs:,}"
        if not manifest.model.generation:
            lines |= {"full": f"{manifest.fill:.2%}", "targets": f"{manifest.targets:,}"}
    return lines


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "share": lambda share: f"{100 * share:.2f}%",
        "percent": percent,
        "short": lambda text, most=400: text[:most] + "…" * (len(text) > most),
    }
    return environment
