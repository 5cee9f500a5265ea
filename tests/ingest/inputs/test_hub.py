"""Datasets of the Hub, from a stand-in server."""

import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from mmprep.errors import RunError, SettingsError
from mmprep.ingest.inputs.splits import configs_in, data_files
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.stage import IngestStage
from mmprep.jobs.progress import Progress
from mmprep.jobs.run import run_trial
from tests.support.hub import NAME, serving
from tests.support.pipeline import contents, ingest
from tests.support.samples import content, printed

CARD = """---
configs:
- config_name: charts
  data_files:
  - split: train
    path: charts/train-*
  - split: test
    path: [charts/test-*, "more/**/t[0-9].parquet"]
- config_name: maps
  data_dir: maps
- config_name: plain
  data_files: "more/*.parquet"
---
# A card
"""
FILES = [
    *(f"charts/{name}.parquet" for name in ("train-0", "train-1", "test-0")),
    *(f"maps/{name}.parquet" for name in ("train", "dev")),
    *(f"more/{name}.parquet" for name in ("t1", "deep/t2", "deep/tx")),
]


def parquet(*texts):
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


def texts(folder):
    return [sample["messages"][0]["content"][-1]["text"] for sample in printed(folder)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        hub.first = hub.push({"README.md": CARD, **{name: parquet(name) for name in FILES}})
        yield hub


@pytest.mark.parametrize(
    "files",
    [
        ["README.md", *FILES],
        ["data/train-00000-of-00001.csv", "data/other-00000-of-00001-ab.csv", "test.csv"],
        ["a/train/x.csv", "val2017/y.csv", "my_test/z.csv", "contest/w.csv", "train.csv"],
        ["my-train.csv", "x/dev_1.csv", "eval.csv", "latest.csv", "constraint.csv"],
        ["a.csv", "b/c.csv", ".hidden/d.csv", "dataset_infos.json"],
    ],
)
def test_subsets_and_splits_have_the_files_that_datasets_gives_them(files, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    root = tmp_path / "set"
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text({"README.md": CARD, "dataset_infos.json": "{}"}.get(name, ""))
    configs = configs_in(CARD.encode(), "set") if "README.md" in files else {}
    for subset in configs or ["default"]:
        builder = datasets.load_dataset_builder(str(root), subset, cache_dir=str(tmp_path / "c"))
        for split, paths in builder.config.data_files.items():
            expected = [path.removeprefix(f"{root}/") for path in paths]
            chosen, _ = data_files("set", files, configs, [subset], [split])
            assert sorted(chosen) == sorted(expected)


@pytest.mark.parametrize(
    ("chosen", "unread", "others", "subsets"),
    [
        ("train/a.csv", "test/b.csv", "", "*"),
        ("a/train.csv c/x.csv", "b/test.csv", "a/test.csv", "*"),
        ("train_test/train.csv", "", "train_test/test.csv", ""),
        ("train.csv", "extra.csv train_val.csv", "val.csv", ""),
        ("a.json b.jsonl", "a.jsonl b.jsonl.gz c.txt", "", ""),
        ("a.parquet", "metadata.csv", "", ""),
        ("metadata.csv", "a.json b.json", "", ""),
        ("a/0000.parquet b/x.parquet", "", "", ""),
        ("train/data-00000-of-00001.arrow", "", "train/cache-1f.arrow train/state.json", ""),
    ],
)
def test_no_file_is_held_out_data_or_a_copy_and_none_is_lost_unsaid(
    chosen, unread, others, subsets
):
    files = f"{chosen} {unread} {others}".split()
    assert data_files("set", files, {}, subsets.split(), []) == (chosen.split(), unread.split())


@pytest.mark.parametrize("file", ["test.csv", "data/val2-00000-of-00001.csv", "a/dev/x.csv"])
@pytest.mark.parametrize("subsets", [[], ["*"]])
def test_held_out_data_must_be_named_even_if_there_is_no_other(file, subsets):
    with pytest.raises(SettingsError, match="name one with --split"):
        data_files("set", [file], {}, subsets, [])


def test_what_a_card_lists_in_vain_is_noted(hub, tmp_path):
    card = "---\nconfigs:\n- data_files: [a.parquet, b.zip]\n---"
    hub.push({"README.md": card, "a.parquet": parquet("a"), "b.zip": ""})
    notes = ingest(NAME, tmp_path / "out").notes
    assert notes == {"file(s) of owner/set not read, such as b.zip": 1}


def test_a_folder_says_when_it_mixes_splits_and_never_reads_its_own_output(tmp_path):
    for name in ("b/train", "b/test"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.parquet").write_bytes(parquet(name))
    (note,) = ingest(tmp_path / "b", tmp_path / "mixed").notes
    assert "validation or test" in note and note.endswith("b/test.parquet")
    (tmp_path / "b/test.parquet").unlink()
    (tmp_path / "b/train.parquet").rename(tmp_path / "b/all.parquet")
    for _ in range(2):
        assert ingest(tmp_path / "b", tmp_path / "b/out", split="train").counts.read == 1


def test_only_the_split_is_fetched_and_its_commit_is_on_record(hub, tmp_path):
    manifest = ingest(NAME, tmp_path / "out", subset="charts")
    assert texts(tmp_path / "out") == FILES[:2]
    assert hub.fetched == {"README.md", *FILES[:2]}
    assert manifest.inputs["annotations"][0][0] == f"{NAME}@{hub.first}/{FILES[0]}"
    ingest(NAME, tmp_path / "all", subset=["m*", "plain"])
    assert texts(tmp_path / "all") == ["maps/train.parquet", "more/t1.parquet"]


def test_a_branch_that_moved_is_noticed_and_a_commit_stays(hub, tmp_path, monkeypatch):
    ingest(NAME, tmp_path / "out", subset="maps", split="validation")
    hub.push({**hub.commits[hub.first], "maps/dev.parquet": parquet("new")})
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        ingest(NAME, tmp_path / "offline", subset="maps", split="validation")
        with pytest.raises(RunError, match=r"cannot be fetched.*without HF_HUB_OFFLINE"):
            ingest(NAME, tmp_path / "never", subset="charts")
    assert contents(tmp_path / "offline") == contents(tmp_path / "out")
    with pytest.raises(SettingsError, match="annotations changed"):
        ingest(NAME, tmp_path / "out", subset="maps", split="validation")
    ingest(NAME, tmp_path / "new", subset="maps", split="validation", revision="main")
    hub.broken = True
    ingest(f"{NAME}@{hub.first}", tmp_path / "old", subset="maps", split="validation")
    assert texts(tmp_path / "old") + texts(tmp_path / "new") == ["maps/dev.parquet", "new"]


def test_a_trial_fetches_only_the_files_that_it_needs(hub, tmp_path):
    manifest = ingest(NAME, tmp_path / "out", subset="charts", limit=1)
    assert hub.fetched == {"README.md", FILES[0]}
    assert manifest.notes == {"file(s) of owner/set beyond --limit, not fetched or counted": 1}


def test_a_folder_of_media_comes_with_its_metadata(hub, tmp_path):
    line = json.dumps({"file_name": "a.jpg", "text": "A cat."})
    sides = {"metadata.jsonl": line, "a.jpg": "pixels"}
    hub.push({f"{split}/{k}": v for split in ("train", "test") for k, v in sides.items()})
    ingest(NAME, tmp_path / "out")
    assert content(printed(tmp_path / "out")[0]["messages"][0]["content"][0]) == b"pixels"
    assert hub.fetched == {"train/metadata.jsonl", "train/a.jpg"}


@pytest.mark.parametrize(
    ("folder", "settings"),
    [("", {}), ("", {"check_media": False}), ("media/", {"media_root": f"{NAME}/media"})],
)
def test_a_limit_fetches_only_the_media_of_its_records(folder, settings, hub, tmp_path):
    named = [{"image": "./0.jpg"}, {"video": "clip"}, {"image": "2.jpg"}]
    lines = "\n".join(json.dumps({**media, "text": "A cat."}) for media in named)
    used = [folder + name for name in ("0.jpg", "clip/0.png", "clip/1.png")]
    unused = [folder + name for name in ("2.jpg", "clip.2/0.png", "clip2/0.png")]
    hub.push({"train.jsonl": lines, **{name: name for name in used + unused}})
    assert ingest(NAME, tmp_path / "out", limit=2, **settings).counts.kept == 2
    assert hub.fetched == {"train.jsonl", *used}
    assert ingest(NAME, tmp_path / "all", **settings).counts.kept == 3


def test_a_dry_run_fetches_only_the_media_that_it_tries(hub, tmp_path):
    lines = "\n".join(json.dumps({"image": f"{i}.jpg", "text": "A cat."}) for i in range(90))
    hub.push({"train.jsonl": lines, **{f"{i}.jpg": str(i) for i in range(90)}})
    manifest, _ = run_trial(IngestStage(NAME, IngestSettings()), str(tmp_path / "t"), 3, Progress())
    assert (manifest.counts.kept, len(hub.fetched - {"train.jsonl"})) == (3, 3)


def test_a_script_is_never_run_but_its_converted_copy_is_read(hub, tmp_path):
    hub.push({"set.py": "raise SystemExit"})
    with pytest.raises(SettingsError, match="--revision refs/convert/parquet"):
        ingest(NAME, tmp_path / "out")
    copies = ["en/train/0000.parquet", "en/other/0000.parquet", "fr/other/0000.parquet"]
    hub.push({name: parquet(name) for name in copies}, "refs/convert/parquet")
    ingest(f"{NAME}@refs/convert/parquet", tmp_path / "out", subset="en", split="other")
    assert texts(tmp_path / "out") == [copies[1]]


def test_a_local_copy_of_the_repository_has_the_same_subsets(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(parquet(name))
    (tmp_path / "README.md").write_text(CARD)
    ingest(tmp_path, tmp_path / "out", subset="charts", split="test")
    assert texts(tmp_path / "out") == [FILES[2], "more/deep/t2.parquet", "more/t1.parquet"]
    with pytest.raises(SettingsError, match="--split does not apply to an input that has no split"):
        ingest(tmp_path / FILES[0], tmp_path / "other", split="test")


def test_each_mistake_names_its_fix(hub, tmp_path):
    for name, settings, words in [
        (NAME, {}, "subsets charts, maps, plain; name one with --subset"),
        (NAME, {"subset": "chart"}, "did you mean 'charts'"),
        (NAME, {"subset": "charts", "split": "tests"}, "did you mean 'test'"),
        (NAME, {"subset": "*", "split": ["train", "tests"]}, "no split 'tests'"),
        (NAME, {"revision": "v9"}, "no revision 'v9'"),
        (f"{NAME}@main", {"revision": "v9"}, "give one"),
        ("hf://datasets/owner/other", {}, "no dataset owner/other"),
        ("hf://datasets/owner/gated", {}, "accept its terms"),
    ]:
        with pytest.raises(SettingsError, match=words):
            ingest(name, tmp_path / "out", **settings)
    hub.broken = True
    with pytest.raises(RunError, match="HF_HUB_OFFLINE"):
        ingest(NAME, tmp_path / "out", subset="charts")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a/*.csv", ["a/1.csv", "a/4.csv"]),
        ("a/[1-3].csv", ["a/1.csv"]),
        ("a/**", ["a/1.csv", "a/4.csv", "a/b/2.csv"]),
        ("a/**.csv", ["a/1.csv", "a/4.csv", "a/b/2.csv"]),
        ("a**/2.csv", ["a/b/2.csv"]),
        ("set [v1.0]/*.csv", ["set [v1.0]/3.csv"]),
    ],
)
def test_the_globs_of_a_card(pattern, expected):
    files = ["a/1.csv", "a/4.csv", "a/b/2.csv", "set [v1.0]/3.csv"]
    assert data_files("set", files, {"default": {"data_files": pattern}}, [], []) == (expected, [])


@pytest.mark.parametrize(
    "files",
    [
        {"a.wav": "a", "a.txt": "One", "b.wav": "b", "b.txt": "Two"},
        {
            "r.wav": "r",
            "wav.scp": "r r.wav",
            "segments": "a r 0 1\nb r 1 2",
            "text": "a One\nb Two",
        },
    ],
    ids=["captions", "kaldi"],
)
def test_the_files_beside_the_annotations_are_joined_to_them(files, hub, tmp_path):
    hub.push(files)
    ingest(NAME, tmp_path / "out", strict=True)
    found = [sample["messages"][0]["content"] for sample in printed(tmp_path / "out")]
    assert [(sound["type"], text["text"]) for sound, text in found] == [
        ("audio", "One"),
        ("audio", "Two"),
    ]


def test_a_card_nested_without_bounds_is_refused():
    with pytest.raises(SettingsError, match="nested over 50 levels"):
        configs_in(b"---\nconfigs: " + b"[" * 3000 + b"\n---", "set")
