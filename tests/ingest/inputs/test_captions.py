"""Folders of media with caption files beside it."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmprep.errors import RunError, SettingsError
from tests.support.pipeline import ingest, rejects, write_files
from tests.support.samples import llava, outline, printed

PHOTOS = {"a.jpg": "", "a.txt": "A cat.\nAsleep.\n", "b.v2.PNG": "", "b.v2.txt": "\ufeffA dog."}
SHOWN = {"a": "[image a.jpg] A cat.\\nAsleep.", "b.v2": "[image b.v2.PNG] A dog."}


@pytest.fixture
def read(tmp_path):
    """Writes the files into `set`, and gives each sample's turns by its id."""

    def run(files, named="", **settings):
        folder = write_files(tmp_path / "set", files)
        ingest(folder / named, tmp_path / "out", overwrite=True, max_rejects=1, **settings)
        samples = printed(tmp_path / "out")
        return {s["id"]: " ".join(outline(s)).removeprefix("document: ") for s in samples}

    return run


@pytest.mark.parametrize("named", ["", "*", "*.txt", "*.[jP]*"])
def test_the_folder_its_captions_or_its_media_may_be_named(named, read):
    assert read({**PHOTOS, "classes.txt": "cat\ndog"}, named) == SHOWN


@pytest.mark.parametrize(
    ("files", "shown"),
    [
        ({"x/a.wav": "", "x/a.lab": "Hi"}, {"x/a": "[audio a.wav] Hi"}),
        ({"a.jpg": "", "a.caption": "Hi".encode("utf-16")}, {"a": "[image a.jpg] Hi"}),
        ({"a.mp4": "", "a.jpg": "", "a.txt": "Hi"}, {"a": "[video a.mp4] Hi"}),
        ({"a.jpg": "", "a.json": {"id": 7, "text": "Hi"}}, {"7": "[image a.jpg] Hi"}),
        ({"a.jpg": "", "a.json": llava("Q", "A")}, {"a": "user: [image a.jpg] Q assistant: A"}),
        (
            {"a.jpg": "", "a.jpg.txt": "One", "a.png": "", "a.png.txt": "Two"},
            {"a.jpg": "[image a.jpg] One", "a": "[image a.png] Two"},
        ),
        (
            {"1-2-0.flac": "", "1-2-1.flac": "", "1-2.trans.txt": "1-2-1 B  C\r\n1-2-0 A\r\n"},
            {"1-2-0": "[audio 1-2-0.flac] A", "1-2-1": "[audio 1-2-1.flac] B  C"},
        ),
        # These are annotations, or texts.
        (
            {"a.mp4": "", "a.json": [{"video": "a.mp4", "text": "x"}]},
            {"a.json:1": "[video a.mp4] x"},
        ),
        ({**PHOTOS, "all.csv": "image,text\na.jpg,x"}, {"all.csv:2": "[image a.jpg] x"}),
        (
            {"a.jpg": "", "a.txt": "1", "b.txt": "2", "c.txt": "3"},
            {"a.txt:1": "1", "b.txt:1": "2", "c.txt:1": "3"},
        ),
    ],
)
def test_the_kinds_of_caption_file(files, shown, read):
    assert read(files) == shown


def test_img2datasets_folders_are_read_without_their_tables(read, tmp_path):
    files = {"00000_stats.json": {"count": 3, "successes": 2}}
    for key in "01":
        meta = {"caption": f"No. {key}", "url": "https://localhost/a", "status": "success"}
        files |= {
            f"00000/{key}.jpg": "",
            f"00000/{key}.txt": f"No. {key}",
            f"00000/{key}.json": meta,
        }
    write_files(tmp_path / "set", files)
    pq.write_table(
        pa.table({"caption": ["x"] * 3, "url": ["y"] * 3}), tmp_path / "set/00000.parquet"
    )
    assert read({}, strict=True) == {f"00000/{key}": f"[image {key}.jpg] No. {key}" for key in "01"}
    assert printed(tmp_path / "out")[0]["extra"]["url"] == "https://localhost/a"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"c.jpg": ""}, "c.jpg: it has no caption file"),
        ({"c.jpg": "", "c.txt": " \n"}, "nothing in ['caption']"),
        ({"c.jpg": "", "c.png": "", "c.txt": "x"}, "two files of one kind"),
        ({"c.jpg": "", "c.txt": "0 0.5 0.5 0.2 1e-2\n3 .1 .2 .3 .4\n"}, "YOLO's labels"),
        ({"c.jpg": "", "c.txt": "é".encode("cp1252")}, "--encoding"),
        ({"c.jpg": "", "c.json": "{broken"}, "c.json: not valid JSON"),
        ({"c.wav": "", "c.normalized.txt": "x"}, "'normalized.txt'"),
        ({"c.trans.txt": "gone x"}, "'gone' is listed twice, or names no file"),
    ],
)
def test_an_item_that_cannot_be_read_is_one_reject(files, cause, read, tmp_path):
    assert read(PHOTOS | files) == SHOWN
    (reject,) = rejects(tmp_path / "out")
    assert cause in reject["message"]


def test_what_is_passed_over_is_counted_and_an_edit_is_noticed(tmp_path):
    folder = write_files(tmp_path / "set", {**PHOTOS, "masks/a.png": "", "z.txt": "", "a.npz": ""})
    manifest = ingest(folder, folder / "out")
    assert list(manifest.notes.values()) == [3]
    assert ingest(folder, folder / "out") == manifest
    (folder / "a.txt").write_text("A lynx.")
    with pytest.raises(SettingsError, match="changed"):
        ingest(folder, folder / "out")


def test_captions_in_a_folder_of_their_own_are_paired_only_if_that_is_asked(read, tmp_path):
    files = {
        f"{'text' if name.endswith('txt') else 'media'}/{name}": v for name, v in PHOTOS.items()
    }
    with pytest.raises(SettingsError, match=r"add --by-name .* or --format text"):
        read(files)
    assert list(read({}, by_name=True).values()) == list(SHOWN.values())
    assert list(read({}, format="text").values()) == ["A cat.", "Asleep.", "A dog."]
    assert list(read({"more/a.jpg": ""}, by_name=True)) == ["media/b.v2"]
    assert len(rejects(tmp_path / "out")) == 2


def test_a_stray_file_that_hides_the_captions_comes_with_advice(read):
    with pytest.raises(RunError, match=r"'/.*/set/\*\.txt' reads those"):
        read({**PHOTOS, "config.json": {"steps": 9}})
