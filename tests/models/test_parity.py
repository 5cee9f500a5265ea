"""Each family against its transformers processor, and against its model."""

import random
from copy import copy, deepcopy
from functools import cache

import pytest
import torch
import transformers as tf

from mmprep.sample import MEDIA_TYPES, Audio, Image
from tests.support.checkpoints import BUILDERS
from tests.support.encoding import load, media_inputs, run, sample, shown
from tests.support.media import picture, write_image, write_sound, write_video
from tests.support.pipeline import chat, encoded, pack, read_stored, rejects
from tests.support.reference import assert_parity, batches, process

FAMILIES = list(BUILDERS)
HEARING = ("flamingo", "qwen2_audio")
WATCHING = ("smolvlm2", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "internvl", "onevision")


def random_conversations(name, folder):
    draw = random.Random(name)
    pieces = ["\n", " ", "  ", "a", "The", "42", "é", "猫", "🙂", "<", "|>", "\t", "{{ x }}", "'s"]

    def words():
        return "".join(draw.choices(pieces, k=draw.randint(1, 8)))

    def media(kind, path):
        width, height = (2 * draw.randint(8, 100) for _ in "wh")
        if kind == "audio":
            return write_sound(f"{path}.wav", draw.uniform(0.1, 4), draw.choice([8000, 22050]))
        if kind == "video":
            frames, fps = draw.randint(8, 40), draw.choice([8, 25, 30])
            return write_video(f"{path}.mp4", frames, fps, (width, height))
        return write_image(f"{path}.jpg", width, height)

    kinds = ["audio"] if name in HEARING else ["image", "video"][: 1 + (name in WATCHING)]
    for number in range(1 if name == "idefics3" else 4):  # Its images take 17 tiles each.
        turns = [part for _ in range(draw.randint(1, 3)) for part in ([words()], f"A{words()}.")]
        if name != "text":
            kind = kinds[number % len(kinds)]
            item = kind, media(kind, folder / f"random{number}")
            draw.choice(turns[::2]).insert(draw.randint(0, 1), item)
        yield chat(*turns)


def conversations(name, folder):
    records = [
        chat("Say hello.", "Hello!", "Twice?", "Hello, 你好 🙂.\n\nHello.", "2+2?", "4"),
        chat("Repeat: it is 12345.", "it is 12345."),
    ]
    records[1]["messages"].insert(
        0, {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    )
    if name not in (*HEARING, "text"):
        wide = write_image(folder / "wide.jpg", 333, 120)
        tall = write_image(folder / "tall.png", 70, 301, seed=1)
        clear = picture(90, 60, seed=2)
        clear.putalpha(picture(90, 60, seed=3).convert("L"))
        clear.save(folder / "clear.png")
        records += [
            chat([("image", wide), "Colour?"], "Red."),
            chat(["Compare ", ("image", tall), "\nand", ("image", wide)], "Alike.", "Sure?", "Yes"),
            chat("Ready?", "Yes.", [("image", folder / "clear.png")], "Glass."),
        ]
    if name in WATCHING:
        slow = write_video(folder / "slow.mp4", frames=37, fps=7)
        brief = write_video(folder / "brief.mp4", frames=5, fps=30, size=(64, 112))
        records += [
            chat([("video", slow), "What moves?"], "A stripe."),
            chat(["And", ("video", brief)], "The same."),
        ]
        # SmolVLM's processor loses the images of a sample with a video, and InternVL's needs
        # as many frames of each video.
        other = slow if name == "internvl" else brief
        mixed = chat(
            [("video", other), "Like", ("image", tall), "?"], "No.", [("video", slow)], "So."
        )
        records += [mixed] * (name != "smolvlm2")
    if name in HEARING:
        short = write_sound(folder / "short.wav", 1.234)
        stereo = write_sound(folder / "stereo.flac", 2.5, rate=44100, channels=2)
        phone = write_sound(folder / "phone.wav", 31, rate=8000)
        records += [
            chat([("audio", short), "What is it?"], "A tone."),
            chat(["And this?", ("audio", stereo)], "Two tones.", "Sure?", "Yes."),
            chat([("audio", phone), "How long?"], "Two windows."),
        ]
        if name == "qwen2_audio":
            records.append(chat([("audio", short), "or", ("audio", stereo)], "The first."))
    records += random_conversations(name, folder)
    return [{**record, "id": str(i)} for i, record in enumerate(records)]


@pytest.fixture(scope="module")
def packed(standin, tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        records = conversations(name, folder)
        samples = encoded(folder, records, standin(name).path)
        assert not rejects(samples)
        seq_len = {"text": 256, "idefics3": 1536, "qwen2_vl": 1536, "qwen2_5_vl": 1536}.get(
            name, 1024
        )
        pack(samples, folder / "shards", seq_len=seq_len, align=8)
        return folder / "shards", records

    return make


@pytest.mark.parametrize("name", FAMILIES)
def test_packs_hold_what_the_processor_makes(name, standin, packed):
    assert_parity(standin(name), *packed(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_document_gets_the_logits_that_it_gets_alone(name, standin, packed):
    model, (shards, records) = deepcopy(standin(name).model), packed(name)
    rows = list(batches(shards))
    assert model(**rows[0][0]).loss.isfinite()
    # A few hundred of the logits show as much as all, in a fraction of the time.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:256])
    shared_rows = 0
    for batch, documents in rows:
        del batch["labels"]
        output = model(**batch)
        for key, start, length in documents:
            inputs = process(standin(name), records[int(key)]["messages"])
            if "input_features" in inputs:  # Stored as float16; the test above bounds that error.
                inputs["input_features"] = inputs["input_features"].half().float()
            alone = model(**inputs).logits
            inside = output.logits[:, start : start + length]
            assert (inside - alone).abs().max() < 1e-4
        if len(documents) > 1 and not shared_rows:
            # The check can fail: with a padding mask, documents see each other.
            shared_rows += 1
            leaky = model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).logits
            assert (leaky - output.logits).abs().max() > 0.05
    assert shared_rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "budgets", "options"),
    [
        ("idefics3", {"max_tiles": 1}, {"size": {"longest_edge": 512}}),
        ("idefics3", {"max_tiles": 5}, {"size": {"longest_edge": 1024}}),
        ("qwen2_vl", {}, {}),
        ("qwen3_vl", {}, {}),
        ("llava", {}, {}),
        ("onevision", {}, {}),
        ("internvl", {"min_tiles": 2, "max_tiles": 6}, {"min_patches": 2, "max_patches": 6}),
        (
            "qwen2_5_vl",
            {"min_pixels": 20_000, "max_pixels": 90_000},
            {"size": {"shortest_edge": 20_000, "longest_edge": 90_000}},
        ),
    ],
)
def test_odd_sizes_and_budgets_match_the_processor(name, budgets, options, standin, tmp_path):
    draw = random.Random(0)
    sizes = [(1, 1), (100, 3), (3, 3), (20, 3000), (512, 512), (70, 98)]
    sizes += [(draw.randint(1, 900), draw.randint(5, 900)) for _ in range(6)]
    records = [
        chat([("image", write_image(tmp_path / f"{i}.png", *size)), "?"], "!", id=str(i))
        for i, size in enumerate(sizes)
    ]
    samples = encoded(tmp_path, records, standin(name).path, **budgets)
    pack(samples, tmp_path / "shards", seq_len=2048)
    assert_parity(standin(name), tmp_path / "shards", records, **options)


def test_frame_budgets_match_the_processor(standin, tmp_path):
    video = write_video(tmp_path / "v.mp4", frames=50, fps=10, size=(320, 192))
    records = [chat([("video", video), "?"], "!", id="0")]
    qwen = standin("qwen2_5_vl")
    samples = encoded(tmp_path, records, qwen.path, fps=5, max_frames=15, video_max_pixels=9000)
    pack(samples, tmp_path / "shards", seq_len=256)
    size = {"shortest_edge": 9000, "longest_edge": 9000}
    assert_parity(qwen, tmp_path / "shards", records, {"fps": 5, "max_frames": 15}, size=size)
    assert read_stored(samples)[0]["media-00000-pixels.npy"].shape == (14, 56, 112, 3)


def test_sounds_around_a_window_boundary_match_the_processor(standin, tmp_path):
    lengths = [321, 16_000, 479_519, 479_681, 479_999, 480_000, 480_001, 480_480]
    records = [
        chat([("audio", write_sound(tmp_path / f"{n}.wav", n / 16000)), "?"], "!", id=str(n))
        for n in lengths
    ]
    samples = encoded(tmp_path, records, standin("flamingo").path)
    assert not rejects(samples)
    pack(samples, tmp_path / "shards", seq_len=1024)
    assert_parity(standin("flamingo"), tmp_path / "shards", records)


def variant(standin, folder, change):
    """The same model with another processor."""
    other = copy(standin)
    other.processor, other.path = deepcopy(standin.processor), folder
    change(other.processor)
    other.processor.save_pretrained(folder)
    standin.model.config.save_pretrained(folder)
    return other


def cap_frames(processor):
    videos = processor.video_processor
    videos.cap_pixels_per_frame, videos.max_video_tokens = True, 20
    videos.size = type(videos.size)(shortest_edge=4096, longest_edge=786_432)


def pad_images(processor):
    processor.image_processor = tf.LlavaImageProcessor(
        size={"shortest_edge": 56}, crop_size=56, do_pad=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"), [("qwen2_vl", cap_frames), ("qwen3_vl", cap_frames), ("llava", pad_images)]
)
def test_other_settings_of_a_processor_are_followed(name, change, standin, tmp_path):
    other = variant(standin(name), tmp_path / "model", change)
    media = [("image", write_image(tmp_path / "a.png", 91, 50))]
    media += [("video", write_video(tmp_path / "a.mp4", size=(320, 192)))] * (name != "llava")
    messages = chat([*media, "?"], "!")["messages"]
    item = sample([MEDIA_TYPES[kind](path) for kind, path in media] + ["?"], "!")
    expected, model = process(other, messages), load(other.path)
    assert run(item, model)[0] == expected["input_ids"][0].tolist()
    for key, values in media_inputs(item, model).items():
        torch.testing.assert_close(values, expected[key], rtol=0, atol=1e-5)


@torch.no_grad()
def test_qwen2_audio_counts_its_cut_or_takes_more_clips(standin, tmp_path):
    qwen, path = standin("qwen2_audio"), write_sound(tmp_path / "a.wav", 31)
    model = load(qwen.path)
    assert run(sample([Audio(path)], "!"), model)[3] == {"sound cut to 30 s by --max-windows"}
    item = sample([Audio(path)], "!", extra={"max_windows": 2})
    assert "<|audio_bos|><|AUDIO|>*750<|audio_eos|><|audio_bos|><|AUDIO|>*25<|" in shown(
        item, model
    )
    # It raises unless its features are as many as the placeholders.
    qwen.model.model(torch.tensor([run(item, model)[0]]), **media_inputs(item, model))


def test_a_detected_family_can_have_sentinels_and_a_named_template(standin, tmp_path):
    item = sample(["q", Image(write_image(tmp_path / "a.png"))], "a")
    llava = load(standin("llava").path, template="v1", system="S", placeholders="sentinels")
    assert shown(item, llava).replace(" ", "") == "<s>SUSER:<-200>*16\nqASSISTANT:«a</s>»"
    assert "cannot learn to stop" in run(item, load(standin("llava").path))[3].pop()
