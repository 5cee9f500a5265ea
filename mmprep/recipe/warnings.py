"""What a dry run says of the records that the run would lose."""

from collections.abc import Iterator, Sequence

from mmprep.format.manifest import Counts
from mmprep.jobs.options import RunOptions
from mmprep.jobs.tally import failure_reason
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.recipe.trial import TrialOutput, some_lengths


def rejects(name: str, tried: TrialOutput, options: RunOptions) -> Iterator[str]:
    kind, counts = tried.manifest.stage(), tried.manifest.counts
    if counts.rejected:
        yield (
            f"In a trial of {kind} on {name}, {counts.rejected} records were rejected and "
            f"{counts.kept} kept ({', '.join(tried.manifest.reasons)})."
        )
        yield from (f"  {line}" for line in tried.advice)
        yield from _verdict(counts.kept * tried.scale, counts.rejected * tried.scale, options)


def overlong(
    mixture: Sequence[tuple[Input, float]], settings: PackSettings, options: RunOptions
) -> Iterator[str]:
    """Given each input and its scale."""
    fate = "rejected" if settings.overlong == "reject" else "cut"
    fitting = over = 0.0
    for source, scale in mixture:
        if source.weight and not source.manifest.model.generation:
            length, each = some_lengths(source)
            share = float((length > settings.seq_len).mean())
            count = len(length) * each * scale
            drawn = count * (1 if settings.token_budget else min(source.weight, 1))
            fitting, over = fitting + drawn * (1 - share), over + drawn * share
            if share:
                yield (
                    f"About {count * share:,.0f} of the {count:,.0f} samples of {source.name} "
                    f"exceed seq_len {settings.seq_len}, and would be {fate}. The longest seen "
                    f"has {length.max():,} tokens."
                )
    if over and fate == "rejected":
        yield from _verdict(fitting, over, options)


def _verdict(kept: float, rejected: float, options: RunOptions) -> Iterator[str]:
    good, bad = round(kept), round(rejected)
    if failure_reason(Counts(good + bad, good, bad), options):
        rule = "strict" if options.strict else f"max_rejects {options.max_rejects:g}"
        why = f"{rule} does not allow so many" if good else "nothing would be kept"
        yield f"  At that rate the run would fail, since {why}."
