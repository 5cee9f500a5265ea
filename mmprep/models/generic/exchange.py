"""Models without a chat: the processor gets one item and a question, and the answer follows."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from mmprep.chat.segments import Placeholder
from mmprep.errors import BadSample
from mmprep.format.layouts.base import NO_PLACEHOLDER
from mmprep.format.layouts.processed import Processed, ProcessedSound
from mmprep.media.source import name_of
from mmprep.models.exchange import Exchange, Question
from mmprep.models.generic.blocks import Dialogue, Replacement
from mmprep.models.generic.decoding import frames_for
from mmprep.models.generic.layout import Outputs, dummy_tensors, unpadded, values_key
from mmprep.models.generic.learn import Learner
from mmprep.models.generic.part import ProcessedPart, refused
from mmprep.models.generic.processor import Decoded, Processor, Unsupported
from mmprep.models.generic.text import placeholder_token
from mmprep.models.parts.base import Context, MediaPart
from mmprep.models.parts.frames import Frames
from mmprep.models.pretrained import affixes_of
from mmprep.sample import Media


@dataclass(frozen=True, kw_only=True)
class ProcessorExchange(Exchange):
    written: str = ""
    """Before the question, if the processor does not add the placeholder itself."""
    takes_text: bool = True
    takes_question: bool = True
    text_suffix: tuple[int, ...] = ()
    """What the tokenizer ends any text with. A decoder's prompt must not end so."""

    def outputs(self, processor: Processor, question: str, items: list[Decoded]) -> Outputs:
        texts = [self.written + question] * len(items) if self.takes_text else []
        return processor(texts, [[item] for item in items])

    def ask(
        self,
        part: MediaPart,
        media: Media,
        question: str,
        fields: Mapping[str, Any],
        context: Context,
    ) -> Question:
        assert isinstance(part, ProcessedPart)
        if question and not (self.takes_text and self.takes_question):
            raise BadSample("template", "this model takes no question; give only a caption")
        if not self.takes_question:
            context.notes.add("answer as the record has it; the template shows no form for one")
        decoded, facts = part.decode(media, context)
        try:
            if part.is_cut(decoded):
                raise Unsupported("cuts the sound short, though the text is for all of it")
            outputs = self.outputs(part.dialogue.processor, question, [decoded])
            ids = outputs["input_ids"][0].tolist() if "input_ids" in outputs else []
            tokens = ids.count(part.layout.token_id)
            block = Replacement("", [tokens] if tokens else [], None, {})
            encoded = part.encoded(decoded, block, part.dialogue.media_of(outputs), facts)
        except Unsupported as why:
            raise refused(name_of(media), why) from None
        if self.text_suffix and tuple(ids[-len(self.text_suffix) :]) == self.text_suffix:
            ids = ids[: -len(self.text_suffix)]
        arrays = {
            name: outputs[name][0, : len(ids)].long().numpy() for name in part.dialogue.arrays
        }
        return Question(ids, encoded, arrays, self.start)


def learn_exchange(
    learner: Learner, kind: str, encoder_decoder: bool
) -> tuple[ProcessorExchange, ProcessedPart]:
    processor, config = learner.processor, learner.config
    first, second, least = learner.trials(kind)
    frames = None
    if kind == "video":  # One question has one video, so a batch stacks them.
        frames = Frames(replace(frames_for(processor).rule, max_frames=4), exact=True)
        second = second._replace(values=second.values[:4])
    tokenizer = processor.wrapped.tokenizer
    exchange, filler = _way_of_asking(learner, first, _ends(tokenizer, config, encoder_decoder))
    short, long = (exchange.outputs(processor, text, [first]) for text in ("a", "a b c d"))
    if "decoder_input_ids" in short:
        raise Unsupported("writes a prompt for the decoder, which mmprep does not know how to fill")
    ids = short["input_ids"][0].tolist() if "input_ids" in short else []
    arrays = {}
    if ids:
        text_at = next(
            n for n, i in enumerate(ids) if i != long["input_ids"][0, n] or n + 1 == len(ids)
        )
        arrays = learner.token_arrays(long, short, text_at)
    question = (exchange.written + "a") * exchange.takes_text
    dialogue = Dialogue(processor, {}, {}, tuple(arrays), frozenset(["labels"]), question=question)
    for name, values in dialogue.media_of(short).items():
        if (
            ids
            and isinstance(values, Tensor)
            and values.ndim > 2
            and values.shape != long[name].shape
        ):
            raise Unsupported(
                f"gives {name} for each token, which mmprep cannot extend to an answer"
            )

    other, both = dialogue.in_rows(second), dialogue.in_rows(first, second)
    alone = [dialogue.media_of(short), other]
    arguments, unneeded = learner.arguments(kind, alone, both, lambda: both)
    dialogue = replace(dialogue, unneeded=dialogue.unneeded | unneeded)
    plain = replace(dialogue, processor=processor.changed(arguments={}))
    dummy = dummy_tensors(plain.in_rows(least), arguments)
    layout_type = ProcessedSound if kind == "audio" else Processed
    layout = layout_type(filler, values_key(dummy), arguments, dummy, {})
    # Those that follow the question, such as a Q-Former's ids, are padded as any text is.
    shapes = unpadded(alone, arguments)
    shapes = {
        n: shape for n, shape in shapes.items() if n not in short or short[n].shape == long[n].shape
    }
    token = "" if filler == NO_PLACEHOLDER else str(tokenizer.convert_ids_to_tokens(filler))
    part = ProcessedPart(
        Placeholder(token), layout, kind=kind, dialogue=dialogue, frames=frames, unpadded=shapes
    )
    learner.arrays, learner.unneeded = arrays, unneeded
    return exchange, part.with_fixed_frames()


def _ends(tokenizer: Any, config: Any, encoder_decoder: bool) -> ProcessorExchange:
    """What goes around an answer."""
    affixes = affixes_of(tokenizer)
    end = affixes.suffix or (tokenizer.eos_token_id,)
    if None in end:
        raise Unsupported("has a tokenizer with no token to end an answer")
    if not encoder_decoder:
        return ProcessorExchange(end=end, text_suffix=affixes.suffix)
    inner = [getattr(config, name, None) for name in ("text_config", "decoder")]
    firsts = (
        getattr(owner, name, None)
        for name in ("decoder_start_token_id", "bos_token_id")
        for owner in (config, *inner)
    )
    if (first := next((n for n in firsts if isinstance(n, int)), None)) is None:
        raise Unsupported("is for a model whose config has no decoder_start_token_id")
    prefix = affixes.prefix[affixes.prefix[:1] == (first,) :]
    return ProcessorExchange(start=(first, *prefix), end=end)


def _way_of_asking(
    learner: Learner, item: Decoded, exchange: ProcessorExchange
) -> tuple[ProcessorExchange, int]:
    """Also gives the id of the placeholder that the model fills."""
    processor, config = learner.processor, learner.config
    token = placeholder_token(processor.wrapped, item.kind)
    prompt = fixed_prompt(processor.wrapped, item.kind)
    named = (getattr(config, f"{name}_token_id", None) for name in (item.kind, "image"))
    filler = next((number for number in named if isinstance(number, int)), None)
    if filler is None and token:
        filler = processor.wrapped.tokenizer.convert_tokens_to_ids(token)
    if exchange.start and filler is None:
        with suppress(Unsupported):
            # Such a processor takes any text as the decoder's. One that draws it into the picture
            # fails without.
            processor([], [[item]])
            return replace(exchange, takes_text=False), NO_PLACEHOLDER
    why = Unsupported(f"writes no placeholder for the {item.kind}")
    for written in [prompt] if prompt else dict.fromkeys(["", token]):
        asking = replace(exchange, written=written, takes_question=not prompt)
        try:
            ids = asking.outputs(processor, "a", [item]).get("input_ids", np.zeros((1, 0)))
        except Unsupported as error:
            why = error
            continue
        if filler is None or filler in ids[0].tolist():
            return asking, NO_PLACEHOLDER if filler is None else filler
    raise why


def fixed_prompt(processor: Any, kind: str) -> str:
    """What a template writes that has no place for an answer, such as one for transcribing."""
    asking = [{"role": "user", "content": [{"type": kind}]}]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "The answer."}]}
    with suppress(Exception):  # There may be none, and it is a program of the checkpoint's.
        if "The answer." not in processor.apply_chat_template([*asking, answer]):
            return str(processor.apply_chat_template(asking, add_generation_prompt=True))
    return ""
