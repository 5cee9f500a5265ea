"""Telling the lengths of the samples while a budget can still be changed, and not at `pack`."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from mmprep.format.encoded import EncodedDocument
from mmprep.jobs.tally import Lengths
from mmprep.models.model import Model
from mmprep.settings import flag

_LONG = 2048
"""Tokens of media in one sample from which on its budgets are named."""
_SHORTENING = ("max_pixels", "video_max_pixels", "max_tiles", "max_frames", "max_windows")


def measure(lengths: Lengths, document: EncodedDocument) -> None:
    if document.length > lengths.longest:
        kinds = Counter[str]()
        for item in document.meta.media:
            kinds[item.kind] += sum(length for _, _, length in item.spans)
        lengths.longest, lengths.media = document.length, dict(kinds)
    step = 10 ** max(0, len(str(document.length)) - 2)  # Two digits keep the table small.
    rounded = document.length + -document.length % step
    lengths.counts[rounded] = lengths.counts.get(rounded, 0) + 1


def describe(lengths: Lengths, model: Model, probe: bool) -> list[str]:
    if not lengths.counts:
        return []
    ordered = sorted(lengths.counts)
    totals = list(accumulate(lengths.counts[length] for length in ordered))
    half, most = (
        min(ordered[bisect_left(totals, share * totals[-1])], lengths.longest)
        for share in (0.5, 0.99)
    )
    lines = [
        f"tokens{' in the probe' * probe}: half have at most {half:,}, 99% at most {most:,}, "
        f"the longest {lengths.longest:,}"
    ]
    for kind, tokens in lengths.media.items():
        if tokens >= _LONG and (budgets := _budgets(model, kind)):
            lines.append(f"{tokens:,} of the longest are its {kind}; to shorten it, set {budgets}")
    return lines


def _budgets(model: Model, kind: str) -> str:
    part, named = model.media[kind], []
    for name in (name for name in _SHORTENING if name in part.budgets):
        now = model.info.processor[kind].get(name.removeprefix("video_"))
        named.append(flag(name) + (f" below {now}" if now else ""))
    if pixels := part.pixels_per_token:
        named[0] += f" ({pixels} pixels make a token)"
    return " or ".join(filter(None, [*named, model.budget_advice]))
