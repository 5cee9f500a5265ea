"""The settings of `pack`."""

from typing import Annotated, Literal

from msgspec import Meta

from mmprep.errors import SettingsError
from mmprep.settings import PATH, Settings

_Budget = Annotated[int, Meta(ge=1, lt=1 << 31)] | None


class PackSettings(Settings, frozen=True, kw_only=True):
    seq_len: Annotated[int, Meta(ge=1, le=1 << 26, description="Tokens in each row.")]
    align: Annotated[
        int, Meta(ge=1, description="Pad each document to a multiple of this many tokens.")
    ] = 1
    layout: Annotated[
        Literal["packed", "rows"], Meta(description="`rows` gives each sample a row of its own.")
    ] = "packed"
    fair: Annotated[
        bool, Meta(description="Make each pack resemble the mixture, for up to 0.25% more packs.")
    ] = True
    documents_per_pack: Annotated[_Budget, Meta(description="The most documents in one pack.")] = (
        None
    )
    media_per_pack: Annotated[
        _Budget, Meta(description="The most images, videos and sounds in one pack.")
    ] = None
    patches_per_pack: Annotated[
        _Budget, Meta(description="The most vision patches in one pack.")
    ] = None
    overlong: Annotated[
        Literal["reject", "exchanges", "proportional", "split"],
        Meta(
            description="For a sample that fits no pack: reject it, drop its last exchanges, "
            "shorten prompt and answer in proportion, or split an interleaved document."
        ),
    ] = "reject"
    token_budget: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Pack this many tokens. Weights then are shares of them, not repeats."),
    ] = None
    validation: Annotated[
        Annotated[float, Meta(ge=0, lt=1)],
        Meta(description="The share of samples to hold out, in shards under validation/."),
    ] = 0.0
    validation_by: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(
            description="Keep samples with the same value in this field on one side of the split."
        ),
    ] = None
    overlap: Annotated[
        Literal["drop", "keep"],
        Meta(description="What to do with training samples that overlap a held-out set."),
    ] = "drop"
    exclude_ids: Annotated[
        tuple[str, ...],
        PATH,
        Meta(
            description="A file of ids to leave out, one on each line. NAME=FILE applies it to "
            "one input. Repeatable."
        ),
    ] = ()
    where: Annotated[
        tuple[str, ...],
        Meta(
            description="Keep only samples that pass a test of their measures or fields, such as "
            '"not blank and tokens < 4000". Repeatable.'
        ),
    ] = ()
    dedup: Annotated[
        Literal["exact", "near"] | None,
        Meta(description="Leave out samples whose media and text are those of an earlier one."),
    ] = None
    decontaminate: Annotated[
        tuple[str, ...],
        PATH,
        Meta(
            description="[NAME=]DIR of an encoded benchmark: leave out the samples that show its "
            "media or hold its questions. Repeatable."
        ),
    ] = ()
    max_distance: Annotated[
        float,
        Meta(ge=0, le=4, description="How far a copy of media may differ. With 0, not at all."),
    ] = 1.0
    min_containment: Annotated[
        float,
        Meta(gt=0, le=1, description="The share of a benchmark's question that makes a leak."),
    ] = 0.7
    loss_weight: Annotated[
        tuple[str, ...],
        Meta(description="NAME=WEIGHT: multiply the loss of that input's targets. Repeatable."),
    ] = ()
    mix_roles: Annotated[
        bool,
        Meta(description="Pack samples that no one loss serves, such as pairs and plain ones."),
    ] = False
    media: Annotated[
        Literal["copy", "link"],
        Meta(description="Copy the media into the shards, or leave it in the encoded folders."),
    ] = "copy"
    shard_mb: Annotated[
        Annotated[float, Meta(gt=0)], Meta(description="Rough size of a shard, in megabytes.")
    ] = 512.0
    seed: Annotated[
        int, Meta(ge=0, description="Seeds the order of packs, and which samples are drawn.")
    ] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if over := self.seq_len % self.align:
            raise SettingsError(
                f"--align {self.align} must divide --seq-len {self.seq_len}; "
                f"try --seq-len {self.seq_len - over or self.align}"
            )
