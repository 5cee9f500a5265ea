"""Records from Python, and the folders that the `datasets` library writes."""

import io
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import soundfile
from PIL import Image, ImageOps

from mmprep.errors import RunError, SettingsError
from mmprep.ingest.readers import arrow, spooled
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.stage import IngestStage
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import run_stage
from tests.support.media import picture, sound, write_image
from tests.support.pipeline import contents, ingest, rejects
from tests.support.samples import content, printed

FEATURES = {
    "image": datasets.Image(),
    "audio": datasets.Audio(),
    "video": datasets.Video(),
    "question": datasets.Value("string"),
    "answer": datasets.ClassLabel(names=["cat", "dog"]),
    "things": {"kind": datasets.List(datasets.ClassLabel(names=["a", "b"]))},
}


def run(records, out, workers=1, **settings):
    run_stage(
        IngestStage(records, IngestSettings(**settings)), str(out), RunOptions(workers=workers)
    )
    return printed(out)


def media(sample):
    return [content(part) for part in sample["messages"][0]["content"] if "path" in part]


def table(count):
    """Cast from plain columns, since encoding a sound or a video would need torchcodec."""
    rows = [
        {kind: {"bytes": f"\0{kind}{i}".encode(), "path": "x"} for kind in list(FEATURES)[:3]}
        | {"question": f"q{i}", "answer": i % 2, "things": {"kind": [1, -1]}}
        for i in range(count)
    ]
    return datasets.Dataset.from_list(rows).cast(datasets.Features(FEATURES))


def check(samples, numbers):
    assert [media(s) for s in samples] == [
        [f"\0{kind}{i}".encode() for kind in ("image", "video", "audio")] for i in numbers
    ]
    answers = [sample["messages"][1]["content"][0]["text"] for sample in samples]
    assert answers == [("cat", "dog")[i % 2] for i in numbers]
    assert samples[0]["extra"] == {"things": {"kind": ["b", None]}}


def test_every_form_of_a_dataset_gives_its_stored_bytes_and_class_names(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "CHUNK_ROWS", 3)
    monkeypatch.setattr(spooled, "CHUNK_ROWS", 3)
    monkeypatch.setattr(datasets.config, "DEFAULT_MAX_BATCH_SIZE", 2)
    order = [9, 0, 3, 1, 2, 8, 7, 4, 6]
    dataset = table(10).select(order)
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    (tmp_path / "saved" / "cache-1f.arrow").write_bytes(b"what `map` leaves")
    dataset.to_parquet(tmp_path / "a.parquet")
    forms = [tmp_path / "saved", tmp_path.glob("*.parquet"), dataset, dataset.to_iterable_dataset()]
    for number, form in enumerate(forms):
        check(run(form, tmp_path / f"out{number}"), order)


def test_splits_are_never_mixed_unasked(tmp_path):
    both = datasets.DatasetDict(test=table(1), train=table(3))
    both.save_to_disk(tmp_path / "saved")
    for number, form in enumerate([both, tmp_path / "saved"]):
        check(run(form, tmp_path / f"train{number}"), range(3))
        check(run(form, tmp_path / f"both{number}", split=("train", "test")), [0, 1, 2, 0])
        with pytest.raises(SettingsError, match="did you mean 'test'"):
            run(form, tmp_path / "out", split="tests")
    (file,) = (tmp_path / "saved" / "train").glob("*.arrow")
    for lost in (8, 40):
        file.write_bytes(file.read_bytes()[:-lost])
        with pytest.raises(RunError, match="cut short"):
            ingest(tmp_path / "saved", tmp_path / "out")
    file.unlink()
    with pytest.raises(SettingsError, match="lacks data-00000"):
        ingest(tmp_path / "saved", tmp_path / "out")


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("kind", [pa.string(), pa.dictionary(pa.int8(), pa.string())])
def test_arrow_chunks_cross_batches(writer, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "CHUNK_ROWS", 4)
    words = pa.table({"text": pa.array(list("abcdefghijk"), kind)})
    with writer(str(tmp_path / "a.arrow"), words.schema) as file:
        file.write_table(words, 3)
    samples = run(tmp_path / "a.arrow", tmp_path / "out")
    assert "".join(s["messages"][0]["content"][0]["text"] for s in samples) == "abcdefghijk"


def test_images_keep_their_pixels_and_untouched_ones_their_bytes(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = Path(write_image(tmp_path / "a.jpg", exif=exif))
    drawn = Image.open(path)
    drawn.paste((255, 0, 0), (0, 0, 9, 9))
    pixels = np.asarray(picture(20, 10))
    images = [Image.open(path), path, drawn, drawn.convert("CMYK"), drawn.convert("P"), pixels]
    samples = run(({"image": image, "text": "x"} for image in images), tmp_path / "out")
    files = [media(sample)[0] for sample in samples]
    assert files[:2] == [path.read_bytes()] * 2
    for file, image in zip(files[2:], [*images[2:-1], Image.fromarray(pixels)], strict=True):
        ours, theirs = (ImageOps.exif_transpose(i) for i in (Image.open(io.BytesIO(file)), image))
        assert np.array_equal(ours.convert("RGB"), theirs.convert("RGB"))


def test_sounds_and_frames_lose_nothing(tmp_path):
    mono, stereo = sound(0.1).ravel().astype(np.float32), np.float32(sound(0.1, channels=2))
    waves = [mono, mono.tolist(), stereo, stereo.T]
    frames = np.stack([picture(8, 6, seed) for seed in range(3)])
    records = [{"audio": {"array": wave, "sampling_rate": 8000}, "text": "x"} for wave in waves]
    records += [
        {"video": video, "text": "x"} for video in (frames, [*map(Image.fromarray, frames)])
    ]
    *heard, array, listed = run(records, tmp_path / "out")
    for sample, wave in zip(heard, [mono, mono, stereo, stereo], strict=True):
        found, rate = soundfile.read(io.BytesIO(media(sample)[0]), dtype="float32")
        assert rate == 8000 and np.array_equal(found, wave)
    assert np.array_equal(np.load(io.BytesIO(media(array)[0])), frames)
    files = map(content, listed["messages"][0]["content"][0]["frames"])
    assert np.array_equal([Image.open(io.BytesIO(file)) for file in files], frames)


def test_a_bad_record_is_one_reject_and_the_same_records_resume(tmp_path):
    loop = {}
    loop["text"] = loop
    bad = [{"text": "x", "f": print}, {"text": "\ud800"}, {"text": "x", "n": 1 << 70}, loop, None]
    bad += [{"text": "x", "audio": {"array": [1, 2], "sampling_rate": 8000}}]
    records = [*bad, {"text": np.str_("fine"), "score": np.float32(0.5)}]
    assert run(iter(records), tmp_path / "out")[0]["extra"] == {"score": 0.5}
    assert [(r["source"], r["record"]) for r in rejects(tmp_path / "out")] == [
        ("<records>", number + 1) for number in range(len(bad))
    ]
    before = contents(tmp_path / "out")
    run(records, tmp_path / "out")
    assert contents(tmp_path / "out") == before
    with pytest.raises(SettingsError, match="annotations changed"):
        run(records[1:], tmp_path / "out")


def test_tables_transforms_and_endless_generators(tmp_path):
    plain = {"text": ["a", "b"], "n": [1, None]}
    upper = datasets.Dataset.from_dict({"word": ["A", "B"]})
    upper.set_transform(lambda batch: {"text": [word.lower() for word in batch["word"]]})
    endless = ({"text": chr(code)} for code in range(97, 10**12))
    for number, form in enumerate([pd.DataFrame(plain), pa.table(plain), upper, endless]):
        samples = run(form, tmp_path / f"out{number}", limit=2)
        assert [s["messages"][0]["content"][0]["text"] for s in samples] == ["a", "b"]
    with pytest.raises(SettingsError, match="not one record"):
        run({"text": "a"}, tmp_path / "out")


def test_finevision_rows_keep_their_ratings(tmp_path):
    ratings = {"relevance_ratings": [5, 2], "relevance_min": 2}
    exchanges = [{"user": f"q{i}", "assistant": f"a{i}"} for i in range(2)]
    images = [Image.fromarray(np.asarray(picture(8, 8, seed))) for seed in range(2)]
    rows = [
        {"images": shown, "texts": exchanges, "source": "s", **ratings} for shown in (images, [])
    ]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    shown, bare = run(tmp_path / "a.parquet", tmp_path / "out")
    assert [len(media(shown)), len(media(bare))] == [2, 0]
    for sample in (shown, bare):
        assert [t["content"][-1]["text"] for t in sample["messages"]] == ["q0", "a0", "q1", "a1"]
        assert sample["extra"] == {"source": "s", **ratings}
