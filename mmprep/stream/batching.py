"""Whether a collator packs documents or pads them, and what it must not put into one batch."""

import warnings
from collections.abc import Callable, Sequence

from mmprep.errors import SettingsError
from mmprep.format.batching import OBSTACLES, Batching
from mmprep.format.manifest import PackManifest
from mmprep.format.model import ModelInfo
from mmprep.stream.media import EncoderBatch
from mmprep.stream.pack import Pack
from mmprep.stream.preset_batches import PRESET_TRAINERS, is_preset

_WORTH_TRYING = ("untried", "recurrent")
_KERNELS = (
    ", which takes kernels that go by seq_idx and cu_seqlens (causal-conv1d, with "
    "flash-linear-attention or mamba-ssm)"
)


def can_pack(
    manifest: PackManifest,
    batching: Batching,
    trainer: str,
    split: bool,
    tp_size: int,
    trial: Callable[[], bool] | None,
) -> bool:
    """Warns if rows must be padded, and refuses a split or trainer that cannot serve the model."""
    name, megatron = manifest.model.name, trainer.startswith("megatron")
    if preset := PRESET_TRAINERS.get(trainer):
        preset.require_fit(trainer, manifest.model)
        if split or tp_size > 1:
            raise SettingsError(
                f'trainer="{trainer}" gives whole documents, which that trainer divides itself; '
                "remove split and tp_size"
            )
        return False
    _warn_of_misreading(manifest.model, trainer, split)
    if not batching.causal and (split or megatron):
        raise SettingsError(
            f"some tokens of {name} attend to later ones, which neither a split nor Megatron's "
            'kernels allow; remove split, and use trainer="hf"'
        )
    if trainer == "padded":
        return False
    # Megatron has its own layers, which take the documents' offsets or refuse them.
    if megatron and batching.obstacle in (None, "leaks", *_WORTH_TRYING):
        return True
    if not (advice := _advice(manifest, batching, split, trial)):
        return True
    why = f"{name} needs padded rows, since {OBSTACLES[batching.obstacle or 'positions']}; {advice}"
    if split or tp_size > 1 or megatron:
        raise SettingsError(f'{why}. Or remove split and tp_size, and use trainer="hf"')
    if manifest.layout != "rows":
        warnings.warn(
            f"{why}. Each document of a pack becomes a row as long as the longest, so "
            "`pack --documents-per-pack N` bounds a batch",
            stacklevel=3,
        )
    return False


def _warn_of_misreading(model: ModelInfo, trainer: str, split: bool) -> None:
    """Batches that suit one consumer, and that another would misread without an error."""
    if trainer == "megatron" and split and model.mrope:
        warnings.warn(
            "these M-RoPE positions are split, as Megatron-Bridge takes them, and Megatron-Core's "
            'GPTModel would split them again; give trainer="megatron-bridge" or "megatron-core"',
            stacklevel=4,
        )
    if is_preset(model, flamingo := "audio-flamingo-3"):
        warnings.warn(
            f'Audio Flamingo\'s own code ignores the sound of a batch for trainer="{trainer}"; '
            f'unless the model is your own, give trainer="{flamingo}"',
            stacklevel=4,
        )


def _advice(
    manifest: PackManifest, batching: Batching, split: bool, trial: Callable[[], bool] | None
) -> str | None:
    """What would allow packing. None if nothing stands against it."""
    obstacle, longest = batching.obstacle, batching.longest_row
    if not obstacle and manifest.seq_len > (batching.longest_pack or manifest.seq_len):
        return f"a --seq-len of at most {batching.longest_pack} can be packed"
    if not obstacle:
        too_long = longest and (split or manifest.seq_len > longest)
        return f"unsplit rows of at most {longest} tokens can be packed" if too_long else None
    if obstacle not in _WORTH_TRYING:
        return "no setting would allow packing"
    # A trial does not show whether token types let some tokens attend to later ones.
    if split and (obstacle == "recurrent" or manifest.model.family_arrays):
        return "no trial can show that a split serves it"
    kernels = _KERNELS * (obstacle == "recurrent")
    if trial is None:
        return f"give the collator model=, and it packs if a trial passes{kernels}"
    return None if trial() else f"this model has failed a trial{kernels}"


def require_one_batch(packs: Sequence[Pack], model: ModelInfo) -> None:
    """`pack` has made sure of this within each."""
    documents = [
        [item for item in pack.record.meta.media if item.block[0] == number]
        for pack in (packs if packs[1:] and model.has_conflicts else ())
        for number in range(len(pack.record.meta.documents))
    ]
    if conflict := model.conflict(documents):
        accept = ', or trainer="padded" to accept that' if model.alone else ""
        raise SettingsError(
            f"{model.name} cannot take {conflict} in one batch; "
            f"give the collator one pack at a time{accept}"
        )


def require_harmless_dummies(encoders: Sequence[EncoderBatch], model: ModelInfo) -> None:
    shown = [encoder.kind for encoder in encoders if encoder.items]
    if len(shown) < len(encoders) and (affected := [k for k in shown if k in model.alone]):
        raise SettingsError(
            f"in {model.name}, dummy media would change the features of {affected[0]}; "
            "give dummy_media=False, and no split"
        )


def require_short_row(tokens: int, batching: Batching, model: ModelInfo) -> None:
    if batching.longest_row and tokens > batching.longest_row:
        raise SettingsError(
            f"{model.name} goes by a token's place in a row of over {batching.longest_row} tokens; "
            'give the collator fewer packs at a time, or trainer="padded"'
        )
