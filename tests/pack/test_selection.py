"""Excluded ids, held-out sets, splits by a field and the names of sources."""

import pytest

from mmprep import api
from mmprep.errors import SettingsError
from mmprep.pack.mixture import Input
from mmprep.verify.command import Verification
from tests.support.drawn import documents, page, write_encoded
from tests.support.pipeline import chat, encode, pack, read_stored


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """a and b have 40 samples, of eight patients each. test shows three of a's images."""
    root = tmp_path_factory.mktemp("inputs")
    for name, patient in (("a", int), ("b", str)):
        extras = [{"case": {"patient": patient(i % 8)}} for i in range(40)]
        write_encoded(root / name, [page((f"{name}{i}", 1), 5, extra=extras[i]) for i in range(40)])
    write_encoded(root / "test", [page((ref, 1), 4) for ref in ("a1", "a2", "a3", "t", "u")])
    return root


def side(folder, name=None):
    found = documents(read_stored(folder))
    return sorted((d["source"][:-6], d["id"]) for d in found if name in (None, d["source"][:-6]))


def every(name, count=40):
    return {(name, str(i)) for i in range(count)}


def test_listed_ids_are_left_out_and_counted_and_a_changed_list_is_noticed(root, tmp_path):
    (listed := tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbf3\r\n\r\n7\n3\nabsent\n")
    inputs, out = [f"{root}/a:2", root / "b"], tmp_path / "out"
    manifest = pack(inputs, out, seq_len=64, exclude_ids=str(listed))
    assert set(side(out)) == {(n, i) for n, i in every("a") | every("b") if i not in ("3", "7")}
    assert (manifest.counts.read, manifest.counts.kept, manifest.counts.unselected) == (80, 76, 4)
    assert [(s.name, s.excluded) for s in manifest.sources] == [("a", 2), ("b", 2)]
    assert manifest.notes["id(s) of ids.txt match no sample, such as 'absent'"] == 1
    assert any("several inputs" in note for note in manifest.notes)
    assert not list(Verification(str(out), manifest))
    listed.write_text("3\n")
    with pytest.raises(SettingsError, match="excluded ids changed"):
        pack(inputs, out, seq_len=64, exclude_ids=str(listed))


def test_a_list_can_be_for_one_input_and_leaves_the_split_as_it_was(root, tmp_path):
    a, b, settings = root / "a", root / "b", {"seq_len": 64, "validation": 0.25}
    (listed := tmp_path / "ids.txt").write_text("\n".join(map(str, range(20))))
    pack([a, b], tmp_path / "all", **settings)
    pack([a, f"x={b}"], tmp_path / "flag", exclude_ids=f"x={listed}", **settings)
    pack([a, Input.open(str(b), exclude_ids=str(listed))], tmp_path / "own", **settings)
    for inner in ("", "validation"):
        expected = [own for own in side(tmp_path / "all" / inner) if own not in every("b", 20)]
        assert side(tmp_path / "flag" / inner) == side(tmp_path / "own" / inner) == expected


@pytest.mark.parametrize("overlap", ["drop", "keep"])
def test_a_held_out_set_is_whole_and_its_media_leaves_training(overlap, root, tmp_path):
    inputs = [root / "a", Input.parse(f"{root}/test", held_out=True)]
    manifest = pack(inputs, tmp_path, seq_len=64, overlap=overlap)
    shared = {("a", i) for i in "123"} if overlap == "drop" else set()
    assert side(tmp_path / "validation") == sorted(every("test", 5))
    assert side(tmp_path) == sorted(every("a") - shared)
    assert manifest.counts.unselected == manifest.sources[0].overlapping == len(shared)
    assert list(manifest.notes.values()) == [3]
    assert not list(Verification(str(tmp_path), manifest))


def test_a_value_of_a_held_out_set_leaves_training(root, tmp_path):
    test = write_encoded(tmp_path / "test", [page(4, extra={"case": {"patient": 3}})])
    inputs = [Input.open(f"{root}/a", validation_by="case.patient"), root / "b"]
    pack([*inputs, Input.open(str(test), held_out=True)], tmp_path / "out", seq_len=64)
    assert every("a") - set(side(tmp_path / "out")) == {("a", str(i)) for i in range(3, 40, 8)}
    assert len(side(tmp_path / "out", "b")) == 40
    (note,) = pack(inputs, tmp_path / "idle", seq_len=64).notes
    assert "no --validation or --held-out" in note


def test_records_from_python_overlap_only_those_of_their_own_ingest(standin, tmp_path):
    for name, count in (("train", 4), ("test", 2)):
        records = [chat(f"{name} {i}?", "a") for i in range(count)]
        api.ingest(records, tmp_path / name / "samples", workers=1, quiet=True)
        encode(
            tmp_path / name / "samples", tmp_path / name / "encoded", model=standin("text").quick
        )
    train, test = (str(tmp_path / name / "encoded") for name in ("train", "test"))
    manifest = pack([train, Input.open(test, held_out=True)], tmp_path / "out", seq_len=256)
    assert (manifest.counts.emitted, manifest.counts.validation) == (4, 2)
    assert not list(Verification(str(tmp_path / "out"), manifest))
    with pytest.raises(SettingsError, match="4 overlap"):
        pack([train, Input.open(train, held_out=True)], tmp_path / "same", seq_len=256)


def test_a_held_out_set_takes_no_share_of_the_token_budget(root, tmp_path):
    inputs = [root / "b", Input.parse(f"{root}/test", held_out=True)]
    assert pack(inputs, tmp_path, seq_len=64, token_budget=900).tokens == 900


def test_one_value_of_a_field_stays_on_one_side_across_inputs(root, tmp_path):
    inputs = [root / "a", root / "b", root / "test"]
    manifest = pack(inputs, tmp_path, seq_len=64, validation=0.3, validation_by="case.patient")
    train, held = (
        {int(i) % 8 for name, i in side(tmp_path / inner) if name != "test"}
        for inner in ("", "validation")
    )
    assert 0 < len(held) < 8
    assert not train & held
    assert manifest.notes["sample(s) without 'case.patient', grouped by their media alone"] == 5
    assert any("% where --validation is 0.3" in note for note in manifest.notes), "six of eight"


def test_an_input_that_the_split_misses_is_named(root, tmp_path):
    notes = pack([root / "a", root / "b"], tmp_path, seq_len=64, validation=0.01).notes
    (missed,) = {"a", "b"} - {name for name, _ in side(tmp_path / "validation")}
    assert notes == {f"sample(s) of {missed}, of which --validation drew none": 40}


def test_each_input_can_have_a_share_and_a_field_and_gets_packs_of_its_own(root, tmp_path):
    a = Input.open(f"{root}/a", validation=0.9)
    b = Input.open(f"{root}/b", validation=0.25, validation_by="case.patient")
    pack([a, b, root / "test"], tmp_path, seq_len=64)
    held = tmp_path / "validation"
    assert [len(side(held, name)) for name in ("a", "b", "test")] == [33, 20, 0]
    assert not {("a", i) for i in "123"} & set(side(held)), "test trains on their images"
    assert len({int(i) % 8 for _, i in side(held, "b")}) == 4
    assert all(len({d["source"] for d in documents([row])}) == 1 for row in read_stored(held))


def test_what_cannot_be_meant_is_refused(root, tmp_path):
    a = root / "a"
    (listed := tmp_path / "ids.txt").write_text("\n".join(map(str, range(40))))
    for message, inputs, settings in [
        ("is not a file", [a], {"exclude_ids": "absent.txt"}),
        ("names no input", [a], {"exclude_ids": f"z={listed}"}),
        ("40 sample.* excluded by id", [a], {"exclude_ids": str(listed)}),
        ("did you mean 'case'", [a], {"validation": 0.5, "validation_by": "cases"}),
        ("two inputs are named 'x'", [f"x={a}", f"x={root}/b"], {}),
        ("40 overlap", [a, Input.open(str(a), held_out=True)], {}),
    ]:
        with pytest.raises(SettingsError, match=message):
            pack(inputs, tmp_path / "out", seq_len=64, **settings)
    with pytest.raises(SettingsError, match="remove its weight"):
        Input.parse(f"{a}:2", held_out=True)
