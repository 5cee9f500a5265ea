"""`--processor-arg`: the budgets of a model that is encoded by its own processor."""

from collections.abc import Iterable
from typing import Any

from mmprep.chat.options import template_arguments
from mmprep.errors import SettingsError
from mmprep.models.generic.processor import GROUPS, component
from mmprep.settings import suggest

_OURS = {
    *("return_tensors", "device", "data_format", "input_data_format", "disable_grouping"),
    *("video_metadata", "return_metadata", "sampling_rate"),
}
"""They say how media comes in and tensors go out, which is not the user's to choose."""
_BUDGETS = ("pixels", "tiles", "patches", "tokens", "crops", "slice", "split", "size", "frames")


def accepted(processor: Any) -> dict[str, set[str]]:
    """By kind of media, the arguments that the processor takes."""
    groups, names = processor.valid_processor_kwargs.__annotations__, {}
    for kind, group in GROUPS.items():
        if part := component(processor, kind):
            own = getattr(getattr(part, "valid_kwargs", None), "__annotations__", {})
            names[kind] = {*own, *groups[group].__annotations__} - _OURS
    return names


def likely_budgets(processor: Any) -> list[str]:
    """For messages: the arguments that are set, and whose names suggest a budget."""
    found = {
        name
        for kind, names in accepted(processor).items()
        for name in names
        if getattr(component(processor, kind), name, None) is not None
    }
    fixed = ("patch_size", "merge_size", "kernel_size", "divisor", "resize", "sample_frames")
    return sorted(n for n in found if any(w in n for w in _BUDGETS) and not n.endswith(fixed))


def processor_arguments(given: Iterable[str], processor: Any) -> dict[str, dict[str, Any]]:
    """By the names in `GROUPS`. A processor only warns of a name that it does not know."""
    valid, arguments = accepted(processor), dict[str, dict[str, Any]]()
    for pair in given:
        scope, dot, rest = pair.partition(".")
        kinds, pair = ([scope], rest) if dot and scope in GROUPS else (list(valid), pair)
        ((name, value),) = template_arguments([pair], "--processor-arg").items()
        takers = [kind for kind in kinds if name in valid.get(kind, ())]
        if not takers:
            known = {name for kind in kinds for name in valid.get(kind, ())}
            raise SettingsError(
                f"--processor-arg {name} is no argument of {type(processor).__name__} for "
                f"{' or '.join(kinds)}; {suggest(name, known) if known else 'it takes none'}"
            )
        for kind in takers:
            arguments.setdefault(GROUPS[kind], {})[name] = value
    return arguments
