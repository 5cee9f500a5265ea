"""Composed models and presets, against the towers' processors, Pillow and worked examples."""

from functools import cache

import librosa
import numpy as np
import PIL.Image
import pytest
import torch
import transformers as tf
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from mmprep import Collator, PackedDataset
from mmprep.errors import SettingsError
from mmprep.media.geometry import patch_aligned_size
from mmprep.media.resize import centred
from mmprep.models.parts.base import Context
from mmprep.sample import Audio, Box, Image, Points, Video
from mmprep.stream.row import collapse
from tests.support.checkpoints import DINO, SIGLIP, WHISPER, byte_tokenizer
from tests.support.encoding import load, media_inputs, refusal, run, sample, shown
from tests.support.media import all_frames, picture, write_image, write_sound, write_video
from tests.support.pipeline import chat, encoded, pack

HALF, IMAGENET = (0.5, 0.5), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tokens = "<|im_start|>", "<|im_end|>"
    return byte_tokenizer(tmp_path_factory.mktemp("bytes"), *tokens, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def model(tokenizer):
    return cache(lambda preset=None, **settings: load(tokenizer, preset=preset, **settings))


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    return cache(lambda w, h: Image(write_image(folder / f"{w}x{h}.bmp", w, h)))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return Video(write_video(tmp_path_factory.mktemp("video") / "a.mp4"))


def ask(*media, **fields):
    return sample([*media, "q"], "a", **fields)


def question(item, model):
    """The last question, as it is rendered."""
    return (
        shown(item, model).split("<|im_end|>")[-3].split("<|im_start|>")[1].removeprefix("user\n")
    )


def normalised(images, rule):
    mean, std = map(np.array, rule)
    return torch.tensor((np.stack(images) / 255 - mean) / std).float().permute(0, 3, 1, 2)


def tiles(image, rows, columns, side=448):
    whole = image.resize((columns * side, rows * side))
    corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
    return [whole.crop((x, y, x + side, y + side)) for x, y in corners]


def padded(image, fill):
    canvas = PIL.Image.new("RGB", (max(image.size),) * 2, fill)
    canvas.paste(image, ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2))
    return canvas


def assert_close(ours, expected, atol=1e-5):
    torch.testing.assert_close(ours, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("size", [(333, 120), (71, 301), (1, 1)])
def test_each_tower_gets_what_its_own_processor_makes(size, model, photo):
    inputs = media_inputs(ask(photo(*size)), model(vision_tower=(SIGLIP, DINO)))
    for key, name in [("pixel_values", SIGLIP), ("pixel_values_2", DINO)]:
        processor = AutoImageProcessor.from_pretrained(name)
        assert_close(inputs[key], processor(picture(*size), return_tensors="pt").pixel_values)
    assert inputs["image_sizes"].tolist() == [list(size[::-1])]


@pytest.mark.parametrize("mode", ["stretch", "pad"])
def test_stretching_and_padding_equal_the_llava_processor(mode, model, photo):
    inputs = media_inputs(
        ask(photo(301, 500)), model(vision_tower=(f"{DINO}@378",), image_mode=mode)
    )
    options = {"image_mean": IMAGENET[0], "image_std": IMAGENET[1], "do_center_crop": False}
    llava = tf.LlavaImageProcessor(
        size={"height": 378, "width": 378}, do_pad=mode == "pad", **options
    )
    assert_close(inputs["pixel_values"], llava(picture(301, 500), return_tensors="pt").pixel_values)


@pytest.mark.parametrize(("size", "offset"), [((640, 480), (0, 80)), ((301, 500), (99, 0))])
def test_worked_offsets_of_padding(size, offset):
    canvas = centred(np.zeros((*size[::-1], 3), np.uint8), (max(size),) * 2, (122, 116, 104))
    assert tuple(np.argwhere(canvas[..., 0] == 0)[0][::-1]) == offset
    assert canvas[0, 0].tolist() == [122, 116, 104]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "columns", "rows", "count"),
    [
        ((800, 600), 4, 3, 13),
        ((1920, 1080), 4, 2, 9),
        ((1000, 1000), 3, 3, 10),
        ((448, 448), 1, 1, 1),
    ],
)
def test_vila_and_internvl_tile_as_in_the_worked_examples(size, columns, rows, count, model, photo):
    item, image = ask(photo(*size)), picture(*size)
    expected = tiles(image, rows, columns) + tiles(image, 1, 1) * (count > 1)
    assert_close(media_inputs(item, model("vila"))["pixel_values"], normalised(expected, HALF))
    assert question(item, model("vila")) == "<image>*122\n" * count + "q"
    inputs = media_inputs(item, model("mindspeed-internvl"))
    assert_close(inputs["pixel_values"], normalised(expected, IMAGENET))
    assert inputs["image_flags"].tolist() == [1] * count
    assert (
        question(item, model("mindspeed-internvl")) == f"<img><IMG_CONTEXT>*{256 * count}</img>\nq"
    )


def test_internvls_images_share_the_tiles(model, photo):
    def counts(images, **settings):
        item = ask(*[photo(800, 600)] * images)
        return media_inputs(item, model("mindspeed-internvl", **settings))[
            "num_image_tiles"
        ].tolist()

    assert counts(2) == [7, 7]
    assert counts(13) == [1] * 13
    small = {"vision_tower": (f"{DINO}@224",), "max_tiles": 6, "thumbnail": False}
    assert counts(1, **small) == [6]
    assert model("mindspeed-internvl", **small).info.media["image"].tokens_per_tile == 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "count", "block"),
    [((448, 448), 14, (3, 3)), ((800, 600), 17, (3, 4)), ((300, 900), 17, (6, 2))],
)
def test_dynamic_s2_as_in_the_worked_examples(size, count, block, model, photo):
    s2, image = model("vila", image_mode="s2", s2_scale=(448, 896, 1344)), picture(*size)
    inputs = media_inputs(ask(photo(*size)), s2)
    expected = tiles(image, 1, 1) + tiles(image, 2, 2) + tiles(image, *block)
    assert (len(expected), inputs["block_sizes"].tolist()) == (count, [list(block)])
    assert_close(inputs["pixel_values"], normalised(expected, HALF))
    assert question(ask(photo(*size)), s2) == f"<image>*{121 * block[0] * block[1] + 1}q"


def test_longvu_pads_a_frame_a_second_for_each_tower(model, video, photo):
    frames = [*map(PIL.Image.fromarray, all_frames(video.path)[0][::10]), picture(50, 90)]
    item = sample(["q ", video], "a", [photo(50, 90)], "b")
    inputs = media_inputs(item, model("longvu"))
    for key, side, rule, fill in [
        ("pixel_values", 384, HALF, (127, 127, 127)),
        ("pixel_values_2", 378, IMAGENET, (123, 116, 103)),
    ]:
        expected = [padded(frame, fill).resize((side, side)) for frame in frames]
        assert_close(inputs[key], normalised(expected, rule))
    assert inputs["num_image_tiles"].tolist() == [4, 1]
    assert question(ask(video), model("longvu")) == "<-200>*624\nq"


def test_frames_are_written_as_each_trainer_writes_them(model, video):
    assert question(ask(video), model("vila", max_frames=2)) == "<image>*244q"
    two = {"min_frames": 2, "max_frames": 2}
    block = "<img><IMG_CONTEXT>*256</img>"
    assert (
        question(ask(video), model("mindspeed-internvl", **two))
        == f"Frame-1: {block}\nFrame-2: {block}\nq"
    )
    qwen3 = model("mindspeed-internvl", template="internvit_qwen3", **two)
    assert question(ask(video), qwen3).startswith("Frame-1: <|vision_start|><|image_pad|>*256<|")
    assert qwen3.info.added_tokens == {
        "<|image_pad|>": 258,
        "<|vision_start|>": 259,
        "<|vision_end|>": 260,
    }


def test_random_frames_follow_from_the_seed_and_the_record(model, video):
    def frames(seed, name):
        item = ask(video)
        item.id = name
        small = model("mindspeed-internvl", vision_tower=(f"{DINO}@28",))
        return run(item, small, seed)[2].media[0].frame_indices

    assert frames(0, "a") == frames(0, "a")
    assert frames(1, "a") != frames(0, "a") != frames(0, "b")


def test_sam_gets_unresized_frames_and_points(model, photo, video):
    sam, image = model("longvu", sam_frames=True, points=4), photo(640, 480)
    inputs = media_inputs(ask(image, video), sam)
    assert np.array_equal(inputs["sam_frames"][0][0], np.array(picture(640, 480))[..., ::-1])
    assert np.array_equal(inputs["sam_frames"][1], all_frames(video.path)[0][::10, ..., ::-1])
    grid = [[160, 120, 1], [160, 360, 1], [480, 120, 1], [480, 360, 1]]
    assert inputs["points"][0].tolist() == grid
    inputs = media_inputs(ask(video, image, Box((10, 20, 30, 25), of=1), Points([(3, 4, 0)])), sam)
    (x, y, flag), *rest = inputs["points"][1].tolist()
    assert (10 <= x <= 30, 20 <= y <= 25, flag, rest) == (True, True, 1, [[0, 0, 0]] * 3)
    assert (inputs["points"][0].tolist(), inputs["boxes"][1].tolist()) == (
        [[3, 4, 0]],
        [[10, 20, 30, 25]],
    )
    assert "lies outside" in refusal(ask(image, Points([(500, 600, 1)])), sam)
    assert "refers to picture 1" in refusal(ask(image, Box((0, 0, 1, 1), of=1)), sam)
    assert "--points" in refusal(ask(image, Box((0, 0, 1, 1))), model("longvu"))


def test_an_image_can_be_a_video_and_sam_takes_its_first_hundred_frames(model, photo):
    small = {"vision_tower": (f"{DINO}@28",), "sam_frames": True}
    inputs = media_inputs(
        ask(photo(50, 90)), model("longvu", image_as_video=101, max_frames=8, **small)
    )
    still = media_inputs(ask(photo(50, 90)), model("longvu", **small))["pixel_values"]
    assert torch.equal(inputs["pixel_values"], still.expand(101, -1, -1, -1))
    assert inputs["sam_frames"][0].shape == (100, 90, 50, 3)


@pytest.mark.parametrize(
    ("size", "tokens"), [((640, 480), 391), ((30, 20), 6), ((98, 70), 8), ((1930, 1090), 1222)]
)
def test_nemo_resizes_with_pillow_and_then_as_the_processor(size, tokens, model, photo):
    first = picture(*size).resize(patch_aligned_size(size[::-1], 28, 3136, 12_845_056)[::-1])
    expected = tf.Qwen2VLImageProcessor()(first, return_tensors="pt")
    nemo = model("nemo-qwen2-vl")
    assert_close(media_inputs(ask(photo(*size)), nemo), dict(expected))
    assert question(ask(photo(*size)), nemo) == f"<|vision_start|><-200>*{tokens}<|vision_end|>q"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frames", "size", "grid", "tokens", "seconds"),
    [(90, (1280, 720), (3, 40, 72), 2160, 1), (10, (320, 240), (2, 20, 28), 280, 1 / 6)],
)
def test_nemo_videos_as_in_the_worked_examples(
    frames, size, grid, tokens, seconds, model, photo, tmp_path
):
    path = write_video(tmp_path / "a.mp4", frames, 30, size, options={"preset": "ultrafast"})
    ids, _, meta, _ = run(ask(Video(path)), model("nemo-qwen2-vl"))
    assert (meta.media[0].grid, ids.count(-300)) == (grid, tokens)
    assert meta.media[0].seconds_per_grid == pytest.approx(seconds)


def test_a_qwen_tower_gets_patches_of_its_own_size(model, photo, standin):
    composed = model(vision_tower=(standin("qwen3_vl").path,))
    assert media_inputs(ask(photo(640, 480)), composed)["pixel_values"].shape == (30 * 40, 1536)


def test_nemo_shrinks_a_long_video_and_takes_a_list_as_images(model, photo):
    nemo = model("nemo-qwen2-vl")
    assert nemo.media["video"]._size((720, 1280), 768, Context()) == (24 * 14, 46 * 14)
    _, _, meta, notes = run(ask(Video(frames=[photo(98, 70)] * 3)), nemo)
    assert (meta.media[0].grid, meta.media[0].seconds_per_grid) == ((2, 4, 8), 1)
    assert notes == {"frames without a rate, taken as 2 a second"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("samples", "overlap", "frames", "embeddings", "tokens"),
    [
        (16_000, None, [100], [25], [20]),
        (480_001, None, [3000], [750], [750]),
        (1_040_000, None, [3000, 3000, 500], [750, 750, 125], [750, 750, 120]),
        (1_040_000, 5, [3000, 3000, 1500], [750, 750, 375], [750, 750, 380]),
        (3_200_000, None, [3000] * 5, [750] * 5, [750] * 5),
    ],
)
def test_audio_flamingo_as_in_the_worked_examples(
    samples, overlap, frames, embeddings, tokens, model, tmp_path
):
    path = write_sound(tmp_path / "a.wav", samples / 16000)
    item, flamingo = (
        sample(["q", Audio(path)], "a"),
        model("audio-flamingo-3", window_overlap=overlap),
    )
    inputs = media_inputs(item, flamingo)
    assert inputs["input_features_mask"].sum(1).tolist() == frames
    assert inputs["input_embedding_mask"].sum(1).tolist() == embeddings
    assert inputs["input_embedding_mask"].shape[1] == 750
    assert question(item, flamingo) == f"<sound>*{sum(tokens)}\nq"
    assert [span[2] for span in run(item, flamingo)[2].media[0].spans] == tokens
    assert bool(run(item, flamingo)[3]) == (samples > 2_400_000)

    wave = librosa.load(path, sr=16000)[0][:2_400_000]
    wave = (wave / np.abs(wave).max() * 32767).astype(np.int16).astype(np.float32) / 32767
    last = wave[(len(frames) - 1) * (480_000 - 16000 * (overlap or 0)) :]
    expected = tf.WhisperFeatureExtractor(128)(last, sampling_rate=16000, return_tensors="pt")
    assert_close(inputs["input_features"][-1:], expected.input_features, 2e-3)


def test_speech_has_one_window_of_eighty_bands(model, tmp_path):
    path = write_sound(tmp_path / "a.wav", 31)
    extractor, wave = (
        tf.AutoFeatureExtractor.from_pretrained(WHISPER),
        librosa.load(path, sr=16000)[0],
    )
    expected = extractor(wave, sampling_rate=16000, return_tensors="pt").input_features
    item = ask(Audio(path, purpose="speech"), Audio(path, clip=(1, 2)))
    flamingo = model("audio-flamingo-3", audio_level="keep")
    inputs = media_inputs(item, flamingo)
    assert_close(inputs["speech_features"], expected, 2e-3)
    assert inputs["input_features"].shape == (1, 128, 3000)
    assert question(item, flamingo) == "<speech>*750\n<sound>*20\nq"
    assert run(item, flamingo)[3] == {"sound cut to 30 s"}

    one_tower = model(audio_tower=WHISPER)
    assert_close(media_inputs(item, one_tower)["input_features"][:1], expected, 2e-3)
    assert question(item, one_tower) == "<-400>*775\n<-400>*25\nq"
    assert run(item, one_tower)[3] == {"speech, encoded as any other sound"}


def test_packs_count_sentinels_in_full_and_can_be_collapsed(tokenizer, photo, video, tmp_path):
    media = [[("image", photo(50, 90).path)] * 2, [("video", video.path)], []]
    records = [chat([*own, "q"], "a", id=str(i)) for i, own in enumerate(media)]
    settings = {"vision_tower": [SIGLIP], "tile_tokens": 10, "media_position": "inline"}
    settings |= {"sam_frames": True, "points": 1}
    manifest = pack(
        encoded(tmp_path, records, tokenizer, **settings), tmp_path / "shards", seq_len=128
    )
    assert manifest.tokens == 3 * 6 + 10 * (2 + 8)
    dataset = PackedDataset(tmp_path / "shards")
    batch, meta = Collator(dataset)(dataset[0]), dataset[0].record.meta
    assert len(batch["pixel_values"]) == sum(map(len, batch["sam_frames"])) == 10
    assert [(len(p), len(b)) for p, b in zip(batch["points"], batch["boxes"], strict=True)] == [
        (1, 0)
    ] * 3
    lengths = batch["cu_seq_lens_q"].diff().tolist()
    kept, short_lengths = collapse(lengths, [span for item in meta.media for span in item.spans])
    ids, labels = batch["input_ids"][0, kept], batch["labels"][0, kept]
    assert sorted(ids[ids < 0].tolist()) == [-300, -200, -200]
    assert sum(short_lengths) == len(ids) == 128 - 100 + 3
    assert labels[labels != -100].tolist() == [97, 257] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_mode": "pad"}, "--image-mode does not apply.*--vision-tower"),
        ({"preset": "audio-flamingo-3", "points": 4}, "--points does not apply"),
        ({"preset": "longvu", "max_tiles": 4}, "--max-tiles does not apply"),
        ({"preset": "longvu", "thumbnail": False}, "--no-thumbnail does not apply"),
        ({"preset": "mindspeed-internvl", "fps": 1}, "--fps does not apply"),
        ({"preset": "vila", "image_mode": "s2", "s2_scale": (336, 672)}, "must ascend from.*448"),
        ({"preset": "vila", "image_mode": "s2", "max_tiles": 4}, "below the last scale's 9"),
        ({"vision_tower": (WHISPER,)}, "--vision-tower .* cannot be loaded"),
        ({"audio_tower": SIGLIP}, "--audio-tower .* cannot be loaded"),
    ],
)
def test_settings_that_do_not_fit_stop_the_run(settings, message, model):
    with pytest.raises(SettingsError, match=message):
        model(**settings)
