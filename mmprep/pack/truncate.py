"""Samples that fit no pack: rejected, or cut by `--overlong`. Media and markers stay whole."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.errors import BadSample
from mmprep.format.encoded import read_index
from mmprep.format.manifest import Cuts
from mmprep.format.meta import IGNORE
from mmprep.format.model import NO_CHAT, ModelInfo
from mmprep.format.records import BLOCK
from mmprep.format.rejects import Reject
from mmprep.format.roles import PROMPT
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.budgets import aligned, pack_budgets
from mmprep.pack.catalogue import SAMPLE, Catalogue
from mmprep.pack.document import Ranges, StoredDocument
from mmprep.pack.settings import PackSettings
from mmprep.sample import Origin

_FIX = "encode with lower pixel, tile or frame budgets"


KeptTokens = list[Ranges]
"""What goes into one pack: the tokens that stay of each of the sample's documents."""


class CannotTruncate(Exception):
    """Why the policy cannot make this sample fit."""


def settle_overlong(
    catalogue: Catalogue, wanted: Ints, settings: PackSettings
) -> dict[int, Reject | Cuts]:
    """What became of each of the `wanted` samples that is too much. Cuts enter the catalogue."""
    starts, problems = catalogue.starts(SAMPLE), dict[int, str]()
    for limit in pack_budgets(settings):
        needs = catalogue.needs(limit.measure, starts)
        for sample in np.flatnonzero((needs > limit.most) & wanted).tolist():
            problems.setdefault(sample, limit.describe(needs[sample]))

    @lru_cache(1)
    def origins(tar: int) -> list[dict[str, Any]]:
        return list(read_index(*catalogue.parts[tar], ["id", "source", "record"]).to_pylist())

    fates: dict[int, Reject | Cuts] = {}
    changes: dict[int, list[dict[str, int]]] = {}
    for sample, problem in sorted(problems.items()):
        rows = np.arange(starts[sample], starts[sample + 1])
        if len(rows) > 1:
            problem = f"the pair's {problem}"
        message = f"{problem}; raise it, choose an --overlong policy, or {_FIX}"
        if settings.overlong != "reject":
            documents = catalogue.read(rows)
            try:
                pieces = truncate_sample(documents, settings, catalogue.model)
            except CannotTruncate as why:
                message = (
                    f"{problem}, and --overlong {settings.overlong} cannot help: {why}; "
                    f"raise the limit, choose another policy, or {_FIX}"
                )
            else:
                values, fates[sample] = _enter(catalogue, documents, pieces)
                changes.update(zip(rows.tolist(), values, strict=True))
                continue
        tar = int(catalogue.places["tar"][rows[0]])
        origin = Origin(**origins(tar)[rows[0] - catalogue.part_starts[tar]])
        fates[sample] = Reject.of(origin, BadSample("too_long", message))
    catalogue.replace(changes)
    return fates


def _enter(
    catalogue: Catalogue, documents: list[StoredDocument], pieces: list[KeptTokens]
) -> tuple[list[list[dict[str, int]]], Cuts]:
    """The catalogue's values for each piece of each document, and the sample's losses."""
    values, lost = [], Cuts(samples=1, pieces=len(documents) * len(pieces))
    for document, kept in zip(documents, zip(*pieces, strict=True), strict=True):
        gone = np.ones(document.length, bool)
        rows = []
        for ranges in kept:
            left = document.cut(ranges, catalogue.model)
            size = sum(member.size for item in left.media for member in item.members.values())
            row = {"cut": len(catalogue.cuts) + 1, "targets": left.targets}
            row.update(document.measures(ranges).items(), media_blocks=size // BLOCK)
            rows.append(row)
            catalogue.cuts[row["cut"]] = ranges
            for start, stop in ranges:
                gone[start:stop] = False
        lost.tokens += int(gone.sum())
        lost.targets += document.targets - sum(row["targets"] for row in rows)
        lost.media_items += sum(bool(gone[m.block[1]]) for m in document.media if m.block[2])
        values.append(rows)
    return values, lost


def truncate_sample(
    documents: Sequence[StoredDocument], settings: PackSettings, model: ModelInfo
) -> list[KeptTokens]:
    if model.template == NO_CHAT:
        raise CannotTruncate("this model's processor wrote its ids, which are not cut")
    if documents[0].meta.documents[0].role == PROMPT:
        raise CannotTruncate("a prompt is never cut, since it would ask something else")
    if settings.overlong == "split":
        if [turn.role for document in documents for turn in document.turns] != ["document"]:
            raise CannotTruncate(
                "it is a conversation, which only `exchanges` and `proportional` cut"
            )
        pieces = [[ranges] for ranges in _split(documents[0], settings)]
    else:
        pieces = [_shorten(documents, settings)]

    kept = []
    for piece in pieces:
        left = [
            document.cut(ranges, model) for document, ranges in zip(documents, piece, strict=True)
        ]
        if all(document.targets for document in left):
            _require_sound(left, model)
            kept.append(piece)
    if not kept:
        raise CannotTruncate("no target would be left")
    return kept


def _require_sound(left: Sequence[StoredDocument], model: ModelInfo) -> None:
    if len(left) > 1 and len({document.tokens["input_ids"].tobytes() for document in left}) == 1:
        raise CannotTruncate("the documents of the pair would no longer differ")
    if not all(model.stands_alone(document.media) for document in left):
        raise CannotTruncate("one image would be left, and this model encodes a lone one otherwise")


def allowances(prompt: int, answer: int, room: int) -> tuple[int, int]:
    """NeMo's rule for how much of a prompt and of its answer stay.

    >>> allowances(100, 60, 64)
    (40, 24)
    """
    if 2 * answer < room:
        most = room
    elif 2 * prompt < room:
        most = room - prompt
    else:
        most = room * answer // (prompt + answer)
    answer = max(min(answer, most), 1)
    return min(prompt, room - answer), answer


def _fits(documents: Sequence[StoredDocument], piece: KeptTokens, settings: PackSettings) -> bool:
    taken = [document.measures(ranges) for document, ranges in zip(documents, piece, strict=True)]
    for measures in taken:
        measures["length"] = aligned(measures["length"], settings.align)
    return all(
        sum(m[limit.measure] for m in taken) <= limit.most for limit in pack_budgets(settings)
    )


def _exchanges(document: StoredDocument) -> list[tuple[int, int, int]]:
    """Where each starts, where its answer starts, and where it ends."""
    answers = [turn for turn in document.turns if turn.role in ("assistant", "document")]
    edges = pairwise([0, *(sum(turn.span) for turn in answers)])
    return [(a, turn.content[0], b) for turn, (a, b) in zip(answers, edges, strict=True)]


def _shorten(documents: Sequence[StoredDocument], settings: PackSettings) -> KeptTokens:
    """The exchanges that fit whole and, under `proportional`, some of the next."""
    exchanges = [_exchanges(document) for document in documents]
    if not all(exchanges):
        raise CannotTruncate("it has no exchanges")

    def first(count: int) -> KeptTokens:
        return [[(0, spans[:count][-1][2])] for spans in exchanges]

    counts = range(1, max(map(len, exchanges)) + 1)
    whole = bisect_left(counts, True, key=lambda n: not _fits(documents, first(n), settings))
    if settings.overlong == "proportional" and whole < len(counts):
        # A document that has no further exchange stays as it is.
        crossing = [
            spans[whole] if whole < len(spans) else (spans[-1][2],) * 3 for spans in exchanges
        ]
        piece = _trim(documents, crossing, settings)
        if piece and _fits(documents, piece, settings):
            return piece
    if whole:
        return first(whole)
    if settings.overlong == "proportional":
        raise CannotTruncate("the media and markers of its first exchange leave no room for text")
    raise CannotTruncate("its first exchange alone is too much")


def _trim(
    documents: Sequence[StoredDocument],
    exchanges: Sequence[tuple[int, int, int]],
    settings: PackSettings,
) -> KeptTokens | None:
    """Cut within one exchange of each document. A pair's common prompt is cut alike in both."""
    starts, answers, ends = np.array(exchanges).T
    share = settings.seq_len // len(documents) // settings.align * settings.align
    room, prompt = share - starts.max(), (answers - starts).max()
    texts = [_text(document) for document in documents]
    # Headers, markers and a prompt's media all stay, with at least one token of text.
    least_prompt = max(
        int(np.count_nonzero(~text[a:b]) + text[a:b].any())
        for text, a, b in zip(texts, starts, answers, strict=True)
    )
    closings = [_closing(d, a, b) for d, a, b in zip(documents, answers, ends, strict=True)]
    least_answer = int((ends - closings).max()) + 1
    if least_prompt + least_answer > room:
        return None
    prompt, _ = allowances(prompt, (ends - answers).max(), room)
    prompt = min(max(prompt, least_prompt), room - least_answer)

    piece = []
    for document, text, (start, answer, end), closing in zip(
        documents, texts, exchanges, closings, strict=True
    ):
        keep = np.arange(document.length) < end
        if (excess := answer - start - prompt) > 0:
            keep[start + np.flatnonzero(text[start:answer])[-excess:]] = False
        stop = answer + room - prompt - (end - closing)
        if stop < closing:
            stop = _before_block(document, stop)
            if stop <= answer:
                return None
            keep[stop:closing] = False
        edges = np.flatnonzero(np.diff(keep, prepend=False, append=False)).tolist()
        piece.append(list(zip(edges[::2], edges[1::2], strict=True)))
    return piece


def _text(document: StoredDocument) -> NDArray[np.bool_]:
    """The tokens that are neither the template's nor media."""
    text = np.zeros(document.length, bool)
    for turn in document.turns:
        text[turn.content[0] : sum(turn.content)] = True
        text[turn.end_marker[0] : sum(turn.end_marker)] = False
    for item in document.media:
        text[item.block[1] : sum(item.block[1:])] = False
    return text


def _closing(document: StoredDocument, answer: int, end: int) -> int:
    """Where the text of the answer that ends at `end` stops."""
    turn = next(turn for turn in document.turns if sum(turn.span) == end)
    stop = sum(turn.content)
    return max(answer, min(stop, turn.end_marker[0]) if turn.end_marker[1] else stop)


def _before_block(document: StoredDocument, stop: int, adjacent: bool = False) -> int:
    """Move a cut out of media and end markers; with `adjacent`, also away from their ends."""
    blocks = [item.block[1:] for item in document.media] + [t.end_marker for t in document.turns]
    for start, length in sorted(blocks, reverse=True):
        if start < stop < start + length + adjacent:
            stop = start
    return stop


def _split(document: StoredDocument, settings: PackSettings) -> list[Ranges]:
    """Consecutive pieces, each as long as the budgets allow."""
    pieces, start = [], 0
    while start < document.length:
        lead = _lead(document, start)
        stop = _furthest(document, lead, start, settings)
        if stop < document.length:
            # Media teaches nothing without the text after it, so it rather opens the next piece.
            early = _before_block(document, stop, adjacent=True)
            stop = early if early > start else _before_block(document, stop)
        if stop <= start:
            raise CannotTruncate("one of its media items alone is too much")
        pieces.append([*lead, (start, stop)])
        start = stop
    return pieces


def _lead(document: StoredDocument, start: int) -> Ranges:
    """What goes before a piece, since nothing predicts a document's first token."""
    if not start:
        return []
    if opening := min(document.turns[0].content[0], start):
        return [(0, opening)]
    after_text = _before_block(document, start, adjacent=True) == start
    return [(start - 1, start)] if after_text and document.tokens["labels"][start] != IGNORE else []


def _furthest(document: StoredDocument, lead: Ranges, start: int, settings: PackSettings) -> int:
    def too_far(stop: int) -> bool:
        return not _fits([document], [[*lead, (start, stop)]], settings)

    return start + bisect_left(range(start + 1, document.length + 1), True, key=too_far)
