"""The recipes in recipes/, each on a little data that is laid out as its header says."""

import base64
import json
import pickle
import re
import subprocess

import jsonschema
import pytest
import yaml

from mmprep import Collator, PackedDataset
from mmprep.recipe.schema import recipe_schema
from tests.support.checkpoints import byte_tokenizer
from tests.support.media import write_image, write_sound, write_video
from tests.support.pipeline import ROOT, write_jsonl
from tests.support.recipes import run_here


def at(folder, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def talk(prompt, **fields):
    turns = [{"from": "human", "value": prompt}, {"from": "gpt", "value": "An answer."}]
    return {**fields, "conversations": turns}


def with_image(root, name):
    write_image(at(root, name))
    return talk("<image>\nWhat is this?", image=name)


def with_video(root, name):
    write_video(at(root, name), frames=30)
    return talk("<image>\nWhat happens?", video=name)


def dump(folder, name, records):
    at(folder, name).write_text(json.dumps(records))


def llava(data):
    images = [with_image(data, name) for name in ("coco/train2017/1.jpg", "vg/VG_100K_2/2.jpg")]
    dump(data, "llava_v1_5_mix665k.json", [*images, talk("Hello?", model="")])
    return [3], {"pixel_values": (2, 3, 56, 56)}


def vila(data):
    record = with_image(data / "ShareGPT4V/data", "sam/images/1.jpg")
    dump(data, "ShareGPT4V/share-captioner_coco_lcs_sam_1246k_1107.json", [record])
    with open(write_image(data / "square.jpg", 40, 40), "rb") as file:
        image = base64.b64encode(file.read()).decode()
    shown = [{"image_base64": image, "matched_text_index": i} for i in range(7)]
    page = {"text_list": [f"Sentence {i}." for i in range(7)], "image_info": shown}
    for name, record in (
        ("mmc4-core/pkl-core/docs_shard_0_v2", page),
        ("coyo-700m/pkl02-split/0000", {"text": "A cat.", "image": image}),
    ):
        at(data, f"{name}.pkl").write_bytes(pickle.dumps([record]))
        at(data, f"{name}.count").write_text("1")
    # Six of the page's images, a caption's, and 4 x 3 tiles with their thumbnail.
    return [1, 1, 1], {"pixel_values": (6 + 1 + 13, 3, 448, 448)}


def longvu(data):
    dump(data, "train_video_data.json", [with_video(data, "ssv2/1.mp4")])
    return [1], {"pixel_values": (3, 3, 384, 384), "pixel_values_2": (3, 3, 378, 378)}


def qwen(data):
    images, videos = data / "Cambrian-10M", data / "LLaVA-Video-178K/0_30_s_academic_v0_1"
    records = [with_image(images, "coco/train2017/1.jpg"), talk("Hello?")]
    write_jsonl(at(images, "jsons/Cambrian737k.jsonl"), records)
    record = with_video(videos, "academic_source/Charades/A.mp4")
    for kind in ("cap", "oe_v0_1_qa"):
        dump(videos, f"0_30_s_academic_v0_1_{kind}_processed.json", [record])
    return [2, 2], {"image_grid_thw": (1, 3), "video_grid_thw": (2, 3)}


def internvl(data):
    roots = {
        "sharegpt4v_instruct_gpt4-vision_cap100k": "",
        "sharegpt4v_mix665k_cap23k_coco-ap9k_lcs3k_sam9k_div2k": "",
        "llava_instruct_150k_zh": "coco",
        "dvqa_train_200k": "dvqa",
        "chartqa_train_18k": "chartqa",
        "ai2d_train_12k": "ai2d",
        "docvqa_train_10k": "docvqa",
        "geoqa+": "geoqa+",
        "synthdog_en": "synthdog-en",
    }
    for number, (name, root) in enumerate(roots.items()):
        record = with_image(data / "data" / root, f"images/{number}.png")
        write_jsonl(at(data, f"opensource/{name}.jsonl"), [record])
    return [1] * 9, {"pixel_values": (9 * 13, 3, 56, 56)}


def nemo(data):
    write_image(at(data, "images/1.jpg"), 56, 56)
    write_video(at(data, "videos/1.mp4"), frames=10)
    turns = [
        {"role": "user", "content": "<image>\n<video>?"},
        {"role": "assistant", "content": "A"},
    ]
    dump(data, "train.json", [{"messages": turns, "images": ["1.jpg"], "videos": ["1.mp4"]}])
    return [1], {"pixel_values": (16, 1176), "video_grid_thw": (1, 3)}


def mindspeed(data):
    record = with_image(data / "data/ai2d", "images/1.png")
    write_jsonl(at(data, "opensource/ai2d_train_12k.jsonl"), [record])
    return [1], {"pixel_values": (13, 3, 448, 448), "image_flags": (13,)}


def flamingo(data):
    for name, sound, seconds in (
        ("AudioSkills/xl/WavCaps", "Y1.flac", 2),
        ("LongAudio/A", "2.wav", 160),
    ):
        write_sound(at(data, f"audio/corpus/train/{sound}"), seconds)
        dump(data, f"{name}.json", [talk("<sound>\nWhat is heard?", sound=sound, duration=seconds)])
    return [1, 1], {"input_features": (1 + 6, 128, 3000)}


def vace(data):
    for name in ("target", "source"):
        write_video(at(data, f"videos/{name}.mp4"), frames=9, fps=24)
    write_image(data / "videos/reference.jpg")
    record = {"video": "target.mp4", "src_video": "source.mp4", "src_video_mask": None}
    dump(data, "data.json", [{**record, "src_ref_images": ["reference.jpg"], "cap": "A dog."}])
    at(data, "data.txt").write_text("videos,data.json\n")
    return [1], {"prompt_ids": (1, 512), "src_video": (1, 3, 5, 64, 96)}


SHIPPED = {
    "llava": (llava, "llava"),
    "vila": (vila, None),
    "longvu": (longvu, None),
    "qwen2.5-vl": (qwen, "qwen2_5_vl"),
    "internvl": (internvl, "internvl"),
    "nemo-qwen2-vl": (nemo, None),
    "mindspeed-internvl": (mindspeed, None),
    "audio-flamingo-3": (flamingo, None),
    "vace": (vace, None),
}
CHATML = "{% for t in messages %}<|im_start|>{{ t.role }}\n{{ t.content }}<|im_end|>\n{% endfor %}"


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_a_recipe_gives_batches(name, standin, tmp_path, monkeypatch):
    lay_out, family = SHIPPED[name]
    samples, shapes = lay_out(tmp_path / "data")
    markers = "<|im_start|>", "<|im_end|>"
    tokenizer = byte_tokenizer(tmp_path / "model", *markers, chat_template=CHATML)
    monkeypatch.setenv("MODEL", standin(family).path if family else tokenizer)
    monkeypatch.setenv("DATA", str(tmp_path / "data"))
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    manifest, _ = run_here(ROOT / "recipes" / f"{name}.yaml", strict=True)
    assert [source.samples for source in manifest.sources] == samples
    dataset = PackedDataset(str(tmp_path / "out" / "shards"))
    batch = Collator(dataset)(dataset[0])
    assert {key: tuple(batch[key].shape) for key in shapes} == shapes


def test_every_recipe_fits_the_schema_and_is_tested():
    paths = list((ROOT / "recipes").glob("*.yaml"))
    assert {path.stem for path in paths} == {*SHIPPED, "demo"}
    validator = jsonschema.Draft7Validator(recipe_schema())
    for path in paths:
        validator.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize("name", SHIPPED)
def test_its_target_passes_paths_on_from_the_working_directory(name, tmp_path):
    (script := at(tmp_path, "mmprep")).write_text('#!/bin/sh\necho "$DATA|$MODEL|$OUT|$*"')
    script.chmod(0o755)

    def make(*variables):
        line = ["make", "-s", "-C", ROOT, name, f"BIN={tmp_path}", "BASE=", *variables]
        done = subprocess.run(line, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"})
        return re.sub(r"\nmake.*", "", done.stdout + done.stderr).strip()

    run = f"run recipes/{name}.yaml"
    assert make("DATA=a b", "MODEL=org/name") == f"{ROOT}/a b|org/name||{run}"
    given = "DATA=s3://b/c", "MODEL=docs", "OUT=/o", "FLAGS=--dry-run"
    assert make(*given) == f"s3://b/c|{ROOT}/docs|/o|{run} --dry-run"
    assert make() == f"give DATA=FOLDER, laid out as recipes/{name}.yaml says"
