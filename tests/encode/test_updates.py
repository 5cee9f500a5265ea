"""When data changes, `encode` redoes only what it must, and gives what a cold run gives."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmprep import api
from mmprep.encode import parts
from mmprep.encode.settings import EncodeSettings
from mmprep.encode.stage import EncodeStage, load_encoder
from mmprep.errors import RunError, SettingsError
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import plan_stage, run_share, run_stage
from mmprep.media.image import ImageFile
from tests.support.media import write_image, write_video
from tests.support.pipeline import ROOT, chat, contents, ingest, pack, read_stored, write_jsonl

loaded = cache(load_encoder)


class Project:
    """Three annotation files, and so three parts. It watches what is decoded and tokenised."""

    def __init__(self, folder, model, monkeypatch):
        self.folder, self.settings = folder, {"model": model}
        self.images = [Path(write_image(folder / f"{i}.png", 112, 84, seed=i)) for i in range(9)]
        self.records = [self.ask(image, f"What is {image.stem}?") for image in self.images]
        self.decoded, self.tokenised = Counter(), 0
        pixels, encode_sample = ImageFile.pixels, parts.encode_sample

        def counted_pixels(image):
            self.decoded[Path(image._name).name] += 1
            return pixels(image)

        def counted_sample(*arguments):
            self.tokenised += 1
            return encode_sample(*arguments)

        monkeypatch.setattr(ImageFile, "pixels", counted_pixels)
        monkeypatch.setattr(parts, "encode_sample", counted_sample)

    def ask(self, image, question, answer="A picture."):
        return chat([("image", image), question], answer)

    def step(self, name="encoded"):
        settings = EncodeSettings(**self.settings)
        samples = str(self.folder / "samples")
        return EncodeStage(samples, settings, loaded(settings)), str(self.folder / name)

    def ingest(self):
        third = -(-len(self.records) // 3)
        groups = [self.records[i * third :][:third] for i in range(3)]
        files = [write_jsonl(self.folder / f"{i}.jsonl", some) for i, some in enumerate(groups)]
        ingest(files, self.folder / "samples", overwrite=True)

    def encode(self, name="encoded", **options):
        """Gives the files that were decoded, and how many samples were tokenised."""
        self.ingest()
        step = self.step(name)
        self.decoded, self.tokenised = Counter(), 0
        run_stage(*step, RunOptions(**{"engine": "in-process", "overwrite": True, **options}))
        return sorted(self.decoded.elements()), self.tokenised

    def assert_equals_a_cold_run(self):
        shutil.rmtree(self.folder / "cold", ignore_errors=True)
        self.encode("cold")
        warm, cold = (
            {name: data for name, data in contents(self.folder / side).items() if "part" in name}
            for side in ("encoded", "cold")
        )
        assert warm == cold
        warm, cold = (read_stored(self.folder / side) for side in ("encoded", "cold"))
        for ours, theirs in zip(warm, cold, strict=True):
            for name in (name for name in theirs if name.startswith("media-")):
                assert np.array_equal(ours[name], theirs[name])

    def size(self, name="encoded"):
        return sum(path.stat().st_size for path in (self.folder / name).glob("media/*"))


@pytest.fixture
def project(tmp_path, standin, monkeypatch):
    return Project(tmp_path, standin("qwen2_5_vl").path, monkeypatch)


def test_only_what_changed_is_redone(project):
    assert project.encode() == (sorted(image.name for image in project.images), 9)
    assert project.encode() == ([], 0)

    records = project.records
    records[0]["messages"][1]["content"][0]["text"] = "A mended answer."
    records.insert(2, project.ask(write_image(project.folder / "new.png", seed=77), "New?"))
    del records[1]
    records[3], records[4] = records[4], records[3]
    assert project.encode() == (["new.png"], 2)
    project.assert_equals_a_cold_run()


def test_a_replaced_file_is_noticed_even_with_its_old_size_and_time(project):
    path = project.folder / "plain.bmp"
    Image.new("RGB", (56, 56), "red").save(path)
    project.records[4] = project.ask(path, "Which colour?")
    project.encode()
    before = path.stat()
    Image.new("RGB", (56, 56), "blue").save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(SettingsError, match=r"media files were replaced .* Add --overwrite"):
        project.encode(overwrite=False)
    assert project.encode() == (["plain.bmp"], 1)
    pixels = read_stored(project.folder / "encoded")[4]["media-00000-pixels.npy"]
    assert (pixels == [0, 0, 255]).all()


def test_a_replaced_frame_of_a_folder_is_noticed(project):
    (frames := project.folder / "frames").mkdir()
    for number in range(4):
        Image.new("RGB", (56, 56), "red").save(frames / f"{number}.png")
    project.records[0] = chat([("video", frames), "What?"], "Red.")
    project.encode()
    Image.new("RGB", (56, 56), "blue").save(frames / "0.png")
    assert project.encode()[1] == 1
    assert (
        read_stored(project.folder / "encoded")[0]["media-00000-pixels.npy"][0] == [0, 0, 255]
    ).all()


def test_files_that_were_only_touched_or_moved_are_not_decoded(project, tmp_path):
    project.encode()
    os.utime(project.images[0])
    assert project.encode() == ([], 1)

    (moved := tmp_path / "elsewhere").mkdir()
    project.images = [shutil.copy(image, moved) for image in project.images]
    project.records = [project.ask(image, "What?") for image in project.images]
    shutil.copytree(tmp_path / "encoded", moved / "encoded")
    project.folder = moved
    assert project.encode() == ([], 9)


def test_a_folder_stays_current_once_all_its_media_is_deleted(project):
    project.encode()
    for image in project.images:
        image.unlink()
    assert run_stage(*project.step()).counts.kept == 9


@pytest.mark.parametrize(
    "change",
    [{"template": "chatml_direct"}, {"system": "Be brief."}, {"targets": "all"}, {"max_frames": 8}],
)
def test_settings_that_leave_images_alone_decode_none(change, project):
    project.encode()
    project.settings |= change
    assert project.encode() == ([], 9)
    project.assert_equals_a_cold_run()


def test_another_budget_or_no_reuse_decodes_all(project):
    project.encode()
    project.settings["max_pixels"] = 3136
    assert len(project.encode()[0]) == 9
    project.assert_equals_a_cold_run()
    with pytest.raises(SettingsError, match="--no-reuse is given"):
        project.encode(reuse=False, overwrite=False)
    assert len(project.encode(reuse=False)[0]) == 9


def test_an_item_is_decoded_and_stored_once_across_parts_and_pairs(project):
    project.encode("single")
    project.records = [project.ask(i, f"Question {n}?") for n in range(5) for i in project.images]
    pair = project.ask(project.images[0], "Which?")
    chosen = pair["messages"].pop()
    project.records.append(pair | {"chosen": [chosen], "rejected": [{**chosen, "content": "No."}]})
    project.records.append(chat([*(("image", i) for i in project.images[:2]), "Both?"], "Yes."))
    assert project.encode() == (sorted(image.name for image in project.images), 47)
    assert project.size() <= 1.01 * project.size("single")
    for record in read_stored(project.folder / "encoded")[:45]:
        number = (record["meta.json"]["documents"][0]["record"] - 1, record["__key__"][:6])
        original = Image.open(project.images[(number[0] + 16 * int(number[1])) % 9])
        assert np.array_equal(record["media-00000-pixels.npy"][0], original)


def test_an_item_with_two_geometries_is_kept_in_both(project):
    project.settings["total_pixels"] = 112 * 84
    first, second = project.images[:2]
    both = chat([("image", first), ("image", second), "Both?"], "Yes.")
    project.records = [project.ask(first, "A?"), both, project.ask(first, "B?"), both]
    assert project.encode()[0] == ["0.png", "0.png", "1.png"]
    shapes = [
        r["media-00000-pixels.npy"].shape[1:3] for r in read_stored(project.folder / "encoded")
    ]
    assert shapes == [(84, 112), (56, 56)] * 2


def test_copies_under_other_names_are_stored_once(project):
    project.encode("single")
    copies = [shutil.copy(image, image.with_stem(f"copy{image.stem}")) for image in project.images]
    project.records += [project.ask(copy, "And this?") for copy in copies]
    project.encode()
    assert project.size() <= 1.15 * project.size("single")
    project.settings["system"] = "Be brief."
    assert project.encode() == ([], 18)


def test_drawn_frames_follow_from_the_record_not_from_its_place(project):
    film = write_video(project.folder / "film.mp4", frames=60)
    project.settings |= {"frame_sampling": "segments", "min_frames": 4, "max_frames": 4}
    project.records = [chat([("video", film), f"Question {n}?"], "A film.") for n in range(6)]

    def frames(name):
        project.encode(name)
        records = read_stored(project.folder / name)
        return [record["meta.json"]["media"][0]["frame_indices"] for record in records]

    drawn = frames("encoded")
    assert len({tuple(indices) for indices in drawn}) > 3
    project.records.reverse()
    assert frames("encoded") == frames("cold") == drawn[::-1]


def test_space_that_nothing_uses_is_given_back(project):
    project.encode()
    project.records = project.records[::3]
    assert project.encode() == ([], 0)
    project.assert_equals_a_cold_run()
    assert project.size() <= project.size("cold")
    project.records = [chat("Text?", "Yes.")] * 3
    project.encode()
    assert not (project.folder / "encoded" / "media").exists()


def test_what_is_damaged_or_deleted_is_made_again(project):
    project.encode()
    folder = project.folder / "encoded"
    data = (folder / "part-000000.bin").read_bytes()
    (folder / "part-000000.bin").write_bytes(data.replace(b"0.jsonl", b"x.jsonl", 1))
    assert project.encode()[1] == 1
    max(folder.glob("media/*.tar"), key=lambda path: path.stat().st_size).unlink()
    decoded, tokenised = project.encode()
    assert (len(decoded), tokenised) == (3, 3)
    project.assert_equals_a_cold_run()


def test_a_failed_update_leaves_the_old_output_and_its_own_work(project):
    project.encode()
    before = contents(project.folder / "encoded")
    for image in project.images[:4]:
        write_image(image, seed=50 + int(image.stem))
    project.images[8].write_text("<html>")
    with pytest.raises(RunError, match="--strict"):
        project.encode(strict=True)
    assert before.items() <= contents(project.folder / "encoded").items()
    assert pack(project.folder / "encoded", project.folder / "shards", seq_len=256).counts.kept == 9

    write_image(project.images[8], seed=99)
    assert project.encode()[0] == ["8.png"]
    project.assert_equals_a_cold_run()


def test_the_tasks_of_a_job_array_decode_a_shared_item_once(project, monkeypatch):
    project.records = [project.ask(i, f"Question {n}?") for n in range(3) for i in project.images]
    project.ingest()
    options = RunOptions(engine="in-process")
    plan_stage(*project.step(), options)
    with monkeypatch.context() as patch:
        patch.setattr(
            "mmprep.encode.stage.survey_tables", None
        )  # The plan has looked at the files.
        for share in (2, 1, 0):
            run_share(*project.step(), (share, 3), options)
    run_stage(*project.step(), options)
    assert (set(project.decoded.values()), project.tokenised) == ({1}, 27)
    project.assert_equals_a_cold_run()


def test_a_survey_in_several_processes_finds_the_same(project, monkeypatch):
    project.encode()
    monkeypatch.setattr("mmprep.encode.survey._WORTH_A_PROCESS", 1)
    stage, folder = project.step()
    stage.expect(folder, RunOptions(workers=2))
    alone = project.step()[0]
    assert stage.survey().dump() == alone.survey().dump()


def test_a_dry_run_says_how_much_is_redone(project):
    project.ingest()
    recipe = project.folder / "recipe.yaml"
    recipe.write_text(
        f"model: {project.settings['model']}\nseq_len: 256\noutput: out\n"
        "datasets:\n  a:\n    files: '*.jsonl'\n"
    )
    api.run(recipe, engine="in-process", quiet=True)
    before = contents(project.folder / "out")
    write_image(project.images[0], seed=50)
    project.records[5]["messages"][1]["content"][0]["text"] = "A mended answer."
    project.ingest()
    told = str(api.dry_run(recipe))
    assert "encode of a redoes 2 of 9 samples, and decodes media for 1." in told
    assert contents(project.folder / "out") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "seeds"),
    [
        ("array", "3"),
        pytest.param("local", " ".join(map(str, range(10, 20))), marks=pytest.mark.long, id="many"),
        pytest.param(
            "array", " ".join(map(str, range(40, 44))), marks=pytest.mark.long, id="arrays"
        ),
        pytest.param("ray", "4", marks=pytest.mark.long),
    ],
)
def test_any_edits_runs_and_kills_end_in_a_cold_runs_shards(how, seeds, standin, tmp_path):
    model = standin("qwen2_5_vl").path
    line = [sys.executable, "-m", "tests.support.updates", tmp_path, model, how, *seeds.split()]
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    printed = subprocess.run(line, cwd=ROOT, env=one_thread, check=True, stdout=subprocess.PIPE)
    assert int(printed.stdout.split()[-1]) >= 2 * len(seeds.split())
