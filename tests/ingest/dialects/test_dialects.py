import pytest

from mmprep.errors import BadSample, SettingsError
from mmprep.sample import Audio, Image, Points, Text, Video
from tests.support.pipeline import chat, ingest, rejects, write_jsonl
from tests.support.samples import ingested, llava, outline, read, said

A, B, V = Image("a"), Image("b"), Video("v")
SPEECH = Audio("s", purpose="speech")
URL_A = {"type": "image_url", "image_url": {"url": "a"}}


@pytest.mark.parametrize(
    ("prompt", "fields", "parts"),
    [
        ("<image>\nColour?", {"image": "a"}, [A, Text("Colour?")]),
        ("Colour?\n<image>", {"image": ["a"]}, [Text("Colour?"), A]),
        ("<image>\n<image>\n\nBoth?", {"images": ["a", "b"]}, [A, B, Text("\nBoth?")]),
        ("1 <image>\n2 <image>", {"image": ["a", "b"]}, [Text("1 "), A, Text("\n2 "), B]),
        ("<image>", {"image": "a"}, [A]),
        ("Colour?", {"image": ["a", "b"]}, [A, B, Text("Colour?")]),
        ("<video><image>?", {"image": "a", "video": "v"}, [V, A, Text("?")]),
        ("<image>\nWho?", {"video": "v"}, [V, Text("Who?")]),
        ("<sound>\nWhat?", {"sound": "s"}, [Audio("s"), Text("What?")]),
        ("<audio>What?", {"audios": ["s"]}, [Audio("s"), Text("What?")]),
        ("<sound-2> or <sound-1>", {"sound": ["s", "t"]}, [Audio("t"), Text(" or "), Audio("s")]),
        ("Hi <b>", {"images": None, "videos": [], "image": ""}, [Text("Hi <b>")]),
        ("<image>", {"image": "a", "images": ["a"]}, [A]),
        ([{"type": "image", "image": "a"}], {"images": ["a"]}, [A]),
        (
            [{"type": "image"}, {"type": "text", "text": "<image>"}],
            {"images": ["a"]},
            [A, Text("<image>")],
        ),
        ([{"type": "text", "text": "See <image>"}], {"images": ["a"]}, [Text("See "), A]),
        ([{"type": "video", "video": "v"}, {"type": "image", "url": "a"}], {}, [V, A]),
        ([{"video": "v"}, {"image": "a", "text": None}, "Hi"], {}, [V, A, Text("Hi")]),
        ([URL_A, {"type": "text", "text": "See <IMG_CONTEXT>"}], {}, [Text("See "), A]),
        ([URL_A, {"type": "text", "text": "<image>\nHi"}], {}, [A, Text("Hi")]),
        ([URL_A, {"type": "text", "text": "<video>?"}], {}, [A, Text("<video>?")]),
        ([{"type": "image", "path": "a"}, "See <image>"], {}, [A, Text("See <image>")]),
        ("<img src='a'/> and <img>b</img>", {}, [A, Text(" and "), B]),
        ('<img src="b">?', {"image": "a"}, [A, Text('<img src="b">?')]),
        ('<img src="b" alt="x">', {}, [Text('<img src="b" alt="x">')]),
        ("<speech>\n<en><asr>\nSay", {"speech": "s"}, [SPEECH, Text("Say")]),
        ("<sound>", {"sound": "s", "speech": "s"}, [Audio("s")]),
        ("<speech><sound>", {"sound": "t", "speech": "s"}, [SPEECH, Audio("t")]),
        ("<speech>", {"sound": "s"}, [Audio("s")]),
        (
            "<video>",
            {"video": ["1.jpg", "2.png"]},
            [Video(frames=[Image("1.jpg"), Image("2.png")])],
        ),
        ("<video><video>", {"video": ["1.gif", "2.npy"]}, [Video("1.gif"), Video("2.npy")]),
        ("", {"Image ": "a", "image_url": "https://localhost/b"}, [A, Text("")]),
        ("<sound>", {"sound": "s", "clip": [2, None]}, [Audio("s", clip=(2, None))]),
        ([{"type": "video", "video": "v", "video_end": 7}], {}, [Video("v", clip=(0, 7))]),
        (
            "<image>",
            {"image": "a", "point": [[1, 2, 0], [3, 4]]},
            [A, Points([(1, 2, 0), (3, 4, 1)])],
        ),
    ],
)
def test_media_goes_where_its_placeholder_stands(prompt, fields, parts):
    assert read(llava(prompt, "ok", **fields)).messages[0].content == parts


def test_answers_and_system_prompts_only_mention_placeholders():
    sample = read(llava("<image>Tag?", "Use <image>.", image="a", system="Know <video>."))
    assert [(turn.role, turn.content) for turn in sample.messages] == [
        ("system", [Text("Know <video>.")]),
        ("user", [A, Text("Tag?")]),
        ("assistant", [Text("Use <image>.")]),
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (llava("<image><image>", "a", image="a"), "2 image placeholder.* 1 image file"),
        (llava("<image>", "a", image=["a", "b"]), "1 image placeholder.* 2 image file"),
        (llava("<image>", "a"), "1 image placeholder.* 0 image file"),
        (llava("<sound-0>", "a", sound="s"), r"numbered \[0\]"),
        (llava([{"type": "image", "path": "a"}], "a", image="b"), "name each file in one way"),
        (llava("q", 5), "must be text"),
        (llava("q", None), "must be text"),
        (llava("q", "a", image=7), "image media must be a path"),
        (llava("q", "a", id=["x"]), "'id' must be"),
        (llava("q", "a", tools="[1]"), "'tools' must be"),
        (llava("q", "a", tools=5), "'tools' must be"),
        (llava([{"type": "smell"}], "a"), "cannot read the part"),
        ({"conversations": 5}, "must be a list of turns"),
        ({"image": ["a", "b"], "caption": ["x", "y"]}, "as many captions"),
        (llava("q", video=" "), "must be a path"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "unknown role 'narrator'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "the tool call"),
        ({"messages": [{"role": "user", "tool_calls": [{"name": "f"}]}]}, "only the assistant"),
        ({"messages": [{"role": "A", "content": "x"}, {"role": "user", "content": "x"}]}, "role"),
        (llava([URL_A, "<IMG_CONTEXT><IMG_CONTEXT>"], "a"), "2 placeholder.* 1 media"),
        (llava("q", "a", video="v", clip=[3, 1]), r"\[start, end\]"),
        (llava("q", "a", image="a", box=[1, 2, 3]), "x1, y1, x2, y2"),
        (llava("q", "a", box=[1, 2, 3, 4]), "no image"),
        (llava("q", "a", image="data:image/png;base64,*"), "not base64"),
        ({"question": "2+2?", "answer": 4.5}, "must be text"),
        ({"text_list": ["a"], "image_info": [{"matched_text_index": 1}]}, "from 0 to 0"),
        ({"texts": ["a"], "images": []}, "one length"),
        ({"messages": [{"role": "assistant", "content": "x", "weight": -1}]}, "'weight' must"),
        ({"prompt": "q"}, r"keys \['prompt'\]\. Nearest: alpaca \(needs 'instruction' and 'output"),
        ({"mesages": [1], "n": 1}, r"keys \['mesages', 'n'\]\. Nearest: messages"),
        ({"image": "a", "titel": "x"}, "Nearest: caption.*--column"),
        ({"image": "a", "caption": None}, r"nothing in \['caption'\]"),
        (5, "must be a JSON object"),
    ],
)
def test_a_bad_record_is_told_why(record, message):
    with pytest.raises(BadSample, match=message):
        read(record)


def test_ids_are_distinct_strings_and_unused_fields_are_kept_and_counted(tmp_path):
    rows = [llava("q", "a", id="007"), llava("q", "a", id=7, hint="Think."), llava("q", "a")]
    rows += [{"id": "lost", "hint": "?"}]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    samples = ingested(file)
    assert [sample["id"] for sample in samples] == ["007", "7", "a.jsonl:3"]
    assert samples[1]["extra"] == {"hint": "Think."}
    assert rejects(tmp_path / "out")[0]["id"] == "lost"
    assert ingest(file, tmp_path / "out").notes == {"unused field 'hint', kept as extra": 1}


def test_keep_selects_among_unused_fields_and_the_others_are_still_counted():
    notes, record = set(), llava("q", "a", Score=1, tags=["x"], hint="Think.")
    assert read(record, notes, keep=["score,tags"]).extra == {"score": 1, "tags": ["x"]}
    assert "unused field 'hint', dropped" in notes


def test_fields_that_are_dropped_are_noted():
    record, notes = llava([{"type": "video", "video": "v", "fps": 7}], "a"), set()
    record["conversations"][1]["mood"] = "kind"
    read(record, notes)
    assert notes == {"unused part field 'fps'", "unused turn field 'mood'"}


@pytest.mark.parametrize(
    "names", [(" Human", "GPT "), ("Q", "A"), ("user", "Llama"), ("b", "Answer")]
)
def test_roles_are_found_however_they_are_spelt(names):
    turns = [{"From": "System", "Value": "s"}, *({"From": n, "Value": "x"} for n in names * 2)]
    roles = [turn.role for turn in read({"Conversations": turns}).messages]
    assert roles == ["system", "user", "assistant", "user", "assistant"]


def test_a_leftover_answer_is_dropped_from_sharegpt_alone():
    said, notes = [("gpt", "…so."), ("human", "q"), ("gpt", "a")], set()
    sample = read({"conversations": [{"from": r, "value": v} for r, v in said]}, notes)
    assert (outline(sample), len(notes)) == (["user: q", "assistant: a"], 1)
    assert len(read([{"role": r, "content": v} for r, v in said]).messages) == 3


@pytest.mark.parametrize(
    "turn",
    [
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
        {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": 1}'}},
        {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]},
    ],
)
def test_tool_calls_take_the_form_that_templates_expect(turn):
    answer = read([{"role": "user", "content": "q"}, turn]).messages[1]
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    assert (answer.role, answer.content, answer.tool_calls) == ("assistant", [], [call])


QA = ["user: q", "assistant: 4"]
GOOD, BAD = said("<image>q", "good"), said("<image>q", "bad")


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "<image>q", "input": "", "chosen": "good", "rejected": "bad"},
        {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"chosen": GOOD, "rejected": BAD},
        {"prompt": "<image>q", "messages": GOOD, "chosen": GOOD, "rejected": BAD},
        {"prompt": "q ", "chosen": GOOD, "rejected": BAD},
        {"prompt": "Other words", "chosen": GOOD, "rejected": BAD},
        {"messages": GOOD, "chosen": "good", "rejected": "bad"},
    ],
)
def test_every_form_of_a_pair_gives_one_prompt_and_two_endings(record):
    assert outline(read(record | {"image": "a"})) == [
        "user: [image a] q",
        "chosen assistant: good",
        "rejected assistant: bad",
    ]


@pytest.mark.parametrize(
    ("record", "settings", "turns"),
    [
        ({"image": "a", "text": "The <image> tag"}, {}, ["document: [image a] The <image> tag"]),
        ({"image": "a", "text": "<image>\nA cat"}, {}, ["document: [image a] A cat"]),
        ({"image": "a", "url": "b", "text": "[1]"}, {}, ["document: [image a] [1]"]),
        ({"url": "b", "text": "x"}, {"format": "text"}, ["document: x"]),
        ({"path": "frames/", "cap": "x"}, {}, ["document: [video ] x"]),
        ({"file": "a.pth"}, {}, ["document: [tensor a.pth]"]),
        (
            {"video": "v", "cap": "x", "src_video_mask": "m.png", "src_ref_images": float("nan")},
            {},
            ["document: [video v] [image m.png purpose=mask] x"],
        ),
        ({"text": "old", "m": {"new": ["x"]}}, {"column": "caption=m.new.0"}, ["document: x"]),
        ({"a": "x", "b": "y"}, {"column": ["text=a", "text=b"]}, ["document: x|y"]),
        (
            {"text": "x", "clip": 0.3, "file": "a.jpg"},
            {"column": "clip="},
            ["document: [image a.jpg] x"],
        ),
        ({"instruction": "", "prompt": "q", "output": 4, "chosen": "", "rejected": ""}, {}, QA),
        ({"prompt": said("q"), "completion": said("", "4")[1:]}, {}, QA),
        ({"conversation": [{"system": "", "input": "q", "output": "4"}]}, {}, QA),
        ({"texts": [{"user": "q", "assistant": "4"}], "images": "[]"}, {}, QA),
        ({"file_name": "a.py", "question": "q", "answer": "4"}, {}, QA),
        (
            {"file_name": "a.png", "question": "q", "answer": "4"},
            {},
            ["user: [image a.png] q", QA[1]],
        ),
        ({"prompt": '{"role": "x"}', "output": "4"}, {}, ['user: {"role": "x"}', QA[1]]),
        ({"question": "q", "answer": "4", "d": "x"}, {"column": "caption=d"}, ["document: x"]),
        ([{"role": "tool", "content": {"rain": 1}}], {}, ['tool: {"rain": 1}']),
        ([{"Role": "User", "Content": [{"Type": "Text", "Text": "q"}]}], {}, QA[:1]),
        (
            {"image": "a", "chosen": "x", "rejected": "y"},
            {},
            ["chosen document: [image a] x", "rejected document: [image a] y"],
        ),
        (llava("Is <video> HTML?"), {"placeholders": False}, ["user: Is <video> HTML?"]),
    ],
)
def test_captions_and_flags(record, settings, turns):
    assert outline(read(record, **settings)) == turns


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("caption", "not TARGET=SOURCE"),
        ("captoin=x", "did you mean 'caption'"),
        ("id=a id=b", "two"),
    ],
)
def test_a_wrong_column_rule_is_refused(column, message):
    with pytest.raises(SettingsError, match=message):
        read(chat("q", "a"), column=column.split())


@pytest.mark.parametrize(
    ("record", "settings", "note"),
    [
        ({"text": "x", "image": ""}, {}, "caption without its media"),
        ({"text": "x", "image": "a"}, {"column": "image=pics"}, "without the key 'pics'"),
        ({"text": "x", "video": {"path": "v", "codec": 1}}, {}, "unused media field 'codec'"),
    ],
)
def test_what_may_be_a_misreading_is_noted(record, settings, note):
    read(record, notes := set(), **settings)
    assert note in " ".join(notes)


def test_a_column_may_lie_in_each_item_of_a_list():
    record = {"image": "a.jpg", "sentences": [{"raw": "A cat."}, {"raw": "A pet."}]}
    sample = read(record, column="caption=sentences.raw")
    assert outline(sample) == ["document: [image a.jpg] A cat.|A pet."]


INSIDE_OUT = {"type": "box", "box": [50, 50, 20, 20]}
TOO_FAR = {"type": "box", "box": [0, 0, 2, 2]}


def asked(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("flag", "helped", "unhelped"),
    [
        ("--no-placeholders", llava("<image>", "a"), asked({"type": "image"})),
        ("--box-layout", asked(URL_A, INSIDE_OUT), asked(URL_A, INSIDE_OUT | {"layout": "xyxy"})),
        ("--box-units", asked(URL_A, TOO_FAR), asked(URL_A, TOO_FAR | {"units": "0-1"})),
    ],
)
def test_a_flag_is_advised_only_where_it_would_be_heeded(flag, helped, unhelped):
    for record in (helped, unhelped):
        with pytest.raises(BadSample) as failure:
            read(record, box_units="0-1" if flag == "--box-units" else None)
        assert (flag in str(failure.value)) == (record is helped)


def test_a_record_of_another_dialect_is_said_not_to_fit_the_flag():
    with pytest.raises(BadSample, match=r"does not fit --format alpaca.*remove --format"):
        read(chat("q", "a"), format="alpaca")
