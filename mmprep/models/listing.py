"""The model types of the installed transformers, beside what each did when it was tried."""

from collections.abc import Iterator

from transformers.models.auto import modeling_auto

from mmprep.format.batching import Batching
from mmprep.models.families import FAMILIES, all_families
from mmprep.models.families.generic import REFUSED
from mmprep.models.tried import TriedType, tried

HEADER: tuple[str, ...] = ("Type", "Encoded by", "Media", "Default batch", "Note")


def listing(text: bool) -> Iterator[tuple[str, ...]]:
    multimodal = {
        *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    }
    families = {name: f for f in reversed(all_families()) for name in f.model_types}
    names = {*multimodal, *families, *(name for name, row in tried().items() if row.media)}
    if text:
        names = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - names
    for name in sorted(names):
        found, family = tried().get(name, TriedType(name, note="untested")), families.get(name)
        if family and family not in FAMILIES:
            yield name, family.name, "", "", "from another package"
        elif name in REFUSED:
            yield name, "", "", "", f"refused: it {REFUSED[name]}"
        elif found.note.startswith("refused"):
            yield name, "", "", "", found.note
        else:
            encoder = found.family or (family.name if family else "text" if text else "generic")
            yield name, encoder, ", ".join(found.media), _batch(found.batching), found.note


def _batch(batching: Batching | None) -> str:
    if not batching:
        return "padded: untried"
    alone = "".join(f"; one sample with {kind}" for kind in batching.alone)
    if batching.obstacle:
        return f"padded: {batching.obstacle}{alone}"
    longest = batching.longest_row or batching.longest_pack
    limit = f" up to {longest} tokens" if longest else ""
    unsplit = ", no split" * bool(batching.longest_row or not batching.causal)
    return f"packed{' with masks' * bool(batching.masks)}{limit}{unsplit}{alone}"
