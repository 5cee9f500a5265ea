"""Saving the transformers processor that prepares a model's inputs as its data was encoded."""

import io
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers
from PIL import Image as Pillow

from mmprep import storage
from mmprep.encode.sample import encode_sample
from mmprep.errors import BadSample, SettingsError, cause_of
from mmprep.export.processor import configure
from mmprep.export.settings import encoded_with
from mmprep.format.meta import first_difference
from mmprep.format.model import ModelInfo
from mmprep.media.source import HeldImage
from mmprep.models.load import load_with_checkpoint
from mmprep.models.model import Model
from mmprep.sample import Part, Sample, Text, Turn

_MUST_HOLD = {
    "family": "model family",
    "tokenizer": "tokenizer",
    "added_tokens": "added tokens",
    "template": "chat template",
    "media": "tensor layout",
    "token_arrays": "per-token arrays",
    "processor": "media settings",
}
_OLDER_FILES = {
    *("preprocessor_config.json", "video_preprocessor_config.json", "chat_template.json"),
    *("added_tokens.json", "special_tokens_map.json"),
}
"""Where earlier versions of transformers kept the same settings. It still reads them."""


def export_processor(
    folder: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    source: str | None = None,
    model: str | None = None,
    overwrite: bool = False,
) -> list[str]:
    """For shards or an encoded folder. Gives a warning for each thing that it cannot reproduce.

    `source` chooses a dataset of a mixture, and `model` is the checkpoint if that has moved.
    """
    info, settings = encoded_with(os.fspath(folder), source)
    name, output = model or info.name, storage.absolute(os.fspath(output))
    if os.path.realpath(output) == os.path.realpath(name):
        raise SettingsError(f"{output} is the checkpoint that was encoded for; give another -o")
    loaded, checkpoint = load_with_checkpoint(name, settings)
    _require_unchanged(info, loaded.info)
    warnings = configure(loaded, checkpoint)
    with tempfile.TemporaryDirectory() as draft:
        (checkpoint.processor or checkpoint.tokenizer).save_pretrained(draft)
        loader = transformers.AutoProcessor if checkpoint.processor else transformers.AutoTokenizer
        if problem := _trial(loaded, loader.from_pretrained(draft)):
            warnings.append(problem)
        _publish(draft, output, overwrite)
    return warnings


def _require_unchanged(then: ModelInfo, now: ModelInfo) -> None:
    for field, what in _MUST_HOLD.items():
        if getattr(then, field) != getattr(now, field) and not (field == "media" and then.features):
            raise SettingsError(
                f"{now.name} no longer has the {what} that the data was encoded with; give that "
                "checkpoint as --model, restore any --template file, or encode again"
            )


def _trial(model: Model, processor: Any) -> str | None:
    """How the saved processor's ids differ from ours for a short conversation, if they do."""
    if model.exchange:
        return None  # Its processor has made the prompts.
    question, answer = "What is this?", "A picture."
    ours: list[Part] = [Text(question)]
    theirs: Any = [{"type": "text", "text": question}]
    if "image" in model.media and not model.settings.image_as_video:
        (image := Pillow.new("RGB", (640, 480))).save(file := io.BytesIO(), "BMP")
        ours.insert(0, HeldImage("trial", data=file.getvalue()))
        theirs.insert(0, {"type": "image", "image": image})
    turns = [Turn("user", ours), Turn("assistant", [Text(answer)])]
    try:
        (encoded,) = encode_sample(Sample("", "", 1, turns), model, set())
    except BadSample:
        return None  # The data holds only documents.
    fillers: Mapping[int, int] = {
        part.layout.token_id: processor.tokenizer.convert_tokens_to_ids(part.placeholder.filler)
        for part in model.media.values()
    }
    expected = [fillers.get(n, n) for n in encoded.tokens["input_ids"].tolist()]
    said: Any = [{"type": "text", "text": answer}]
    template = model.chat and model.chat.template
    if not model.media and getattr(template, "content", "") != "one part":
        theirs, said = question, answer
    elif getattr(template, "strings", False):
        said = answer
    messages = [{"role": "user", "content": theirs}, {"role": "assistant", "content": said}]
    try:
        inputs = processor.apply_chat_template([messages], tokenize=True, return_dict=True)
    except Exception as error:  # It is the checkpoint's program, and can raise anything.
        return f"the processor fails on a trial conversation ({cause_of(error)})"
    ids = np.ravel(inputs["input_ids"]).tolist()
    if ids == expected:
        return None
    at = first_difference(ids, expected)
    return (
        f"for a trial conversation the processor's ids differ from encode's at token {at}: "
        f"{ids[at : at + 5]} of {len(ids)}, against {expected[at : at + 5]} of {len(expected)}"
    )


def _publish(draft: str, output: str, overwrite: bool) -> None:
    """Beside whatever else the folder holds, such as the model's weights."""
    names = [
        os.path.relpath(os.path.join(d, n), draft) for d, _, files in os.walk(draft) for n in files
    ]
    if storage.file_size(output) is not None:
        raise SettingsError(f"{output} is a file; give -o a folder")
    present = sorted(n for n in {*names, *_OLDER_FILES} if storage.exists(storage.join(output, n)))
    if present and not overwrite:
        raise SettingsError(
            f"{output} already has {present[0]}; add --overwrite to replace its processor"
        )
    for name in names:
        if storage.is_remote(output):
            storage.move(os.path.join(draft, name), storage.join(output, name))
        else:  # The draft may lie on another disk.
            with storage.Writer(storage.join(output, name)) as file:
                file.write(storage.read(os.path.join(draft, name)))
    for name in set(present) - set(names):
        storage.remove(storage.join(output, name))
