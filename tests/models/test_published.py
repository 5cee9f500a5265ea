"""Published configs, processors and templates, without weights."""

import inspect

import pytest
import transformers as tf

from mmprep import Collator, PackedDataset
from mmprep.errors import SettingsError
from mmprep.models.generic.processor import model_class
from mmprep.models.isolation import thinker_of
from tests.support.encoding import load, sample, shown
from tests.support.media import write_image, write_sound, write_video
from tests.support.pipeline import chat, pack, rejects
from tests.support.published import PUBLISHED, completed, needs_published
from tests.support.sweep import Sweep, assert_same, verified

pytestmark = [needs_published, pytest.mark.long]

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "zoom",
            "description": "Looks closer.",
            "parameters": {
                "type": "object",
                "properties": {"by": {"type": "integer", "description": "How much."}},
            },
        },
    }
]
# What each one's templates have a place for.
FOLDERS = {
    "GLM-4.1V-9B-Thinking": ("generic", ""),
    "Llama-3.2-11B-Vision-Instruct": ("generic", "tools"),
    "MiniCPM-V-4.6": ("generic", "tools reasoning"),
    "Qwen2-Audio-7B-Instruct": ("qwen2-audio", ""),
    "Qwen2-VL-2B-Instruct-AWQ": ("qwen2-vl", ""),
    "Qwen2.5-Omni-7B-AWQ": ("qwen2.5-omni", ""),
    "Qwen2.5-VL-3B-Instruct": ("qwen2.5-vl", "tools"),
    "Qwen3-VL-4B-Instruct": ("qwen3-vl", "tools"),
    "Qwen3.5-0.8B": ("qwen3-vl", "tools reasoning"),
    "gemma-3-4b-it": ("gemma3", ""),
    "gemma-4-E2B-it": ("gemma4", "tools"),  # It keeps reasoning only before a tool call.
    "llava-1.5-7b-hf": ("llava", ""),
}


def records_for(kinds, folder):
    said = {
        "text": chat("Hello?", "Hello.", "Again?", "Hello,\n\nagain."),
        "reasoning": chat("Why?", "Because."),
        "tools": chat("Closer?", "", tools=TOOLS),
    }
    said["system"] = chat("Who?", "Me.")
    said["system"]["messages"].insert(
        0, {"role": "system", "content": [{"type": "text", "text": "Be brief?"}]}
    )
    said["reasoning"]["messages"][1]["reasoning_content"] = "Let me think."
    call = {"type": "function", "function": {"name": "zoom", "arguments": {"by": 2}}}
    said["tools"]["messages"][1:] = [
        *[
            {"role": "assistant", "content": [], "tool_calls": [call]},
            {"role": "tool", "content": [{"type": "text", "text": "Done."}]},
        ]
        * 2,
        {"role": "assistant", "content": [{"type": "text", "text": "Closer."}]},
    ]
    if "image" in kinds:
        wide, tall = write_image(folder / "a.jpg", 333, 120), write_image(folder / "b.png", 70, 301)
        said["image"] = chat([("image", wide), "Colour?"], "Red.")
        said["images"] = chat([("image", tall), "\nand ", ("image", wide), "?"], "Alike.")
    if "video" in kinds:
        said["video"] = chat(
            [("video", write_video(folder / "a.mp4", 32, 16)), "What?"], "A stripe."
        )
    if "audio" in kinds:
        said["audio"] = chat([("audio", write_sound(folder / "a.wav", 1.7)), "What?"], "A tone.")
    return [{**record, "id": name} for name, record in said.items()]


def test_every_folder_is_covered():
    others = {"InternVL3-2B-remote-code", "Qwen3-ASR", "qwen2-vocabulary"}
    assert {path.name for path in PUBLISHED.iterdir() if path.is_dir()} == {*FOLDERS, *others}


@pytest.mark.parametrize("name", FOLDERS)
def test_ids_targets_and_tensors_are_the_processors(name, tmp_path):
    path, (family, places) = completed(name, tmp_path), FOLDERS[name]
    sweep = Sweep(path, None, tmp_path, lambda loaded: records_for(loaded.media, tmp_path))
    assert (sweep.info.family, sweep.loaded.refused) == (family, {})
    lacking = {reject["id"]: reject["message"] for reject in rejects(sweep.folder)}
    assert lacking.keys() == {"tools", "reasoning"} - {*places.split()}, lacking
    assert all("has no place for" in message for message in lacking.values())

    pack(sweep.folder, tmp_path / "rows", seq_len=sweep.seq_len, layout="rows")
    dataset, config = PackedDataset(tmp_path / "rows"), tf.AutoConfig.from_pretrained(path)
    taken = inspect.signature(model_class(thinker_of(config)).forward)
    collate = Collator(dataset, trainer="padded")
    for one in (dataset[number] for number in range(len(dataset))):
        batch, key = collate(one), one.record.meta.documents[0].id
        messages, options = sweep.messages[key], {"tools": TOOLS} if key == "tools" else {}
        if key == "tools" and family == "qwen2.5-vl":  # Only its tokenizer's template has them.
            options["chat_template"] = sweep.oracle.tokenizer.chat_template
        options["strings"] = name != "llava-1.5-7b-hf"
        for output, theirs in sweep.oracle.inputs(messages, sweep.items[key], **options).items():
            assert_same(output, batch, theirs, sweep.info, taken.parameters)
        said = sweep.oracle.tokenizer.decode(batch["labels"][batch["labels"] != -100])
        assert "?" not in said and "Done" not in said and said.count("zoom") == 2 * (key == "tools")
        wanted = {"tools": ["zoom", "Closer."], "reasoning": ["Let me think.", "Because."]}
        answers = [
            m["content"][0]["text"] for m in messages if m["role"] == "assistant" and m["content"]
        ]
        assert all(text in said for text in wanted.get(key, answers)), said
    assert "0 differ" in verified(tmp_path / "rows")


def test_a_checkpoint_with_code_of_its_own_is_shown_a_way_that_works(tmp_path):
    path = completed("InternVL3-2B-remote-code", tmp_path)
    with pytest.raises(SettingsError, match=r"ends in -hf.*mindspeed-internvl") as caught:
        load(path)
    assert "trust_remote_code" not in str(caught.value)
    assert shown(sample("q", "a"), load(path, preset="mindspeed-internvl")).count("«") == 1


def test_a_template_that_writes_no_answers_gives_the_prompt(tmp_path):
    path, sound = completed("Qwen3-ASR", tmp_path), write_sound(tmp_path / "a.wav", 1.7)
    said = "language English<asr_text>Hello."
    sweep = Sweep(path, None, tmp_path, lambda _: [chat([("audio", sound)], said, id="0")])
    pack(sweep.folder, tmp_path / "rows", seq_len=sweep.seq_len, layout="rows")
    batch = Collator(PackedDataset(tmp_path / "rows"), trainer="padded")(
        PackedDataset(tmp_path / "rows")[0]
    )
    text = sweep.oracle.tokenizer.decode(batch["input_ids"][0]).replace("<|audio_pad|>", "")
    prompt = (
        "<|im_start|>system\n<|im_end|>\n<|im_start|>user\n<|audio_start|><|audio_end|><|im_end|>\n"
    )
    assert text == f"{prompt}<|im_start|>assistant\n{said}<|im_end|>"
    assert "0 differ" in verified(tmp_path / "rows")
