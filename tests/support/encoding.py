"""Encoding single samples in this process, without the stages."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import tokenizers
import torch

from mmprep.chat.spans import find_framing
from mmprep.encode.sample import encode_sample
from mmprep.errors import BadSample
from mmprep.format.layouts import DeviceMedia
from mmprep.models.load import load_model
from mmprep.models.settings import ModelSettings
from mmprep.sample import Sample, Text, Turn
from mmprep.stream.media import expand_all


def load(path, **settings):
    model = load_model(str(path), ModelSettings(**settings))
    model.settings.refuse(model.inapplicable)
    return model


def with_template(model, source):
    template = replace(model.chat.template, source=source)
    framing = find_framing(template, model.tokenizer.controls.values())
    return replace(model, chat=replace(model.chat, template=template, framing=framing))


def with_settings(model, **changes):
    """For those settings that loading does not look at."""
    return replace(model, settings=model.settings.replace(**changes))


def turn(role, content, **fields):
    parts = [content] if isinstance(content, str) else content
    return Turn(role, [Text(part) if isinstance(part, str) else part for part in parts], **fields)


def sample(*turns, **fields):
    """Each is a `Turn`, or else the content of a user's and an assistant's turn by turns."""
    messages = [
        t if isinstance(t, Turn) else turn(("user", "assistant")[i % 2], t)
        for i, t in enumerate(turns)
    ]
    return Sample("0", "test", 1, messages, **fields)


def array(fresh):
    return np.frombuffer(fresh.data, fresh.member.dtype).reshape(fresh.member.shape).copy()


def ids_and_targets(encoded):
    ids, labels = encoded.tokens["input_ids"], encoded.tokens["labels"]
    return ids.tolist(), labels[labels != -100].tolist()


def run(item, model, seed=0):
    """Ids, the ids that are targets, `meta.json` and the notes."""
    notes = set()
    (encoded,) = encode_sample(item, model, notes, seed)
    return *ids_and_targets(encoded), encoded.meta, notes


def shown(item, model, seed=0):
    """The text, with targets «in guillemets» and each run of a placeholder as TOKEN*LENGTH."""
    backend = tokenizers.Tokenizer.from_str(model.tokenizer.definition)
    fillers = {layout.token_id for layout in model.info.media.values()}

    def text(ids):
        for filler, run in groupby(ids, lambda i: i if i in fillers else None):
            run = list(run)
            if filler is None:
                yield backend.decode(run, skip_special_tokens=False)
            else:
                yield f"{f'<{filler}>' if filler < 0 else backend.id_to_token(filler)}*{len(run)}"

    documents = []
    for encoded in encode_sample(item, model, set(), seed):
        pairs = zip(*(encoded.tokens[n].tolist() for n in ("input_ids", "labels")), strict=True)
        runs = [(key, [i for i, _ in run]) for key, run in groupby(pairs, lambda p: p[1] != -100)]
        pieces = [("«{}»" if key else "{}").format("".join(text(ids))) for key, ids in runs]
        documents.append("".join(pieces))
    return " | ".join(documents)


def media_inputs(item, model, seed=0):
    """What the collator makes of the sample's media."""
    (encoded,) = encode_sample(item, model, set(), seed)
    stored = {fresh.member.file: torch.from_numpy(array(fresh)) for fresh in encoded.tensors}
    items = [
        DeviceMedia(entry, {name: stored[member.file] for name, member in entry.members.items()})
        for entry in encoded.meta.media
    ]
    return expand_all(model.info.media, items, torch.float32)


def refusal(item, model):
    with pytest.raises(BadSample) as caught:
        encode_sample(item, model, set())
    return f"{caught.value.reason}: {caught.value.message}"


def reason(item, model):
    return refusal(item, model).partition(":")[0]
