import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as tf

from mmprep.encode.settings import EncodeSettings
from mmprep.encode.stage import EncodeStage
from mmprep.errors import SettingsError
from mmprep.jobs.options import RunOptions
from tests.support.checkpoints import byte_tokenizer
from tests.support.media import cut, write_image, write_sound, write_video
from tests.support.pipeline import (
    chat,
    contents,
    encode,
    encoded,
    ingest,
    read_stored,
    rejects,
    write_jsonl,
)


def test_a_bad_file_is_one_reject_and_its_neighbours_are_kept(standin, tmp_path):
    (tmp_path / "page.jpg").write_text("<html>Forbidden</html>")
    media = [
        ("image", write_image(tmp_path / "good.jpg")),
        ("image", cut(write_image(tmp_path / "cut.jpg", 200, 200))),
        ("image", tmp_path / "page.jpg"),
        ("image", write_image(tmp_path / "gone.jpg")),
        ("video", cut(write_video(tmp_path / "cut.mkv"))),
        ("image", write_video(tmp_path / "video.mp4")),
        ("video", tmp_path / "video.mp4"),
    ]
    records = [chat([item, "?"], "!", id=f"s{i}") for i, item in enumerate(media)]
    source = write_jsonl(tmp_path / "data.jsonl", records)
    ingest(source, tmp_path / "samples")
    os.remove(tmp_path / "gone.jpg")
    manifest = encode(tmp_path / "samples", tmp_path / "out", model=standin("qwen2_vl").path)

    assert (manifest.counts.read, manifest.counts.kept, manifest.counts.rejected) == (7, 2, 5)
    assert manifest.reasons == {"truncated_media": 2, "bad_media": 2, "missing_media": 1}
    for number, reject in enumerate(rejects(tmp_path / "out"), 1):
        assert list(reject) == ["source", "record", "id", "reason", "message"]
        assert (reject["source"], reject["record"]) == (source, number + 1)
        assert reject["id"] == f"s{number}"
        assert str(media[number][1]) in reject["message"]
    kept = read_stored(tmp_path / "out")
    assert [sample["meta.json"]["documents"][0]["id"] for sample in kept] == ["s0", "s6"]


def test_sound_is_stored_for_its_own_length_and_a_cut_is_counted(standin, tmp_path):
    paths = [write_sound(tmp_path / f"{seconds}.wav", seconds) for seconds in (2, 31)]
    records = [chat([("audio", path)], "!") for path in paths]
    folder = encoded(tmp_path, records, standin("flamingo").path, max_windows=1)
    stored = [sample["media-00000-mel.npy"] for sample in read_stored(folder)]
    assert [(mel.shape, mel.dtype) for mel in stored] == [((128, 203), "f2"), ((128, 3000), "f2")]
    notes = json.loads((folder / "manifest.json").read_text())["notes"]
    assert notes == {"sound cut to 30 s by --max-windows": 1}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("idefics3", {"max_pixels": 9000}, "--max-pixels does not apply.*--max-tiles"),
        ("text", {"fps": 1}, "--fps does not apply"),
        ("qwen2_vl", {"max_pixels": 512}, "not the length of a side"),
        ("qwen2_vl", {"min_frames": 9, "max_frames": 8}, "--min-frames 9 is above --max-frames 8"),
        ("qwen2_vl", {"max_frames": 1}, "needs 2"),
        ("qwen2_vl", {"max_frames": 0}, "--max-frames cannot be 0"),
    ],
)
def test_bad_budgets_stop_the_run_before_it_starts(name, settings, message, standin, tmp_path):
    with pytest.raises(SettingsError, match=message):
        encoded(tmp_path, [chat("?", "!")], standin(name).path, **settings)
    assert not (tmp_path / "encoded").exists()


def test_unusable_checkpoints_are_named(standin, tmp_path):
    tf.ViTConfig().save_pretrained(tmp_path / "vit")
    shutil.copytree(standin("text").path, tmp_path / "base")
    os.remove(tmp_path / "base" / "chat_template.jinja")
    (tmp_path / "empty").mkdir()
    os.remove(shutil.copytree(standin("text").path, tmp_path / "partial") / "tokenizer.json")
    (shutil.copytree(standin("text").path, tmp_path / "damaged") / "tokenizer.json").write_text(
        "{}"
    )
    for name, message in [
        ("vit", "'vit', which transformers has as no language model; `mmprep models` lists"),
        ("base", "no chat template"),
        ("partial", "has no vocabulary"),
        ("damaged", "cannot be loaded"),
        ("empty", "cannot be loaded"),
        ("absent", "cannot be loaded"),
    ]:
        with pytest.raises(SettingsError, match=message):
            encoded(tmp_path, [chat("?", "!")], str(tmp_path / name))


def test_a_changed_checkpoint_is_noticed(standin, tmp_path):
    model = shutil.copytree(standin("text").path, tmp_path / "model")
    encoded(tmp_path, [chat("?", "!")], str(model))
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("helpful", "terse"))
    with pytest.raises(SettingsError, match="the checkpoint changed"):
        encoded(tmp_path, [chat("?", "!")], str(model))


def test_a_worker_for_text_imports_neither_torch_nor_a_decoder(tmp_path):
    ingest(write_jsonl(tmp_path / "a.jsonl", [chat("q", "a")]), tmp_path / "samples")
    settings = EncodeSettings(model=byte_tokenizer(tmp_path / "tokenizer"), template="v1")
    stage = EncodeStage(str(tmp_path / "samples"), settings)
    stage.inputs()
    script = (
        "import pickle, sys; sys.modules.update(dict.fromkeys(['torch', 'av', 'PIL']))\n"
        f"list(map(__import__, {stage.worker_imports})); pickle.load(sys.stdin.buffer)"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(stage), check=True)


@pytest.mark.parametrize("option", [{"workers": 2}, {"time_limit": 5}, {"memory_limit": 1}])
def test_what_needs_a_worker_is_refused_in_process(option):
    with pytest.raises(SettingsError, match="does not apply to --engine in-process"):
        RunOptions(engine="in-process", **option)


@pytest.mark.slow
def test_this_process_writes_what_a_worker_does_whatever_its_threads(standin, tmp_path):
    sounds = [write_sound(tmp_path / f"{n}.wav", 20 + n, seed=n) for n in range(3)]
    records = [chat([("audio", sound), "q"], "a") for sound in sounds]
    ingest(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "samples")
    model, threads = standin("flamingo").path, torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        for engine in ("in-process", "local"):
            encode(tmp_path / "samples", tmp_path / engine, model=model, engine=engine)
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(threads)
    assert contents(tmp_path / "in-process") == contents(tmp_path / "local")
