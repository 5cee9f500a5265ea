"""The settings of `precompute`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from mmprep.settings import PATH, Settings, as_saved


class PrecomputeSettings(Settings, frozen=True, kw_only=True):
    model: Annotated[
        str, PATH, Meta(description="The checkpoint to run; by default, that of encode.")
    ] = ""
    features: Annotated[
        bool, Meta(description="Store the frozen encoders' output in place of the media.")
    ] = False
    reference_logprobs: Annotated[
        bool, Meta(description="Store each preference document's log-probability, for DPO or KTO.")
    ] = False
    device: Annotated[
        str,
        Meta(
            pattern=r"^(auto|cpu|mps|(cuda|xpu)(:\d+)?)$",
            description="cpu, cuda:1 or the like; auto takes every GPU, or else the CPU.",
        ),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Meta(description="The type to compute and store in; auto is the checkpoint's."),
    ] = "auto"

    @property
    def is_asked(self) -> bool:
        return self.features or self.reference_logprobs

    def saved(self) -> dict[str, Any]:
        """A job that was planned on a CPU may go on on a GPU."""
        return as_saved(self.without(["device"]))
