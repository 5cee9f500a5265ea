"""Models that their own processors encode."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image as Pillow

from mmprep import Collator, PackedDataset
from mmprep.errors import RunError, SettingsError
from mmprep.export.command import export_processor
from mmprep.format.layouts.processed import Argument, Levels
from mmprep.models.generic.tensors import as_bytes, stored
from mmprep.sample import Audio, Image, Video
from tests.support import tiny
from tests.support.encoding import load, media_inputs, refusal, run, sample
from tests.support.inspecting import inspect
from tests.support.media import write_image, write_sound, write_video
from tests.support.pipeline import chat, command, encoded, pack, read_stored
from tests.support.processes import python
from tests.support.sweep import verified

pytestmark = pytest.mark.slow


def path_of(sweep):
    return sweep.info.name


@pytest.mark.parametrize("name", ["llava_next", "glm4v", "lfm2_vl", "mllama"])
@pytest.mark.long
def test_pixels_take_a_quarter_of_their_bytes(name, swept):
    sweep = swept(name)
    key, (item,) = next((k, v) for k, v in sweep.items.items() if [i.kind for i in v] == ["image"])
    theirs = sweep.oracle.inputs(sweep.messages[key], [item])["pixel_values"]
    member = item.members["pixel_values"]
    assert (member.dtype, member.shape) == ("uint8", theirs.shape)


def test_values_that_no_table_has_stay_as_they_are():
    table = tuple(((np.arange(256, dtype=np.float32) - 100.5) / 60).tolist())
    levels, codes = Levels((table,) * 3, -3), torch.randint(256, (2, 3, 4, 5))
    values, argument = torch.tensor(table)[codes], Argument("float32", levels=levels)
    assert stored("x", values, argument)["x"].tolist() == codes.tolist()
    values[1] = 0
    assert as_bytes(values, levels)[1].flatten().tolist() == [False, True]
    values[0, 1, 2, 3] += 1e-6
    assert stored("x", values, argument)["x"].tolist() == values.tolist()


def test_arguments_are_budgets_and_are_exported(swept, tmp_path):
    path = path_of(swept("mistral3"))
    photo = write_image(tmp_path / "a.png", 300, 200)
    size, item = {"longest_edge": 56}, sample([Image(photo), "q"], "a")
    small = load(path, processor_arg={"size": size})
    theirs = tf.AutoProcessor.from_pretrained(path)(Pillow.open(photo), "[IMG]", size=size)
    assert torch.equal(media_inputs(item, small)["pixel_values"][0], theirs["pixel_values"][0])
    assert len(run(item, small)[0]) < len(run(item, load(path))[0])

    records = [chat([("image", photo), "q"], "a")]
    folder = encoded(tmp_path, records, path, processor_arg=[f"image.size={json.dumps(size)}"])
    assert "0 differ" in verified(folder)
    assert export_processor(folder, tmp_path / "served") == []
    assert (
        tf.AutoProcessor.from_pretrained(tmp_path / "served").image_processor.size.longest_edge
        == 56
    )
    # Budgets do not change the layout.
    assert (
        pack([folder, swept("mistral3").folder], tmp_path / "shards", seq_len=256).counts.kept == 6
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"processor_arg": ["sise=3"]}, "no argument of PixtralProcessor.*did you mean 'size'"),
        (
            {"processor_arg": ["size=large"]},
            "cannot be encoded exactly: for image, its processor fails",
        ),
        ({"max_pixels": 9999}, "--max-pixels does not apply.*--processor-arg NAME=VALUE, for size"),
        ({"placeholders": "sentinels"}, "whose own processor writes them"),
        ({"language": "de"}, "--language does not apply"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, message, swept):
    with pytest.raises(SettingsError, match=message):
        load(path_of(swept("mistral3")), **settings)


def test_an_argument_takes_a_known_family_off_its_fast_path(standin, tmp_path):
    path, item = (
        standin("qwen2_5_vl").quick,
        sample([Image(write_image(tmp_path / "a.png", 300, 200))], "a"),
    )
    size = {"shortest_edge": 3136, "longest_edge": 9000}
    generic, fast = load(path, processor_arg={"image.size": size}), load(path, max_pixels=9000)
    assert (generic.info.family, generic.info.mrope) == ("generic", True)
    assert run(item, generic)[:2] == run(item, fast)[:2]


def test_typed_control_tokens_stay_text(swept, tmp_path):
    model, photo = swept("llava_next").loaded, Image(write_image(tmp_path / "a.png"))
    ids, _, meta, notes = run(sample([photo, "<image>?"], "a"), model)
    assert ids.count(model.info.media["image"].token_id) == meta.media[0].cost
    assert any("kept as text" in note for note in notes)
    assert "its question holds <image>" in refusal(
        sample([photo, "<image>?"], "a"), swept("paligemma").loaded
    )


@torch.no_grad()
@pytest.mark.parametrize("name", ["glm4v", "mllama", "gemma3"])
def test_a_cut_document_is_one_that_was_short(name, swept, tmp_path):
    sweep, whole = swept(name), swept(name).datasets[0].manifest.model
    key = next(key for key, items in sweep.items.items() if len(items) == 3)
    (record,) = (
        r for r in read_stored(sweep.folder) if r["meta.json"]["documents"][0]["id"] == key
    )
    (tmp_path / "others").write_text("".join(f"{other}\n" for other in sweep.items if other != key))
    options = {"overlong": "exchanges", "layout": "rows", "exclude_ids": [str(tmp_path / "others")]}
    pack(sweep.folder, tmp_path / "shards", seq_len=len(record["labels.npy"]) - 1, **options)
    dataset = PackedDataset(tmp_path / "shards")
    assert len(dataset[0].record.meta.media) == 2 and whole == dataset.manifest.model
    alone = sweep.oracle.logits(sweep.oracle.inputs(sweep.messages[key][:2], []))
    ours = sweep.oracle.logits(Collator(dataset)(dataset[0]))
    torch.testing.assert_close(ours[:, : alone.shape[1]], alone, rtol=0, atol=1e-4)


def test_what_a_model_cannot_take_in_one_batch_is_refused_by_pack(swept, tmp_path):
    for name, what in (("glm4v", "image and video"), ("mllama", "with 0 and with 1 images")):
        with pytest.raises(RunError, match=f"{what}.* --layout rows"):
            pack(swept(name).folder, tmp_path / name, seq_len=4096)
    pack(swept("mllama").folder, tmp_path / "rows", seq_len=256, layout="rows")
    dataset = PackedDataset(tmp_path / "rows")
    with pytest.raises(SettingsError, match="one pack at a time"):
        Collator(dataset)(list(dataset))


def test_a_model_without_a_chat_takes_one_item_and_one_exchange(swept, tmp_path):
    model, photo = swept("paligemma").loaded, Image(write_image(tmp_path / "a.png"))
    theirs = swept("paligemma").oracle.processor(Pillow.open(photo.path), "q", suffix="An answer.")
    ids, targets, *_ = run(sample([photo, "\nq"], "An answer."), model)
    assert ids == list(theirs["input_ids"][0])
    assert targets == [label for label in theirs["labels"][0] if label != -100]
    for item in (sample("q", "a"), sample([photo, photo], "a"), sample([photo], "a", "q", "a")):
        assert "holds no chat" in refusal(item, model)
    with pytest.raises(SettingsError, match=r"--system does not apply.*holds no chat"):
        load(model.info.name, system="s")


def test_trocr_as_published_names_no_processor(tmp_path):
    tiny.build("vision-encoder-decoder", path := tmp_path / "model")
    tf.AutoProcessor.from_pretrained(path).image_processor.save_pretrained(path)
    (path / "processor_config.json").unlink()
    config = tf.AutoConfig.from_pretrained(path)
    config.decoder = tf.TrOCRConfig(vocab_size=config.decoder.vocab_size)
    config.save_pretrained(path)
    for file in path / "preprocessor_config.json", path / "tokenizer_config.json":
        saved = json.loads(file.read_text())
        file.write_text(json.dumps({k: v for k, v in saved.items() if k != "processor_class"}))
    assert not isinstance(tf.AutoProcessor.from_pretrained(path), tf.ProcessorMixin)
    records = [chat([("image", str(write_image(tmp_path / "a.png")))], "A line.")]
    assert "1 of 1 drawn" in verified(encoded(tmp_path, records, str(path)))


def test_a_sound_that_the_processor_cuts_is_counted(swept, tmp_path):
    path = shutil.copytree(path_of(swept("glmasr")), tmp_path / "model")
    saved = json.loads((path / "processor_config.json").read_text())
    (path / "processor_config.json").write_text(json.dumps(saved | {"max_audio_len": 30}))
    model = load(path)
    short, long = (Audio(write_sound(tmp_path / f"{n}.wav", n)) for n in (29.5, 30.5))
    assert run(sample([long], "a"), model)[3] == {"sound that the processor cuts short"}
    assert run(sample([short], "a"), model)[3] == set()


def test_a_processor_that_rewrites_the_text_is_refused(tmp_path):
    tiny.build("idefics2", tmp_path)
    with pytest.raises(SettingsError, match="rewrites the text around a placeholder"):
        load(tmp_path)


def test_pictures_can_be_augmented_and_shown(swept, tmp_path):
    dataset = swept("llava_next").datasets[0]
    one = next(one for one in dataset if one.record.meta.media)
    flipped = Collator(dataset, media_transform=lambda pixels: pixels.flip(-1))(one)
    assert torch.equal(flipped["pixel_values"], Collator(dataset)(one)["pixel_values"].flip(-1))
    patches = swept("lfm2_vl").datasets[0]
    with pytest.raises(SettingsError, match="no whole pictures"):
        Collator(patches, trainer="padded", media_transform=torch.clone)(list(patches))
    for name in ("llava_next", "lfm2_vl", "glmasr", "florence2"):
        inspect(swept(name).datasets[0].folder, "--html", tmp_path / "page.html")
        assert "data:image/" in (tmp_path / "page.html").read_text()
        assert "first thing" in inspect(swept(name).folder, "--id", 2 * (name != "florence2"))


@pytest.mark.long
def test_workers_encode_the_same_and_a_trainer_needs_no_transformers(swept, tmp_path):
    sweep = swept("mistral3")
    result = command(
        "encode",
        sweep.work / "samples",
        "-o",
        tmp_path / "out",
        "--model",
        path_of(sweep),
        "--workers",
        1,
    )
    assert result.returncode == 0, result.stderr
    name = "part-000000.bin"
    assert (tmp_path / "out" / name).read_bytes() == (sweep.folder / name).read_bytes()
    program = (
        "import sys; sys.modules['transformers'] = None; import mmprep\n"
        "data = mmprep.PackedDataset(sys.argv[1])\n"
        "print(mmprep.Collator(data, dummy_media=True)(list(data))['pixel_values'].dtype)"
    )
    assert "float32" in python("-c", program, sweep.datasets[0].folder)


def test_a_model_without_a_chat_is_not_given_one_by_a_template(swept, tmp_path):
    with pytest.raises(SettingsError, match=r"--template does not apply"):
        load(path_of(swept("paligemma")), template="v1")
    tiny.build("blip-2", tmp_path)
    with pytest.raises(SettingsError, match="puts the placeholders before the text"):
        load(tmp_path, template="v1")


def test_its_samples_are_neither_collapsed_nor_cut(swept, tmp_path):
    sweep = swept("paligemma")
    with pytest.raises(SettingsError, match="remove collapse"):
        Collator(sweep.datasets[0], collapse=True)
    longest = max(len(record["labels.npy"]) for record in read_stored(sweep.folder))
    options = {"overlong": "proportional", "max_rejects": 1}
    pack(sweep.folder, tmp_path / "shards", seq_len=longest - 1, **options)
    assert "cannot help" in next((tmp_path / "shards").glob("**/rejects*.jsonl")).read_text()


def test_three_tiles_are_not_taken_for_three_channels(swept, tmp_path):
    path, photo = path_of(swept("lfm2_vl")), write_image(tmp_path / "a.png", 1500, 700)
    ours = media_inputs(
        sample([Image(photo)], "a"), model := load(path, processor_arg=["max_tiles=2"])
    )
    theirs = tf.AutoProcessor.from_pretrained(path).image_processor
    theirs = theirs([[Pillow.open(photo)]], max_tiles=2, return_tensors="pt")["pixel_values"]
    assert len(theirs) == 3 and torch.equal(ours["pixel_values"], theirs)
    assert model.info.media["image"].arguments["pixel_values"].levels.axis == -1


def test_a_video_is_refused_where_the_processor_ignores_its_rate(swept, tmp_path):
    model = load(path_of(swept("qwen2_5_omni")), processor_arg=["image.max_pixels=9000"])
    item = sample([Video(write_video(tmp_path / "a.mp4"))], "a")
    assert "for any rate of frames" in refusal(item, model)


def test_a_record_that_no_batch_could_hold_is_rejected(swept, tmp_path):
    photo, video = Image(write_image(tmp_path / "a.png")), Video(write_video(tmp_path / "a.mp4"))
    assert "image and video" in refusal(sample([photo, video], "a"), swept("glm4v").loaded)


def test_a_sound_of_a_few_samples_is_rejected(swept, tmp_path):
    item = sample([Audio(write_sound(tmp_path / "a.wav", 0.01))], "a")
    assert "lasts 10 ms, too short" in refusal(item, swept("glmasr").loaded)
