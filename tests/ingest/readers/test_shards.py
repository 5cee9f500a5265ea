"""Tars, pickles and Kaldi archives."""

import base64
import gzip
import io
import json
import pickle
import tarfile

import kaldiio
import numpy as np
import pytest
import soundfile
import webdataset

from mmprep import storage
from mmprep.errors import BadSample, RunError, SettingsError
from tests.support.media import cut, write_image
from tests.support.pipeline import chat, ingest, rejects
from tests.support.samples import content, ingested, llava, outline


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, value in members:
            data = value if isinstance(value, bytes) else json.dumps(value).encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def scraped(folder, count=4):
    """As img2dataset leaves a folder."""
    folder.mkdir(exist_ok=True)
    with webdataset.TarWriter(str(folder / "00000.tar")) as tar:
        for i in range(count):
            meta = {"url": f"https://localhost/{i}", "caption": f"No. {i}", "error_message": None}
            tar.write(
                {"__key__": f"k{i}", "jpg": b"%d" % i * 3000, "txt": f"No. {i}", "json": meta}
            )
    (folder / "00000_stats.json").write_text(json.dumps({"count": 9, "successes": count}))
    (folder / "00000.parquet").write_bytes(b"PAR1")
    return folder


def parts(sample):
    turns = sample["messages"]
    return [p["text"] if p["type"] == "text" else content(p) for t in turns for p in t["content"]]


def test_tar_members_are_referred_to_where_they_lie(tmp_path):
    for named in (scraped(tmp_path / "set"), tmp_path / "set" / "*"):
        found = ingested(tmp_path / "set") if named.is_dir() else ingested(named)
        assert [parts(sample) for sample in found] == [
            [b"%d" % i * 3000, f"No. {i}"] for i in range(4)
        ]
    assert (found[1]["id"], found[1]["extra"]) == ("k1", {"url": "https://localhost/1"})
    assert found[1]["messages"][0]["content"][0]["path"] == str(tmp_path / "set" / "00000.tar")
    assert not list(tmp_path.rglob("media-*"))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_members_group_by_name_in_any_order(compress, tmp_path):
    members = [
        ("d.x/a.txt", b" Film\n"),
        ("b.10.jpg", b"ten"),
        ("b.2.png", b"png"),
        ("b.2.jpg", b"two"),
        ("d.x/a.jpg", b"thumbnail"),
        ("d.x/._a.mp4", b"finder"),
        ("d.x/a.MP4", b"film"),
        ("b.json", llava("<image>and<image>", "Yes", images=["/old/2.jpg", "/old/10.jpg"])),
        ("c.json", b"{broken"),
    ]
    path = write_tar(tmp_path / "a.tar", members)
    path.write_bytes(compress(path.read_bytes()))
    film, pair = ingested(path)
    assert (film["id"], parts(film)) == ("d.x/a", [b"film", "Film"])
    assert film["extra"] == {".jpg": "9 bytes"}
    assert parts(pair) == [b"two", "and", b"ten", "Yes"]
    assert [(r["record"], r["reason"]) for r in rejects(tmp_path / "out")] == [(3, "bad_json")]


@pytest.mark.parametrize("share", [0.3, 0.41, 0.5])
def test_a_cut_tar_is_accounted_for_if_its_count_is_declared(share, tmp_path):
    folder = scraped(tmp_path / "set", 6)
    cut(folder / "00000.tar", share)
    found, lost = ingested(folder), rejects(tmp_path / "out")
    assert [parts(sample) for sample in found] == [
        [b"%d" % i * 3000, f"No. {i}"] for i in range(len(found))
    ]
    assert [reject["record"] for reject in lost] == list(range(len(found) + 1, 7))
    with pytest.raises(RunError, match=rf"00000\.tar:{len(found) + 1}: the tar is cut short"):
        ingested((folder / "00000.tar").rename(tmp_path / "00000.tar"))


def test_the_json_places_the_members_that_it_names(tmp_path):
    members = [
        ("a.after.jpg", b"2"),
        ("a.before.jpg", b"1"),
        ("a.json", llava("<image>to<image>", "x", images=["a.before.jpg", "after.jpg"])),
        ("b.jpg", b"3"),
        ("b.json", chat(["b.jpg", ("image", "b.jpg")], "x")),
        ("c.txt", "é".encode("cp1252")),
        ("d.jpg", b""),
        *((f"e.{n}.{suffix}", b"x") for n in "12" for suffix in ("jpg", "txt")),
        ("e.txt", b"x"),
    ]
    found = ingested(write_tar(tmp_path / "a.tar", members), encoding="cp1252")
    assert list(map(parts, found)) == [[b"1", "to", b"2", "x"], ["b.jpg", b"3", "x"], ["é"]]
    assert [r["reason"] for r in rejects(tmp_path / "out")] == ["truncated_media", "bad_record"]


def test_a_count_that_is_too_low_hides_nothing(tmp_path):
    (scraped(tmp_path / "set") / "00000_stats.json").write_text('{"successes": 3}')
    with pytest.raises(RunError, match="holds 4 records"):
        ingested(tmp_path / "set")


def test_a_wids_index_lists_the_shards_and_overrides_replace_captions(tmp_path):
    (tmp_path / "set" / "sub").mkdir(parents=True)
    (tmp_path / "new" / "sub").mkdir(parents=True)
    pictures = [
        (f"{k}.{e}", v)
        for k in "ab"
        for e, v in (("png", b"x"), ("txt", b"old"), ("json", {"url": k * 2}))
    ]
    write_tar(tmp_path / "set" / "sub" / "images.tar", pictures)
    write_tar(tmp_path / "set" / "films.tar", [("./f.mp4", b"x"), ("./f.txt", b"old")])
    write_tar(tmp_path / "set" / "unlisted.tar", pictures)
    shards = [{"url": "sub/images.tar", "nsamples": 2}, {"url": "films.tar", "nsamples": 1}]
    index = tmp_path / "set" / "wids-meta.json"
    index.write_text(json.dumps({"wids_version": 1, "shardlist": shards}))
    (tmp_path / "new" / "sub" / "images.tar.json").write_text('{"bb": {"output": "picture"}}')
    (tmp_path / "new" / "films.json").write_text('{"./f": {"summary": {"output": "film"}}}')
    settings = {"recaption": str(tmp_path / "new")}
    assert [parts(s)[1] for s in ingested(tmp_path / "set", **settings)] == [
        "old",
        "picture",
        "film",
    ]
    assert ingest(tmp_path / "set", tmp_path / "out", **settings).notes["caption replaced"] == 2

    (tmp_path / "new" / "films.json").write_text("{}")
    with pytest.raises(SettingsError, match="captions changed"):
        ingest(tmp_path / "set", tmp_path / "out", **settings)
    (tmp_path / "set" / "films.tar").unlink()
    with pytest.raises(SettingsError, match=r"wids-meta\.json lists films\.tar"):
        ingested(index)


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickles_of_mmc4_and_coyo(protocol, tmp_path):
    write_image(tmp_path / "a.jpg")
    jpeg = (tmp_path / "a.jpg").read_bytes()
    text = base64.b64encode(jpeg).decode()
    images = [{"image_base64": text, "matched_text_index": i} for i in (2, 1)]
    loop = []
    loop.append(loop)
    records = [
        {"text_list": ["Intro.", "A cat.", "End."], "image_info": images},
        {"text": "A cat.", "image": text},
        {"caption": "A cat.", "rawbytes": jpeg},
        chat([("image", f"data:image/jpeg;base64,{text}")], "A cat."),
        {"text": "x", "loop": loop},
        {"text": "\ud83d"},
    ]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(records, protocol))
    (tmp_path / "a.count").write_text("6\n")
    with pytest.raises(SettingsError, match="--allow-pickle"):
        ingested(tmp_path / "a.pkl")
    assert [parts(sample) for sample in ingested(tmp_path / "a.pkl", allow_pickle=True)] == [
        ["Intro.", jpeg, "A cat.", jpeg, "End."],
        *[[jpeg, "A cat."]] * 3,
    ]
    assert [reject["reason"] for reject in rejects(tmp_path / "out")] == ["too_large", "bad_json"]


def test_a_pickle_cannot_call_anything(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "a.pkl").write_bytes(pickle.dumps([{"text": Call()}]))
    with pytest.raises(RunError, match="only plain data"):
        ingested(tmp_path / "a.pkl", allow_pickle=True)
    assert not (tmp_path / "touched").exists()


def test_kaldi_waveforms_are_byte_ranges_and_matrices_are_refused(tmp_path):
    wave = np.arange(-800, 800, dtype=np.int16)
    entries = {"u1": (8000, wave), "u2": np.zeros((3, 13), np.float32), "u3": (8000, -wave)}
    kaldiio.save_ark(str(tmp_path / "a.ark"), entries, scp=str(tmp_path / "wav.scp"))
    with open(tmp_path / "wav.scp", "a") as file:
        file.write("u4 sox a.sph -t wav - |\n")
    (tmp_path / "text").write_text("u3 THREE  3\nu1 ONE\nu2 TWO\n")
    first, third = ingested(tmp_path / "wav.scp")
    assert (third["id"], outline(third)) == ("u3", ["document: [audio a.ark] THREE  3"])
    assert np.array_equal(soundfile.read(io.BytesIO(parts(first)[0]), dtype="int16")[0], wave)
    matrix, command = (reject["message"] for reject in rejects(tmp_path / "out"))
    assert "not a waveform" in matrix
    assert "never run" in command


def test_a_range_reads_as_a_file_of_its_own(tmp_path):
    (tmp_path / "a").write_bytes(b"0123456789")
    with storage.open_media(str(tmp_path / "a"), 2, 5) as file:
        assert (file.read(2), file.read(), file.read()) == (b"23", b"456", b"")
        assert (file.seek(-1, 2), file.read(9), file.seek(99), file.read()) == (4, b"6", 99, b"")
    with pytest.raises(BadSample, match="ends after the file"):
        storage.open_media(str(tmp_path / "a"), 8, 5)


def named_by_content(names):
    """Each file holds its own name, as bytes, as text or as a caption."""
    return [(n, {"caption": n} if n.endswith("json") else n.encode()) for n in names.split()]


@pytest.mark.parametrize(
    ("names", "records"),
    [
        (
            "shot12.00.jpg shot12.00.json shot12.01.jpg shot12.01.json",
            {
                "shot12.00": "shot12.00.jpg shot12.00.json",
                "shot12.01": "shot12.01.jpg shot12.01.json",
            },
        ),
        ("a.V2.jpg a.V2.txt", {"a.V2": "a.V2.jpg a.V2.txt"}),
        ("a.jpg a.jpg.txt", {"a": "a.jpg a.jpg.txt"}),
        ("a.jpg a.jpg.json a.txt", {"a": "a.jpg a.txt"}),
        ("a.jpg a.txt a.1.jpg a.1.txt", {"a": "a.jpg a.txt", "a.1": "a.1.jpg a.1.txt"}),
        (
            "a.1.jpg a.1.txt a.2.jpg a.3.txt",
            {"a.1": "a.1.jpg a.1.txt", "a.2": "a.2.jpg", "a.3": "a.3.txt"},
        ),
        (
            "1.2.3.0.jpg 1.2.3.1.jpg 1.2.3.txt 1.2.4.wav 1.2.4.lab",
            {"1.2.3": "1.2.3.0.jpg 1.2.3.1.jpg 1.2.3.txt", "1.2.4": "1.2.4.wav 1.2.4.lab"},
        ),
        # These are WebDataset's own records of several images.
        ("k.0.jpg k.1.jpg k.txt", {"k": "k.0.jpg k.1.jpg k.txt"}),
        ("k.0.jpg k.0.json k.1.jpg k.1.json k.json", {"k": "k.0.jpg k.1.jpg k.json"}),
        ("k.jpg k.txt k.mask.png k.mask.json", {"k": "k.jpg k.mask.png k.txt"}),
    ],
)
def test_a_key_holds_dots_where_media_has_annotations_of_its_own(names, records, tmp_path):
    found = ingested(write_tar(tmp_path / "a.tar", named_by_content(names)), strict=True)
    assert {
        sample["id"]: " ".join(p if isinstance(p, str) else p.decode() for p in parts(sample))
        for sample in found
    } == records


def test_members_that_may_be_one_sample_or_several_are_refused(tmp_path):
    members = [*named_by_content("a.jpg a.txt k.0.jpg k.0.json k.1.jpg"), ("k.json", {"fps": 2})]
    assert [s["id"] for s in ingested(write_tar(tmp_path / "a.tar", members))] == ["a"]
    assert "k.0.json describes only some" in rejects(tmp_path / "out")[0]["message"]


def test_named_text_members_stay_the_fields_of_one_record(tmp_path):
    path = write_tar(tmp_path / "a.tar", named_by_content("k.in.jpg k.in.txt k.out.txt"))
    (sample,) = ingested(path, column=["question=in.txt", "answer=out.txt"])
    assert parts(sample) == [b"k.in.jpg", "k.in.txt", "k.out.txt"]


@pytest.mark.parametrize(
    ("size", "kind"), [(-512, b"0"), (1 << 62, b"0"), (1 << 50, b"L"), (1 << 70, b"x")]
)
def test_a_header_with_an_impossible_size_is_damage(size, kind, tmp_path):
    path, member = write_tar(tmp_path / "a.tar", [("a.txt", b"x")]), tarfile.TarInfo("b.txt")
    member.size, member.type = size, kind
    path.write_bytes(path.read_bytes()[:1024] + member.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    with pytest.raises(RunError, match="cut short or damaged"):
        ingested(path)
