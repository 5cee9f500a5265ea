"""--user and --assistant, and boxes and points."""

import json
from collections import Counter

import pytest

from mmprep.encode.settings import EncodeSettings
from mmprep.errors import BadSample, SettingsError
from mmprep.ingest.readers import stream
from mmprep.ingest.settings import IngestSettings
from mmprep.pack.settings import PackSettings
from mmprep.sample import Audio, Box, Image, Points, Text
from tests.support.pipeline import write_jsonl
from tests.support.samples import ingested, llava, outline, read

ROW = {
    "q": "Why?",
    "options": ["x", "y", 7],
    "cell": "['x', 'y']",
    "n": 1,
    "digit": "2",
    "b": "b",
    "pick": "y",
    "meta": {"k": [1.5, True]},
    "none": None,
    "far": 3,
    "hidden": -1,
    "things": [{"at": [1, 2, 3, 4], "is": "cat"}, {"at": [5, 6, 7, 8], "is": "dog"}],
}


def answer(template, record=ROW, user="{options:lettered}", **settings):
    return read(record, user=user, assistant=template, **settings).messages[1].content


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{n:letter}{digit:letter}{b:letter}{n:letter1}{pick:letter(options)}", "BCBAB"),
        ("{options[n]} {options[b]} {options[-1]} {cell[0]} {cell[n]}", "y y 7 x y"),
        ("{n:letter1}. {options[n]}", "A. x"),
        ("{cell:lettered}", "A. x\nB. y"),
        ("{things.is:list}; {meta.k:list}; {meta:json}", 'cat, dog; 1.5, true; {"k": [1.5, true]}'),
        (r"{{{Q}}} \\n\n<image>", "{Why?} \\n\n<image>"),
        ("Hint: {none?}\n{none?:list}{q}\n{q?}", "Why?\nWhy?"),
    ],
)
def test_formats(template, text):
    assert answer(template) == [Text(text)]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{none}", "nothing in 'none'"),
        ("{none?}", "no answer"),
        ("{far:letter}", "one of 3 choices"),
        ("{hidden:letter}", "one of 3 choices"),
        ("{options[hidden]}", "one of 3 choices"),
        ("{q:letter(options)}", "not exactly one"),
        ("{options}", "add :list"),
        ("{q:lettered}", "must be a list"),
        ("{things.at:box(options)}", r"2 item\(s\) but 3 label"),
    ],
)
def test_a_value_that_does_not_fit_is_a_reject(template, words):
    with pytest.raises(BadSample, match=words):
        answer(template)


@pytest.mark.parametrize(
    "template", ["{", "{}", "{q!r}", "{q:letterd}", '{"a": 1}', "{q:list(n)}", "", "{qq}", "{q.x}"]
)
def test_a_wrong_template_stops_the_run(template, tmp_path):
    with pytest.raises(SettingsError, match="--assistant"):
        ingested(write_jsonl(tmp_path / "a.jsonl", [ROW]), user="{q}", assistant=template)


def test_values_stay_text_and_only_the_template_places_media():
    typed = '<image>\n{q} \0 <img src="b.jpg"> <bbox> \\n'
    record = {"image": "a.jpg", "q": typed, "objects": {"bbox": [[1, 2, 3, 4]]}}
    sample = read(record, user="{q} <image>{q}", assistant="{q}")
    assert sample.messages[0].content == [Text(f"{typed} "), Image("a.jpg"), Text(typed)]
    assert sample.messages[1].content == [Text(typed)]
    assert read(record, user="{q}", assistant="x").messages[0].content[1:] == [Text(typed)]


def test_the_record_gives_the_side_that_has_no_template():
    speech = {"audio": "a.wav", "offset": 1, "duration": 2, "text": "Hi.", "by": "Ann", "age": 3}
    sample = read(speech, user="{by} says?")
    assert sample.messages[0].content == [Audio("a.wav", clip=(1, 3)), Text("Ann says?")]
    assert sample.messages[1].content == [Text("Hi.")]
    assert sample.extra == {"age": 3}
    assert read(speech, user="{by}", keep="by").extra == {"by": "Ann"}
    asked = {"system": "Be brief.", "question": "Who?", "by": "Ann"}
    assert outline(read(asked, assistant="{by}")) == [
        "system: Be brief.",
        "user: Who?",
        "assistant: Ann",
    ]
    with pytest.raises(BadSample, match="no answer"):
        read(asked, user="Who?")
    page = {"url": "a.jpg", "text": "A cat."}
    assert outline(read(page, user="Say."))[0] == "user: [image a.jpg] Say."
    assert outline(read(page, user="Say.", format="text"))[0] == "user: Say."


@pytest.mark.parametrize("labels", ["ABC", "123", "CAB"])
def test_choices_with_labels_of_their_own_are_found_by_them(labels):
    row = {"choices": {"text": ["x", "y", "z"], "label": list(labels)}, "key": labels[1]}
    found = answer("{key:letter}. {choices.text[key]}", row, "{choices.text:lettered}")
    assert found == [Text("B. y")]


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"sentence": "Hi.", "answer": None}, {"user": "Who?"}),
        ({"sentence": "Hi.", "label": ""}, {"user": "Who?", "column": "answer=label"}),
        ({"sentence": "Hi.", "label": "kind"}, {"user": "Classify: {sentence}"}),
    ],
)
def test_a_caption_is_no_answer_by_accident(record, settings):
    with pytest.raises(BadSample, match="no answer"):
        read(record, **settings)


def test_what_templates_pass_over_is_kept_or_noted():
    beside = {"text": "Hi.", "duration": 3}
    assert read({"audio": "a.wav", "answer": "Ann", **beside}, user="Who?").extra == beside
    for image, words in [("a.jpg", "in a column of --user"), (None, "without its media")]:
        read({"image": image, "q": "<image>Who?", "answer": "Ann"}, notes := set(), user="{q}")
        assert [words in note for note in notes] == [True]


def test_draws_are_even_and_depend_on_the_seed_but_not_on_parts_or_folders(tmp_path, monkeypatch):
    def drawn(name, **settings):
        (tmp_path / name).mkdir()
        file = write_jsonl(tmp_path / name / "a.jsonl", [{"text": "x"}] * 600)
        samples = ingested(file, user=["a", "b", "c"], **settings)
        return [sample["messages"][0]["content"][0]["text"] for sample in samples]

    first = drawn("first")
    assert sorted(Counter(first)) == ["a", "b", "c"] and min(Counter(first).values()) > 160
    assert drawn("seeded", seed=1) != first
    monkeypatch.setattr(stream, "BLOCK_BYTES", 2000)
    assert drawn("moved", fraction="0.5:1") == first[300:]


def test_columns_of_boxes_and_points():
    assert answer("See {things.at:box(things.is)}.", box_units="0-1000", box_layout="xywh") == [
        Text("See "),
        Box((1, 2, 4, 6), 0, "0-1000", "cat"),
        Box((5, 6, 12, 14), 0, "0-1000", "dog"),
        Text("."),
    ]
    row = {"box": "[0.3, 0.5, 0.2, 0.4]", "xy": [{"x": 0.1, "y": 0.2}, {"x": 1, "y": 0}], "is": "a"}
    sample = read(
        row, user="{box:box}?", assistant="{xy:point(is)}", box_units="0-1", box_layout="cxcywh"
    )
    assert [turn.content for turn in sample.messages] == [
        [Box((0.2, 0.3, 0.4, 0.7), 0, "0-1"), Text("?")],
        [Points([(0.1, 0.2, 1), (1, 0, 1)], 0, "0-1", "a")],
    ]


def marked(part, **settings):
    return read(llava("q", [part], image="a.jpg"), **settings).messages[1].content[0]


def test_a_part_overrules_the_settings():
    part = {"type": "bbox", "bbox": [1, 2, 3, 4], "units": "pixels", "layout": "xyxy", "of": 1}
    assert marked(part, box_units="0-1", box_layout="xywh") == Box((1, 2, 3, 4), 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"box": [50, 50, 20, 20]}, "--box-layout xywh"),
        ({"box": [50, 50, -2, 20], "layout": "xywh"}, "positive width"),
        ({"box": [0, 0, 20, 20], "units": "0-1"}, "outside"),
        ({"box": [900, 0, 200, 20], "units": "0-1000", "layout": "xywh"}, "outside"),
        ({"box": [-5, 0, 20, 20]}, "outside"),
        ({"box": [0.1, 0.1, 0.5, 1]}, "--box-units 0-1"),
        ({"box": [0, 0, 2, float("nan")]}, "x1, y1"),
        ({"box": [0, 0, 2, 2], "units": "percent"}, "0-1000"),
        ({"box": [0, 0, 2, 2], "of": -1}, "from 0"),
        ({"type": "point", "point": [1, 2, 5]}, "0 or 1"),
    ],
)
def test_impossible_coordinates_are_rejects(fields, words):
    with pytest.raises(BadSample, match=words):
        marked({"type": "box", **fields})


def test_an_ms_swift_name_stays_inside_its_json_string():
    name = 'a 5" bölt\\'
    sample = read(llava("<ref-object>", '{"label": "<ref-object>"}', objects={"ref": [name] * 2}))
    question, answer = (turn.content[0].text for turn in sample.messages)
    assert (question, json.loads(answer)) == (name, {"label": name})


def test_ms_swift_objects():
    objects = {"ref": ["<bbox>", "sheep"], "bbox": [[0, 0, 1, 1], [0, 0, 0.5, 1], [0.5, 0.5]]}
    objects |= {"bbox_type": "norm1", "image_id": [0, 1]}
    turns = "<video><image><image>Find <ref-object>!", "<ref-object><bbox><bbox>, at <bbox>"
    record = llava(*turns, images=["a.jpg", "b.jpg"], videos=["v.mp4"], objects=objects)
    sample = read(record, box_layout="xywh")
    assert sample.messages[0].content[3:] == [Text("Find <bbox>!")]
    assert sample.messages[1].content == [
        Box((0, 0, 1, 1), 1, "0-1", "sheep"),
        Box((0, 0, 0.5, 1), 2, "0-1", "sheep"),
        Text(", at "),
        Points([(0.5, 0.5, 1)], 1, "0-1"),
    ]
    assert not sample.extra
    assert read(llava("q", "a", objects=objects)).extra == {"objects": objects}
    for change, words in [({"ref": []}, "2 <ref-object>"), ({"image_id": [2]}, "image 2, of 2")]:
        with pytest.raises(BadSample, match=words):
            read(record | {"objects": objects | change})


def test_no_recipe_key_means_one_thing_here_and_another_later():
    shared = {"where", "dedup", "seed", "limit", "placeholders"}  # As the manual explains.
    later = {*EncodeSettings.__struct_fields__, *PackSettings.__struct_fields__}
    assert later.intersection(IngestSettings.__struct_fields__) == shared
