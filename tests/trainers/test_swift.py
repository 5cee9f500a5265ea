"""`swift sft` on packs against `swift sft` on the raw records. `make swift` runs this."""

import json
import os
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForImageTextToText

from mmprep import PackedDataset
from tests.support.media import write_image
from tests.support.pipeline import write_jsonl
from tests.support.processes import EXAMPLES, python
from tests.support.ranks import errors

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not find_spec("swift"), reason="it needs ms-swift; run `make swift`"),
]

ONE_STEP = """--model_type qwen2_5_vl --use_hf true --check_model false --report_to none
--use_cpu true --torch_dtype float32 --bf16 false --fp16 false --attn_impl sdpa --tuner_type full
--freeze_vit false --freeze_aligner false --optim sgd --learning_rate 1 --lr_scheduler_type constant
--weight_decay 0 --max_grad_norm 0 --max_steps 1 --logging_steps 1 --add_version false"""

REFERENCE = """
from swift.template.templates.qwen import Qwen2VLTemplate as Qwen

Qwen.image_token_id = {}  # It has the published vocabulary's id written in.
encode = Qwen._encode


def with_weighted_end(self, inputs):
    encoded = encode(self, inputs)
    if scales := encoded.get("loss_scale"):  # It leaves the end marker and its newline at 1.
        scales[-2:] = [scales[-3]] * 2
    return encoded


Qwen._encode = with_weighted_end
"""


def records(folder, scale):
    """Their images need no resizing, which ms-swift does with another filter."""
    for i in range(5):
        sizes = [(56 + 28 * n, 56 + 28 * (i % 2)) for n in range((i + 1) % 3)]
        images = [str(write_image(folder / f"{i}-{w}.png", w, h, seed=i)) for w, h in sizes]
        messages = [
            {"role": "user", "content": "<image>" * len(images) + f"Question {i}?"},
            {"role": "assistant", "content": "word " * (3 * i % 7) + "end"},
        ]
        messages[-1] |= {"loss_scale": scale} if scale and i % 2 else {}
        yield {"messages": messages, "images": images}


def prepare(folder, raw, model):
    """In mmprep's own environment, as users must. Gives the number of packs."""
    samples, encoded, shards = (folder / name for name in ("samples", "encoded", "shards"))
    for line in (
        ["ingest", write_jsonl(folder / "data.jsonl", raw), "-o", samples],
        ["encode", samples, "-o", encoded, "--model", model, "--targets", "with-newline"],
        ["pack", encoded, "-o", shards, "--seq-len", 100],
    ):
        python("-m", "mmprep", *line, program=os.environ["PREPARING_PYTHON"])
    return len(PackedDataset(shards))


def one_step(model, folder, *flags):
    """Its loss and gradients. With plain SGD at a rate of 1, those are what the weights lose."""
    arguments = "--model", model.path, "--output_dir", folder, *ONE_STEP.split(), *flags
    python("-m", "swift.cli.sft", *arguments)
    after = AutoModelForImageTextToText.from_pretrained(folder / "checkpoint-1")
    state = json.loads((folder / "checkpoint-1" / "trainer_state.json").read_text())
    with torch.no_grad():
        weights = zip(model.model.parameters(), after.parameters(), strict=True)
        return state["log_history"][0]["loss"], [old - new for old, new in weights]


@pytest.mark.parametrize("scale", [None, 0.25])
def test_a_step_on_packs_equals_one_on_the_records(scale, standin, tmp_path, monkeypatch):
    own, raw = standin("qwen2_5_vl"), list(records(tmp_path, scale))
    packs = prepare(tmp_path, raw, own.path)
    assert 1 < packs < len(raw)
    monkeypatch.setenv("SHARDS", str(tmp_path / "shards"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    ours = one_step(
        own,
        tmp_path / "ours",
        *("--external_plugins", EXAMPLES / "swift_plugin.py", "--template", "mmprep"),
        *("--dataset", "shards", "--gradient_accumulation_steps", packs),
    )
    (tmp_path / "reference.py").write_text(REFERENCE.format(own.model.config.image_token_id))
    theirs = one_step(
        own,
        tmp_path / "theirs",
        *("--external_plugins", tmp_path / "reference.py", "--template", "qwen2_5_vl"),
        *("--dataset", write_jsonl(tmp_path / "raw.jsonl", raw), "--strict", "true"),
        *("--per_device_train_batch_size", len(raw), "--gradient_accumulation_steps", 1),
        *["--is_binary_loss_scale", "false"] * bool(scale),
    )
    found = errors(*ours, theirs)
    assert found["loss"] < 1e-5
    assert found["gradient"] < 1e-3
