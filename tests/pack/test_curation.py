"""--where, --dedup and --decontaminate, against what each file was made as."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

from mmprep import api
from mmprep.errors import SettingsError
from mmprep.pack.mixture import Input
from tests.support import lookalikes
from tests.support.checkpoints import WHISPER
from tests.support.inspecting import HOSTILE, inspect, section
from tests.support.media import all_frames, picture, write_image, write_sound, write_video
from tests.support.pipeline import (
    ROOT,
    chat,
    command,
    contents,
    encode,
    encoded,
    ingest,
    pack,
    read_stored,
    write_jsonl,
)
from tests.support.recipes import run_here

TRAINS = "If a train leaves at nine and covers forty miles an hour, when does it arrive?"
INSTRUCTION = "\nAnswer with the letter of the right option from the choices, and nothing else."


def ids(folder):
    return sorted(d["id"] for row in read_stored(folder) for d in row["meta.json"]["documents"])


def listed(folder, *columns):
    table = pq.read_table(folder / "unselected.parquet").to_pylist()
    return sorted(tuple(row[name] for name in ("id", *columns)) for row in table)


def measures(folder):
    return pq.read_table(folder / "measures").to_pylist()


@pytest.fixture(scope="module")
def data(tmp_path_factory, standin):
    folder = tmp_path_factory.mktemp("curation")
    for name, seed in (("cat", 1), ("dog", 2), ("exam", 3)):
        write_image(folder / f"{name}.png", 320, 240, seed)
        shutil.copy(folder / f"{name}.png", folder / f"{name}-again.png")
        picture(320, 240, seed).resize((200, 150)).save(folder / f"{name}.jpg", quality=80)
    Image.new("RGB", (1, 1), "red").save(folder / "dot.png")
    Image.new("RGB", (90, 60), "white").save(folder / "white.png")

    def asks(id, files, question="What is it?", answer="A pet.", **fields):
        shown = [("image", folder / name) for name in files.split()]
        return chat([*shown, question], answer, id=id, **fields)

    first = [
        asks("cat", "cat.png", score=5),
        asks("cat-again", "cat-again.png", score=1),
        asks("cat-other-question", "cat.jpg", "Which colour?"),
        asks("dog", "dog.png"),
        asks("both", "cat.png dog.png"),
        asks("both-turned", "dog.png cat.png"),
        asks("dot", "dot.png"),
        asks("white", "white.png", "And this?"),
        asks("leak", "exam-again.png", "Describe."),
        asks("text", "", "Say yes." + INSTRUCTION, "Yes."),
    ]
    second = [
        asks("cat-small", "cat.jpg", "what  is it?"),
        asks("both-small", "cat.jpg dog.jpg"),
        asks(HOSTILE, "exam.jpg", HOSTILE),
        asks("leak-text", "", f"Think first. {TRAINS.upper()} Be brief.", "At ten."),
        asks("text-again", "", "Say yes." + INSTRUCTION, "Yes."),
    ]
    questions = [chat([("image", folder / "exam.png"), "What is it?"], id="picture")]
    questions += [chat(TRAINS + INSTRUCTION, id="train")]
    questions += [chat([("image", folder / "white.png"), "Which?" + INSTRUCTION])] * 5
    encoded(folder / "a", first, standin("qwen2_5_vl").path)
    encoded(folder / "b", second, standin("qwen2_5_vl").path, max_pixels=8000, store="compact")
    ingest(write_jsonl(folder / "exam.jsonl", questions), folder / "asked", format="prompt")
    encode(folder / "asked", folder / "exam", model=standin("idefics3").path, targets="none")
    return folder


def packed(data, output, **settings):
    return pack([data / "a/encoded", data / "b/encoded"], output, seq_len=1024, **settings)


@pytest.mark.parametrize(
    ("settings", "more"),
    [
        ({"dedup": "exact"}, []),
        ({"dedup": "near", "max_distance": 0}, []),
        ({"dedup": "near"}, [("both-small", "both"), ("cat-small", "cat")]),
    ],
)
def test_a_duplicate_has_the_same_media_and_the_same_text(data, tmp_path, settings, more):
    counts = packed(data, tmp_path, **settings).counts
    expected = sorted([("cat-again", "cat"), ("text-again", "text"), *more])
    assert listed(tmp_path, "match_id") == expected
    assert not set(ids(tmp_path)) & dict(expected).keys()
    assert (counts.read, counts.unselected) == (15, len(expected))
    assert len(ids(tmp_path)) == counts.kept


def test_the_copy_that_stays_is_one_that_the_filters_have_left(data, tmp_path):
    packed(data, tmp_path, dedup="exact", where="score != 5")
    assert "cat-again" in ids(tmp_path)
    assert ("cat", "--where", "score != 5") in listed(tmp_path, "reason", "matched")


def test_leaks_are_left_out_counted_and_shown_beside_what_they_match(data, tmp_path):
    benchmarks = [f"quiz={data / 'exam'}", str(data / "exam")]
    manifest = packed(data, tmp_path / "shards", decontaminate=benchmarks)
    leaks = [(HOSTILE, "media", "picture"), ("leak", "media", "picture")]
    leaks += [("leak-text", "text", "train")]
    assert listed(tmp_path / "shards", "matched", "match_id") == sorted(leaks * 2)
    assert manifest.counts.unselected == 3 == 15 - len(ids(tmp_path / "shards"))
    for name in ("quiz", "exam"):
        assert manifest.notes[f"left out by --decontaminate {name}"] == 3

    inspect(tmp_path / "shards", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    pairs = page.partition('id="matches"')[2].partition("</section>")[0].split('class="pair"')[1:]
    assert len(pairs) == 6 and "<script" not in page
    assert all(
        "<img" in side for side in pairs[0].split("<article")[1:]
    ) and "data.jsonl:3 · b" in pairs[0].replace("</span>", "")


@pytest.mark.parametrize(
    ("test", "gone"),
    [
        ("not blank", ["dot", "white"]),
        ("images == 0 or min(side) >= 60", ["dot"]),
        ("not (images == 1 and width == 200 and dataset == 'a')", ["cat-other-question"]),
        ("not score < 3", ["cat-again"]),
        ("characters < 100", ["leak-text"]),
    ],
)
def test_where_tests_the_source_and_the_record(data, tmp_path, test, gone):
    test += " or max(width) == 200 and dataset == 'b'"
    packed(data, tmp_path, where=test)
    assert [id for (id,) in listed(tmp_path)] == gone
    assert len(ids(tmp_path)) == 15 - len(gone)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("widht > 3", "no record has a field 'widht'.*did you mean 'width'"),
        ("width > 3", r"data.jsonl:5: .*\[320, 320\]"),
        ("tokens < 0", "nothing is left to train on: .* 15 by --where tokens < 0"),
    ],
)
def test_a_wrong_test_is_refused(data, tmp_path, test, message):
    with pytest.raises(SettingsError, match=message):
        packed(data, tmp_path, where=test)


def test_samples_that_fail_for_lack_of_a_measure_are_pointed_out(data, tmp_path):
    notes = packed(data, tmp_path, where="min(side) >= 60").notes
    assert [count for note, count in notes.items() if "side == null" in note] == [3]


def test_copies_of_a_picture_stay_on_one_side(data, tmp_path):
    def parted(seed, **settings):
        packed(data, tmp_path / str(seed), validation=0.4, seed=seed, overwrite=True, **settings)
        return len({"leak", HOSTILE} & set(ids(tmp_path / str(seed)))) == 1

    assert any(parted(seed, max_distance=0) for seed in range(6))
    assert not any(parted(seed) for seed in range(6))
    held = Input.open(str(data / "b/encoded"), held_out=True)
    pack([data / "a/encoded", held], tmp_path / "held", seq_len=1024, dedup="exact")
    assert ids(tmp_path / "held") == ["dot", "white"]
    assert len(ids(tmp_path / "held/validation")) == 5


def test_inspect_gives_the_distributions(data):
    rows = {row[0]: row for row in section(inspect(data / "a/encoded"), "Measures") if row}
    assert (rows["width"][1], rows["width"][2], rows["width"][-1]) == ("11", "1", "320")


def test_folders_of_the_first_release_are_refused_with_the_fix(tmp_path):
    old = ROOT / "tests/fixtures/format-1/encoded"
    for settings in ({"dedup": "exact"}, {"where": "not blank"}, {"decontaminate": str(old)}):
        with pytest.raises(SettingsError, match="--overwrite --no-reuse"):
            pack(old, tmp_path, seq_len=1024, mix_roles=True, **settings)
    assert (
        pack(old, tmp_path, seq_len=1024, mix_roles=True, where="tokens > 0").counts.unselected == 0
    )


def test_recipes_keep_where_and_dedup_for_ingest(data, tmp_path, standin):
    def run(keys):
        (tmp_path / "r.yaml").write_text(
            f"{{output: out, seq_len: 1024, model: {standin('qwen2_5_vl').path}, {keys}, datasets: "
            f"{{a: {{files: {data / 'a/data.jsonl'}}}, exam: {{files: {data / 'exam.jsonl'}, "
            "format: prompt, targets: none, weight: 0, where: null}}}"
        )
        return run_here(tmp_path / "r.yaml")

    released = "where: 'len(messages) == 2', dedup: true"
    manifest, _ = run(released)
    assert (manifest.settings["where"], manifest.settings["dedup"]) == ([], None)
    _, ran = run(f"{released}, pack_where: not blank, pack_dedup: near, decontaminate: exam")
    assert ran == ["pack"]
    assert listed(tmp_path / "out/shards") == [("dot",), ("leak",), ("white",)]


def test_precompute_carries_the_measures_over(data, tmp_path):
    api.precompute(data / "a/encoded", tmp_path, features=True, engine="in-process", quiet=True)
    assert contents(tmp_path / "measures") == contents(data / "a/encoded/measures") != {}


@pytest.mark.long
def test_a_model_without_a_chat_measures_as_any_other(tmp_path, standin):
    sounds = [write_sound(tmp_path / f"{n}.wav", n, 22050) for n in (2, 12)]
    records = [{"audio_filepath": sound, "text": "A tone."} for sound in sounds]
    expected = measures(encoded(tmp_path / "chat", records, standin("flamingo").path))
    assert [row["duration"] for row in expected] == [[2], [12]]
    assert measures(encoded(tmp_path / "whisper", records, WHISPER, language="en")) == expected


@pytest.mark.long
def test_the_duration_is_that_of_a_sound_that_the_model_cuts_short(tmp_path, standin):
    records = [chat([("audio", write_sound(tmp_path / "a.wav", 45))], "A tone.")]
    assert measures(encoded(tmp_path, records, standin("qwen2_audio").path))[0]["duration"] == [45]


@pytest.mark.long
def test_the_workers_change_no_byte(data, tmp_path):
    settings = {"dedup": "near", "decontaminate": str(data / "exam"), "shard_mb": 0.3}
    for workers in (1, 2):
        packed(data, tmp_path / str(workers), workers=workers, **settings)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    assert command("verify", tmp_path / "2").returncode == 0


@pytest.mark.long
def test_measures_describe_the_source_whatever_the_model_takes(tmp_path, standin):
    video = write_video(tmp_path / "v.mp4", frames=40, fps=10)
    image = write_image(tmp_path / "i.png", 150, 100)
    records = [{"video": video, "caption": "a"}, {"image": image, "caption": "b"}]
    qwen = standin("qwen2_5_vl").path
    expected = measures(encoded(tmp_path / "a", records, qwen, max_frames=4))
    assert [(row["duration"], row["fps"]) for row in expected] == [([4], [10]), ([None], [None])]
    assert (expected[1]["height"], expected[1]["width"]) == ([100], [150])
    for name, model, settings in (
        ("frames", qwen, {"fps": 5, "image_as_video": 2, "store": "compact"}),
        ("generic", qwen, {"processor_arg": "do_resize=true"}),
        ("generation", f"{standin('text').path}@16", {"generate": "video"}),
    ):
        assert measures(encoded(tmp_path / name, records, model, **settings)) == expected, name


def test_an_update_gives_the_measures_of_a_cold_run(tmp_path, standin):
    video = write_video(tmp_path / "v.mp4", frames=12)
    image, qwen = write_image(tmp_path / "i.png"), standin("qwen2_5_vl").path
    records = [{"video": video, "caption": "a"}, {"image": image, "caption": "b"}]
    encoded(tmp_path / "a", records, qwen, max_frames=4)
    # Taken over in another order, and then recalled from the store for another text.
    for changed in (records[::-1], [{**record, "caption": "c"} for record in records]):
        write_jsonl(tmp_path / "a/data.jsonl", changed)
        ingest(tmp_path / "a/data.jsonl", tmp_path / "a/samples", overwrite=True)
        for name, reuse in (("a/encoded", True), ("cold", False)):
            options = {"max_frames": 4, "overwrite": True, "reuse": reuse}
            encode(tmp_path / "a/samples", tmp_path / name, model=qwen, **options)
        assert contents(tmp_path / "a/encoded/measures") == contents(tmp_path / "cold/measures")


def test_copies_of_clips_are_found(tmp_path, standin):
    for name, seed in (("a", 0), ("b", 50)):
        frames = [np.asarray(picture(128, 96, seed + n // 4)) for n in range(16)]
        data = lookalikes.transcoded(frames, 8, 1, "mp4", "libx264", preset="ultrafast")
        (tmp_path / f"{name}.mp4").write_bytes(data)
    copy = lookalikes.transcoded(
        all_frames(tmp_path / "a.mp4")[0], 8, 0.75, "avi", "mpeg4", qmax="3"
    )
    (tmp_path / "a.avi").write_bytes(copy)
    names = ["a.mp4", "b.mp4", "a.avi"]
    records = [chat([("video", tmp_path / name)], "A clip.", id=name) for name in names]
    folder = encoded(tmp_path, records, standin("qwen2_5_vl").path)
    pack(folder, tmp_path / "shards", seq_len=1024, dedup="near")
    assert listed(tmp_path / "shards", "match_id") == [("a.avi", "a.mp4")]


def test_copies_of_sounds_are_found_and_silence_is_seen(tmp_path, standin):
    def syllables(seed):
        random = np.random.default_rng(seed)
        pitch, level = (random.uniform(*span, 12).repeat(3200) for span in ((150, 900), (0, 0.5)))
        return (np.sin(2 * np.pi * pitch.cumsum() / 16000) * level).astype(np.float32)

    for name, wave in (("a", syllables(0)), ("b", syllables(1)), ("silent", syllables(2) / 1000)):
        soundfile.write(tmp_path / f"{name}.wav", wave, 16000)
    copies = lookalikes.sound_copies(syllables(0), 16000)
    for name, data in copies.items():
        (tmp_path / name).write_bytes(data)
    names = ["a.wav", "b.wav", "silent.wav", *copies]
    records = [chat([("audio", tmp_path / name)], "A tune.", id=name) for name in names]
    folder = encoded(tmp_path, records, standin("flamingo").path)
    pack(folder, tmp_path / "shards", seq_len=1024, dedup="near", where="not silent")
    assert ids(tmp_path / "shards") == ["a.wav", "b.wav"]
