"""Records as each trainer's own dataset class writes them. The values are those that it gave."""

import json
from functools import cache

import numpy as np
import PIL.Image
import pytest
import soundfile
import torch

from mmprep.encode.sample import encode_sample
from mmprep.format.compact import ORIGINAL
from mmprep.sample import Audio, Image, Video
from tests.support.checkpoints import byte_tokenizer
from tests.support.encoding import array, load, media_inputs, run, sample, shown
from tests.support.media import all_frames, sound, write_film, write_image, write_sound, write_video
from tests.support.samples import llava, read

TEMPLATE = "{% for m in messages %}<|im_start|>user\n{{ m.content }}<|im_end|>{% endfor %}"


def tokenizer_in(folder):
    return byte_tokenizer(folder, "<|im_start|>", "<|im_end|>", chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = tokenizer_in(tmp_path_factory.mktemp("bytes"))
    return cache(lambda preset, **settings: load(tokenizer, preset=preset, **settings))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    return {
        "image": write_image(folder / "a.bmp", 56, 56),
        "video": write_video(folder / "a.mp4", 10, 5, (64, 32)),
        "sound": write_sound(folder / "a.wav", 0.8),
    }


def question(model, text, **fields):
    item = read(llava(text, "a", **fields), placeholders_too=True)
    return shown(item, model).split("user\n")[1].split("<|im_end|>")[0]


def ask(*media):
    return sample([*media, "q"], "a")


@pytest.mark.parametrize(
    ("preset", "block", "unplaced"),
    [
        ("nemo-qwen2-vl", "<|vision_start|><-200>*4<|vision_end|>", ""),
        ("mindspeed-internvl", "<img><IMG_CONTEXT>*256</img>", "\n"),
    ],
)
def test_nemo_and_internvl_keep_the_records_own_newlines(preset, block, unplaced, model, files):
    for text in [
        *("<image>\nWhat?", "<image>What?", "What?\n<image>", "What?<image>", "<image>\n"),
        *("<image>\n<image>What?", "A\n<image>\nB<image>\n<image>"),
    ]:
        images = [files["image"]] * text.count("<image>")
        assert question(model(preset), text, image=images) == text.replace("<image>", block)
    assert question(model(preset), "What?", image=files["image"]) == f"{block}{unplaced}What?"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("What?\n<image>", "#What?"),
        ("Is <image> red?", "#Is  red?"),
        ("Both?\n<image>\n<image>", "##Both?"),
        ("Is <image>like <image>?", "Is #like #?"),  # VILA's LLaVANextDataset.
    ],
)
def test_vila_puts_images_first_and_counts_its_encoders_newline(text, expected, model, files):
    images = [files["image"]] * text.count("<image>")
    assert question(model("vila"), text, image=images) == expected.replace("#", "<image>*122\n")


def test_vila_takes_the_nearest_frames_and_writes_nothing_between_them(model, files):
    (item,) = run(ask(Video(files["video"])), model("vila"))[2].media
    assert item.frame_indices == [0, 1, 3, 4, 5, 6, 8, 9]
    assert [span[2] for span in item.spans] == [122] * 8
    assert item.block[2] == 8 * 122


def test_mindspeed_pads_4_to_12_frames_to_a_square(model, files):
    mindspeed, item = model("mindspeed-internvl"), ask(Video(files["video"]))
    frames = mindspeed.info.processor["video"]
    assert (frames["min_frames"], frames["max_frames"]) == (4, 12)
    (encoded,) = encode_sample(item, mindspeed, set())
    square = PIL.Image.new("RGB", (64, 64), (123, 116, 103))
    first = all_frames(files["video"])[0][encoded.meta.media[0].frame_indices[0]]
    square.paste(PIL.Image.fromarray(first), (0, 16))
    assert np.array_equal(array(encoded.tensors[0])[0], square.resize((448, 448)))


def test_nemo_follows_the_clock_for_qwen2_5_vl_alone(model, files, tmp_path):
    def times(model):
        (encoded,) = encode_sample(item, model, set())
        _, start, length = encoded.meta.media[0].spans[0]
        positions = encoded.tokens["mrope_position_ids"][0, start : start + length]
        return np.unique(positions - positions[0]).tolist()

    item, folder = ask(Video(files["video"])), tokenizer_in(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2_5_vl"}))
    newer, older = load(folder, preset="nemo-qwen2-vl"), model("nemo-qwen2-vl")
    assert (times(older), times(newer)) == ([0, 1], [0, 2])
    assert media_inputs(item, newer)["second_per_grid_ts"].tolist() == [1]
    assert "second_per_grid_ts" not in media_inputs(item, older)


def test_flamingo_leaves_a_numbered_sound_where_it_is(model, files):
    def asked(text, count=1):
        found = question(model("audio-flamingo-3"), text, sound=[files["sound"]] * count)
        return found.replace("<sound>*20", "#")

    assert asked("What is in <sound>?") == "#\nWhat is in ?"
    assert asked("What is in <sound-1>?") == "What is in #?"
    assert asked("<sound-1>What?\n<sound-2>", 2) == "#What?\n#"
    assert asked("<sound-1>\n<sound-2> Is <sound-1> louder?", 2) == "#\n# Is # louder?"


def test_flamingo_has_a_placeholder_for_each_window(model, tmp_path):
    flamingo, path = model("audio-flamingo-3"), write_sound(tmp_path / "a.flac", 30.3, 2000)
    assert question(flamingo, "<sound>\nq", sound=path) == "<sound>*760\nq"
    assert question(flamingo, "<sound-1>q", sound=[path]) == "<sound>*750\n<sound>*10q"
    (item,) = run(ask(Audio(path, clip=(0, 30.1))), flamingo)[2].media
    assert (item.window_frames, [span[2] for span in item.spans]) == ([3000], [750])


def test_flamingo_hears_the_first_channel_except_of_an_mp3(model, tmp_path):
    def features(path, channel=None, **settings):
        item = ask(Audio(str(path), channel=channel))
        return media_inputs(item, model("audio-flamingo-3", **settings))["input_features"]

    for name, is_first in ("a.flac", True), ("a.mp3", False):
        soundfile.write(path := tmp_path / name, sound(0.5, channels=2), 16000)
        assert torch.equal(features(path), features(path, 0)) == is_first
        assert torch.equal(features(path), features(path, audio_channel="mean")) != is_first
        assert not torch.equal(features(path), features(path, 1))


def test_the_compact_store_decodes_what_a_recipe_cannot_say(model, tmp_path):
    def is_original(media, preset):
        (encoded,) = encode_sample(ask(media), model(preset), set(), compact=True)
        return encoded.meta.media[0].encoding == ORIGINAL

    mono, stereo = (write_sound(tmp_path / f"{n}.ogg", 3, channels=n) for n in (1, 2))
    film = write_film(tmp_path / "a.mkv", ("libx264", "aac"), sound_at=[(1, 4)])
    sounds = {True: [Audio(mono, clip=(0, 2.5)), Audio(film)], False: [Audio(film, clip=(0, 4))]}
    sounds[False] += [Audio(stereo), Audio(stereo, channel=1), Audio(channels=[Audio(mono)] * 2)]
    for expected, cases in sounds.items():
        assert {is_original(case, "audio-flamingo-3") for case in cases} == {expected}

    pages = [PIL.Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    tiff, pdf, webp = (str(tmp_path / f"a.{suffix}") for suffix in ("tif", "pdf", "webp"))
    for path, others in (tiff, pages[1:]), (pdf, []), (webp, pages[1:]):
        pages[0].save(path, save_all=True, append_images=others)
    assert is_original(Image(tiff), "vila")
    for media in Image(tiff, page=2), Image(pdf), Video(frames=[Image(webp)]):
        assert not is_original(media, "vila")
    assert "`page`" in run(ask(Image(tiff)), model("vila"))[3].pop()
