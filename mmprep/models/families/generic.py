"""Any other multimodal model in transformers, by its own processor."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from mmprep.errors import SettingsError
from mmprep.format.batching import ENCODER_DECODER, Batching
from mmprep.format.layouts import CrossAttended, Processed
from mmprep.format.model import ModelInfo
from mmprep.models.family import Checkpoint, Family
from mmprep.models.isolation import batching_for
from mmprep.models.processors import set_options
from mmprep.models.settings import ModelSettings

if TYPE_CHECKING:  # Every family is imported with the table, and `models.generic` needs torch.
    from mmprep.models.generic.learn import Learner


@dataclass(frozen=True)
class _Particulars:
    """What a model needs, and its processor does not show."""

    layout: type[Processed] = Processed
    derived: tuple[str, ...] = ()
    """The outputs that this layout makes."""
    answer: Mapping[str, int] = field(default_factory=dict)
    """The values of per-token arrays in an answer, and so in padding. It holds no chat."""
    batching: Batching | None = None
    asks_with_suffix: bool = False
    """Its `generate` takes the last token off a prompt."""


_PARTICULARS = {
    "mllama": _Particulars(
        CrossAttended, ("cross_attention_mask",), batching=Batching("cross-attention")
    ),
    "paligemma": _Particulars(answer={"token_type_ids": 1}),
    "blip": _Particulars(asks_with_suffix=True),
}
REFUSED = {
    "diffusion_gemma": "denoises whole blocks of text, so it takes no next-token labels",
    "evolla": "reads proteins, which no record holds",
    "pi0": "predicts a robot's actions, not text",
    "pi05": "predicts a robot's actions, not text",
    "shieldgemma2": "scores an image for fixed policies; encode for the Gemma 3 within it",
    "udop": "needs the box of each word on the page",
    "kyutai_speech_to_text": "needs a token for each frame of sound",
    "voxtral_realtime": "needs a token for each frame of sound",
    **dict.fromkeys(
        ["canary", "cohere_asr", "cohere_asr_v2", "seamless_m4t", "seamless_m4t_v2"],
        "needs languages at the start of its decoder, which mmprep writes only for Whisper",
    ),
    "cpmant": "attends to later tokens and to padding",
    "kolibri1_1": "mixes packed documents, and gives other logits for a row padded on the right",
    "prophetnet": "gives logits that change with the length of a row",
    **dict.fromkeys(["dia", "pop2piano", "vibevoice"], "writes sound or music, not text"),
}
"""Their processors would answer, but what mmprep stores would not train them."""


def generic_family(checkpoint: Checkpoint, settings: ModelSettings, name: str) -> Family:
    from mmprep.models.generic.arguments import likely_budgets, processor_arguments
    from mmprep.models.generic.exchange import fixed_prompt, learn_exchange
    from mmprep.models.generic.learn import Learner
    from mmprep.models.generic.processor import GROUPS, Processor, Unsupported, component
    from mmprep.models.generic.together import together

    config, wrapped = checkpoint.config, checkpoint.processor
    particulars = _PARTICULARS.get(config.model_type, _Particulars())
    arguments = processor_arguments(settings.processor_arg, wrapped)
    processor = Processor(pickle.dumps((wrapped, config)), arguments)
    learner = Learner(processor, config, particulars.layout, particulars.derived)
    configs = config, getattr(config, "text_config", None)
    encoder_decoder = any(getattr(c, "is_encoder_decoder", False) for c in configs)
    templated = wrapped.chat_template or checkpoint.tokenizer.chat_template
    templated = templated and not any(fixed_prompt(wrapped, kind) for kind in GROUPS)
    chats = templated or settings.template not in (None, "auto")
    chats = chats and not (encoder_decoder or particulars.answer)

    exchange, refusals = None, {}
    for kind in (kind for kind in GROUPS if component(wrapped, kind)):
        try:
            _choose_nesting(learner, kind)
            if chats:
                learner.learn(kind)
            elif not exchange:
                exchange, learner.parts[kind] = learn_exchange(learner, kind, encoder_decoder)
        except Unsupported as why:
            refusals[kind] = f"its processor {why}"
    if not learner.parts:
        causes = "; ".join(f"for {kind}, {why}" for kind, why in refusals.items())
        raise SettingsError(
            f"--model {name} ({config.model_type}) cannot be encoded exactly: "
            f"{causes or 'its processor takes no images, video or sound'}. "
            "Mend any --processor-arg or --template, compose it with --vision-tower, "
            "or write a family for it"
        )
    parts, mrope = (learner.parts, False) if exchange else learner.finished()
    batching = particulars.batching
    if encoder_decoder or mrope is None:
        batching = ENCODER_DECODER if encoder_decoder else Batching("positions")
    if learner.alone:
        batching = structs.replace(
            batching or batching_for(config), alone=tuple(sorted(learner.alone))
        )
    arrays = [
        structs.replace(array, padding=particulars.answer.get(array.name, array.padding))
        for array in learner.arrays.values()
    ]
    if exchange and particulars.asks_with_suffix:
        exchange = replace(exchange, prompt_end=exchange.text_suffix)
    budgets = ", ".join(likely_budgets(wrapped))
    return replace(
        GENERIC,
        media=lambda _: dict(parts),
        mrope=bool(mrope),
        token_arrays={array: partial(_filled, array.padding) for array in arrays},
        batching=lambda _: batching,
        affixes=learner.affixes,
        exchange=(lambda *_: exchange) if exchange else None,
        together=together,
        refused=refusals,
        budget_advice=f"--processor-arg NAME=VALUE{f', for {budgets}' if budgets else ''}",
    )


def _choose_nesting(learner: "Learner", kind: str) -> None:
    """Without a text, a processor that needs one fails either way, and keeps the usual form."""
    from mmprep.models.generic.processor import Unsupported

    if kind != "image":
        return
    item = learner.trials(kind)[2]
    for nested in (True, False):
        with suppress(Unsupported):
            learner.processor.changed(nested=nested)([], [[item]])
            learner.processor = learner.processor.changed(nested=nested)
            return


def _filled(value: int | None, ids: NDArray[Any], *_: Sequence[Any]) -> NDArray[Any]:
    """As for text. Each item's `token_values` then go over it."""
    return np.full(len(ids), value)


def _export(info: ModelInfo, settings: ModelSettings, processor: Any) -> Iterator[str]:
    """A default of the processor's class would win over what is saved."""
    from mmprep.models.generic.arguments import processor_arguments
    from mmprep.models.generic.processor import GROUPS, component

    arguments, obeyed = processor_arguments(settings.processor_arg, processor), True
    for kind, group in GROUPS.items():
        for name, value in arguments.get(group, {}).items():
            part = component(processor, kind)
            obeyed &= getattr(processor, group, {}).get(name, value) == value
            if name in ("min_pixels", "max_pixels") and "longest_edge" in dict(part.size or {}):
                edge = "shortest_edge" if name == "min_pixels" else "longest_edge"
                set_options(part, {"size": {**dict(part.size), edge: value}})
            set_options(part, {name: value})
    if obeyed:
        yield "processor_arg"


def _reference(media: dict[str, Any]) -> dict[str, Any]:
    """As `apply_chat_template` gives them."""
    return media | {"images": [media["images"]]} if media.get("images", [])[1:] else media


GENERIC = Family(
    "generic",
    export=_export,
    check=lambda *_: (),
    reference=_reference,
    settings=("processor_arg",),
)
