"""A sample keeps its side of the validation split while the data around it changes."""

import shutil
import zlib
from collections import Counter

import numpy as np
import pytest

from mmprep.encode.settings import EncodeSettings
from mmprep.encode.stage import EncodeStage, load_encoder
from mmprep.format.identity import identity_of
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import run_stage
from mmprep.pack.catalogue import Catalogue
from mmprep.pack.holdout import field_values, hold_out
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.sample import Image, Sample, Text, Turn
from tests.support.drawn import page, write_encoded
from tests.support.media import write_image
from tests.support.pipeline import chat, ingest, write_jsonl


def held(folders, **settings):
    """For each input, whether each of its samples is held out."""
    inputs, notes = [Input.open(str(folder)) for folder in folders], Counter()
    settings = PackSettings(seq_len=512, **{"validation": 0.3, **settings})
    catalogue = Catalogue(inputs, settings)
    values = field_values(catalogue, inputs, settings.validation_by, notes)
    drawn = hold_out(catalogue, inputs, settings, values, notes)
    return [side.tolist() for side in np.split(drawn, catalogue.source_starts[1:-1])]


def test_other_inputs_and_a_higher_share_move_no_sample_into_training(tmp_path):
    a, more, b = (
        write_encoded(tmp_path / name, [page(2)] * count)
        for name, count in (("a", 50), ("more/a", 51), ("b", 400))
    )
    (alone,) = held([b])
    assert held([a, b])[1] == held([more, b])[1] == held([b, a])[0] == alone
    assert 95 < sum(alone) < 145
    assert (np.array(held([b], validation=0.5)[0]) >= alone).all()
    assert 20 < (np.array(held([b], seed=1)[0]) & alone).sum() < 55, "seeds draw independently"


def test_a_value_keeps_its_side_when_it_gains_samples(tmp_path):
    visits = [page(2, extra={"patient": i % 30}) for i in range(120)]
    few, many = write_encoded(tmp_path / "a", visits[:30]), write_encoded(tmp_path / "b", visits)
    assert held([many], validation_by="patient")[0] == held([few], validation_by="patient")[0] * 4


@pytest.mark.parametrize("seed", range(6))
def test_neither_side_is_left_empty_by_chance(seed, tmp_path):
    assert sum(held([write_encoded(tmp_path, [page(2)] * 2)], validation=0.5, seed=seed)[0]) == 1


def test_samples_keep_their_sides_when_their_dataset_is_reordered_grown_and_moved(
    standin, tmp_path
):
    settings = EncodeSettings(model=standin("qwen2_5_vl").path)
    encoder = load_encoder(settings)

    def sides(folder, records):
        ingest(write_jsonl(folder / "data.jsonl", records), folder / "samples")
        stage = EncodeStage(str(folder / "samples"), settings, encoder)
        run_stage(stage, str(folder / "encoded"), RunOptions(engine="in-process"))
        return held([folder / "encoded"])[0]

    def photos(question):
        return [chat([("image", f"{i}.png"), question], "Yes.") for i in range(15)]

    def named(answer):
        return [chat("Why?", answer, id=f"q{i}") for i in range(15)]

    (old := tmp_path / "old").mkdir()
    for i in range(15):
        write_image(old / f"{i}.png", 28, 28)
    new = shutil.copytree(old, tmp_path / "new")
    plain = [chat("Say a number.", str(i)) for i in range(15)]
    before = sides(old, photos("Day?") + named("No idea.") + plain)
    after = sides(new, (photos("Day?") + named("Mended.") + plain)[::-1] + photos("Night?"))
    assert after == before[::-1] + before[:15]
    assert all(0 < sum(before[start : start + 15]) < 15 for start in (0, 15, 30))


def test_identities_stay_as_users_have_split_by_them():
    def identity(id, part):
        return identity_of(Sample(id, "/data/a.jsonl", 7, [Turn("user", [part])]))

    cached = "/cache/datasets--a--b/snapshots/" + "0" * 40 + "/images/1.jpg"
    for path in ("/data/images/1.jpg", cached):
        assert identity("x", Image(path)) == zlib.crc32(b"images/1.jpg")
    assert identity("x", Image("/data/a.tar", 512, 9, crc32=5)) == 5
    assert identity("x", Text("Hi")) == zlib.crc32(b"x\0Hi")
    assert identity("a.jsonl:7", Text("Hi")) == zlib.crc32(b"Hi")
