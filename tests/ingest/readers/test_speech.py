"""Kaldi's data folders and lhotse's manifests, whose records are joined from several files."""

import gzip
import json
import zipfile

import kaldiio
import numpy as np
import pytest
import soundfile

from mmprep.errors import SettingsError
from tests.support.pipeline import ingest, rejects, write_files
from tests.support.samples import outline, printed, records_in

KALDI = {
    "wavs/r.wav": "",
    "data/train/wav.scp": "r wavs/r.wav\nunused wavs/r.wav\n",
    "data/train/segments": "u1 r 1.0 2.5\r\n\r\nu2\tr 3 -1\r\n",
    "data/train/text": "u2 TWO\nu1 ONE  1\nu9 NINE\n",
    "data/train/utt2spk": "u1 ann\nu2 ann\n",
    "data/train/feats.scp": "u1 a.ark:5\n",
    "data/train/split2/1/wav.scp": "r wavs/r.wav\n",
}
CLIPS = {
    "u1": ["document: [audio r.wav clip=(1.0, 2.5)] ONE  1"],
    "u2": ["document: [audio r.wav clip=(3.0, None)] TWO"],
}


def shown(files, tmp_path, **settings):
    ingest(files, tmp_path / "out", overwrite=True, max_rejects=1, **settings)
    samples = printed(tmp_path / "out")
    assert len({sample["id"] for sample in samples}) == len(samples)
    return {sample["id"]: outline(sample) for sample in samples}


@pytest.mark.parametrize("named", ["", "wav.scp", "segments", "*"])
def test_each_segment_is_a_clip_with_its_transcript(named, tmp_path):
    folder = write_files(tmp_path, KALDI) / "data" / "train"
    assert shown(folder / named, tmp_path, strict=True) == CLIPS


def test_the_clips_are_those_that_kaldiio_cuts(tmp_path, monkeypatch):
    monkeypatch.chdir(
        write_files(tmp_path, KALDI | {"data/train/segments": "u1 r .25 0.5\nu2 r 1 -1"})
    )
    soundfile.write("wavs/r.wav", wave := np.arange(16000, dtype=np.int16), 8000)
    theirs = kaldiio.load_scp("data/train/wav.scp", segments="data/train/segments")
    found = dict(records_in("data/train")).values()
    assert [record["id"] for record in found] == list(theirs)
    for record in found:
        start, end = (time and round(time * 8000) for time in record["clip"])
        assert np.array_equal(wave[start:end], theirs[record["id"]][1])


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"segments": "u9 gone 0 1"}, "wav.scp has no line for 'gone'"),
        ({"segments": "u3 r 0 1"}, "text has no line for 'u3'"),
        ({"segments": "u9 r 0 1", "text": "u9 OTHER"}, "two different lines for 'u9'"),
        ({"segments": "u9 r 0,5 1,5"}, "is not UTTERANCE RECORDING START END"),
        ({"segments": "u9 r 2 1"}, "[2.0, 1.0]"),
        ({"segments": "u9 c 0 1", "wav.scp": "c sox a.sph -t wav - |"}, "never run"),
    ],
)
def test_a_segment_that_cannot_be_joined_is_one_reject(more, cause, tmp_path):
    longer = {f"data/train/{name}": KALDI[f"data/train/{name}"] + more[name] for name in more}
    assert shown(write_files(tmp_path, KALDI | longer) / "data", tmp_path) == CLIPS
    (reject,) = rejects(tmp_path / "out")
    assert (reject["source"], reject["record"]) == (f"{tmp_path}/data/train/segments", 4)
    assert cause in reject["message"]


@pytest.mark.parametrize("name", ["wav.scp", "text"])
def test_unused_lines_are_counted_and_an_edit_is_noticed(name, tmp_path):
    folder = write_files(tmp_path, KALDI) / "data" / "train"
    notes = ingest(folder, tmp_path / "out").notes
    assert notes[f"line(s) of {folder}/{name} that no utterance uses"] == 1
    (folder / name).write_text("x y\n" + (folder / name).read_text())
    with pytest.raises(SettingsError, match="changed"):
        ingest(folder, tmp_path / "out")


def test_a_list_in_a_zip_is_not_read_without_its_segments(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("wav.scp", "segments"):
            archive.writestr(name, KALDI[f"data/train/{name}"])
    with pytest.raises(SettingsError, match="with the segments beside it; unpack"):
        ingest(tmp_path / "a.zip" / "wav.scp", tmp_path / "out")


def recording(name, *channels, kind="file", **more):
    """With a source for each list of channels."""
    sources = [
        {"type": kind, "channels": held, "source": f"wavs/{name}{i or ''}.wav"}
        for i, held in enumerate(channels or [[0]])
    ]
    return {"id": name, "sources": sources, "sampling_rate": 8000, "duration": 9.0, **more}


def supervision(name, start=0, duration=9.0, **more):
    return {"id": "u1", "recording_id": name, "start": start, "duration": duration, **more}


def lines(*records):
    return gzip.compress("\n".join(map(json.dumps, records)).encode())


SUPERVISIONS = [
    supervision("r", 1.1, 2.2, text="ONE", channel=0, speaker="ann"),
    supervision("r", id="u2", text="ALL"),
]
LHOTSE = {
    "wavs/r.wav": "",
    "data/x_recordings_train.jsonl.gz": lines(recording("r")),
    "data/x_supervisions_train.jsonl.gz": lines(*SUPERVISIONS),
}
JOINED = {
    "u1": ["document: [audio r.wav clip=(1.1, 3.3)] ONE"],
    "u2": ["document: [audio r.wav] ALL"],
}


@pytest.mark.parametrize("named", ["", "*", "*_recordings_*", "*_supervisions_*"])
def test_each_supervision_is_a_clip_of_its_recording(named, tmp_path):
    assert shown(write_files(tmp_path, LHOTSE) / "data" / named, tmp_path, strict=True) == JOINED
    assert printed(tmp_path / "out")[0]["extra"] == {"speaker": "ann"}


def test_manifests_of_other_names_are_named_together(tmp_path):
    files = {"wavs/r.wav": "", "audio.json": [recording("r")], "turns.json": SUPERVISIONS}
    write_files(tmp_path, files)
    assert shown([tmp_path / "turns.json", tmp_path / "audio.json"], tmp_path) == JOINED
    for name, other in (("turns.json", "recordings"), ("audio.json", "supervisions")):
        with pytest.raises(SettingsError, match=f"name the file of their {other} too"):
            shown(tmp_path / name, tmp_path)
    with pytest.raises(SettingsError, match=r"audio\.json holds lhotse's recordings"):
        shown([write_files(tmp_path, LHOTSE) / "data", tmp_path / "audio.json"], tmp_path)


def test_cuts_of_the_same_name_would_repeat_the_supervisions(tmp_path):
    write_files(tmp_path, LHOTSE | {"data/x_cuts_train.jsonl.gz": lines({"type": "MonoCut"})})
    with pytest.raises(SettingsError, match="name only the cuts, or only the supervisions"):
        shown(tmp_path / "data", tmp_path)


@pytest.mark.parametrize(
    ("heard", "said", "read"),
    [
        (recording("r", [0], [1]), {"channel": 1}, {"audio": "wavs/r1.wav"}),
        (recording("r", [0, 1]), {"channel": [0, 1]}, {"audio": "wavs/r.wav"}),
        (recording("r", [0, 1]), {}, {"audio": "wavs/r.wav", "channel": 0}),
        (recording("r", [0], [2, 5]), {"channel": 5}, {"audio": "wavs/r1.wav", "channel": 1}),
        (
            recording("r", [0], [1]),
            {"channel": [0, 1]},
            {"audio_filepath": ["wavs/r.wav", "wavs/r1.wav"]},
        ),
        (recording("r", transforms=[{"name": "Resample"}]), {}, {"audio": "wavs/r.wav"}),
        (
            recording("r"),
            {"custom": {"task": "ast"}},
            {"audio": "wavs/r.wav", "task": "ast", "custom": {"task": "ast"}},
        ),
        (recording("r", transforms=[{"name": "Speed"}]), {}, "the transform 'Speed'"),
        (recording("r", [0, 1, 2]), {"channel": [0, 1]}, "a choice of the channels [0, 1]"),
        (recording("r"), {"channel": 1}, "has no channel 1"),
        (recording("r", kind="command"), {}, "commands are never run"),
        (recording("other"), {}, "has no recording 'r'"),
        (recording("r"), {"start": -1}, "no stretch of the recording"),
    ],
)
def test_the_sound_is_the_one_that_the_supervision_means(heard, said, read, tmp_path):
    files = {"recordings.jsonl": heard, "supervisions.jsonl": supervision("r", **said)}
    ((_, record),) = records_in(write_files(tmp_path, files))
    assert read in str(record) if isinstance(read, str) else record == {"id": "u1", **read}


def test_an_utterance_has_the_language_that_kaldi_lists(tmp_path):
    folder = write_files(tmp_path, KALDI | {"data/train/utt2lang": "u2 de\n"}) / "data" / "train"
    assert [record.get("language") for _, record in records_in(folder)] == [None, "de"]
