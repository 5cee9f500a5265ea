"""What a record says is trained: prompts, switches, pairs, verdicts, calls and reasoning."""

import json

import pytest

from mmprep.errors import BadSample
from tests.support.samples import outline, read, said

Q, QA = "user: q", ["user: q", "assistant: a"]
GOOD_BAD = ["chosen assistant: good", "rejected assistant: bad"]


def answered(content="a", **fields):
    return {"messages": [*said("q"), {"role": "assistant", "content": content, **fields}]}


def call(x, **fields):
    text = json.dumps({"name": "f", "arguments": {"x": x}})
    return {"role": "tool_call", "content": text, **fields}


def text(value, **fields):
    return {"type": "text", "text": value, **fields}


@pytest.mark.parametrize("spell", [lambda turns: turns, json.dumps, repr])
@pytest.mark.parametrize(("asks", "answers"), [("prompt", "completion"), ("input", "output")])
def test_answers_within_a_prompt_are_context(spell, asks, answers):
    record = {asks: spell(said("q", "weak", "more")), answers: spell(said("", "good")[1:])}
    expected = [Q, "assistant, not a target: weak", "user: more", "assistant: good"]
    assert outline(read(record)) == expected


OFF = [{"loss_scale": 0}, {"loss_weight": 0.0}, {"Loss": "False"}, {"weight": "0"}]
OFF += [{"masked": True}, {"step_loss_mask": 0}, {"training": False}, {"loss": True, "weight": 0}]


@pytest.mark.parametrize("switch", OFF)
def test_any_switch_makes_an_answer_context(switch):
    for record in (answered(**switch), answered([text("a", **switch)])):
        assert outline(read(record)) == [Q, "assistant, not a target: a"]


@pytest.mark.parametrize("switch", [{"loss_scale": 1.0}, {"masked": False}, {"weight": None}])
def test_a_switch_that_is_on_or_absent_changes_nothing(switch):
    assert outline(read(answered(**switch))) == QA


@pytest.mark.parametrize("key", ["loss_scale", "loss_weight", "weight"])
def test_an_answer_keeps_its_weight_unless_that_is_ignored(key):
    for record in (answered(**{key: "0.5"}, train=True), answered([text("a", **{key: 0.5})])):
        assert [turn.weight for turn in read(record).messages] == [None, 0.5]
    assert read(answered(**{key: 0.5}), ignore=key).messages[1].weight is None
    assert not read(answered(**{key: 0.5}, train=False)).messages[1].train
    for bad in (-0.5, "much", [0.5], 1e9):
        with pytest.raises(BadSample, match=f"'{key}' must be a number.*--ignore {key}"):
            read(answered(**{key: bad}))


def test_a_record_keeps_its_weight_where_the_key_can_mean_nothing_else():
    assert read(answered() | {"sample_weight": 2.5}).loss_weight == 2.5
    assert read({"text": "a", "w": "0.1"}, column="loss_weight=w").loss_weight == 0.1
    assert read(answered() | {"loss_weight": 2}, ignore="loss_weight").loss_weight == 1
    with pytest.raises(BadSample, match="--column loss_weight=weight"):
        read(answered() | {"weight": 2})
    with pytest.raises(BadSample, match="weight is 0"):
        read(answered() | {"w": 0}, column="loss_weight=w")


@pytest.mark.parametrize(
    "record",
    [
        answered(weight=0.5, loss_scale=2),
        answered([text("a", weight=0.5), text("b")]),
        answered([text("a", weight=0.5)], weight=0.5),
        answered(train=0.5),
        {"messages": [{"role": "user", "content": "q", "weight": 0.5}, *said("q", "a")[1:]]},
    ],
)
def test_weights_that_leave_a_doubt_are_refused(record):
    with pytest.raises(BadSample):
        read(record)


PROMPTS = {
    "TRL": ({"prompt": said("q"), "solution": "4"}, {"solution": "4"}),
    "TRL's text": ({"prompt": "q", "answer": 0}, {"answer": 0}),
    "verl": (
        {"prompt": said("q"), "reward_model": {"style": "rule", "ground_truth": "4"}},
        {"reward_model": {"style": "rule", "ground_truth": "4"}},
    ),
    "EasyR1": ({"problem": "q", "answer": "4"}, {"answer": "4"}),
    "ms-swift": ({"messages": said("q"), "solution": "4"}, {"solution": "4"}),
    "ms-swift's answered": ({"messages": said("q", "4")}, {"reference_answer": "4"}),
}


@pytest.mark.parametrize(("record", "truth"), PROMPTS.values(), ids=PROMPTS)
def test_a_prompt_keeps_its_ground_truth(record, truth):
    sample = read(record | {"level": 3, "by": "x"}, format="prompt", keep="level")
    assert (outline(sample), sample.extra) == ([Q], truth | {"level": 3})


def test_a_prompt_is_read_as_one_only_if_a_flag_says_so():
    for name in ("TRL", "verl", "EasyR1", "ms-swift"):
        with pytest.raises(BadSample, match="--format prompt"):
            read(PROMPTS[name][0])
    written = read(PROMPTS["EasyR1"][0], format="prompt", user="{problem} Think.")
    assert (outline(written), written.extra) == (["user: q Think."], {"answer": "4"})
    longer = read({"prompt": said("q", "a", "more")}, format="prompt")
    assert outline(longer) == [Q, "assistant, not a target: a", "user: more"]
    with pytest.raises(BadSample, match="continue"):
        read({"prompt": said("q", "The answer is")}, format="prompt")


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        (answered() | {"label": False}, {}),
        (answered() | {"Label": "FALSE"}, {}),
        (answered() | {"kto_tag": 0}, {}),
        (answered() | {"label": 0}, {"column": "kto_tag=label"}),
        (answered() | {"meta": {"ok": False}}, {"column": "kto_tag=meta.ok"}),
        (answered(label=False), {}),
        (answered(label=False) | {"label": True}, {}),
        ({"prompt": "q", "completion": "a", "label": False}, {}),
        ({"x": "q", "y": "a", "label": False}, {"user": "{x}", "assistant": "{y}"}),
    ],
)
def test_an_undesirable_answer_is_kept_as_such_and_is_no_target(record, settings):
    sample = read(record, notes := set(), **settings)
    assert "undesirable answer (KTO)" in notes
    assert outline(sample) == [Q, "assistant, undesirable: a"]
    assert not sample.messages[-1].train


def test_a_verdict_is_on_the_last_answer_alone():
    sample = read({"messages": said("q", "first", "more", "a"), "label": True})
    assert [(turn.train, turn.desirable) for turn in sample.messages[1::2]] == [
        (False, None),
        (True, True),
    ]


def test_a_label_that_a_template_shows_is_no_verdict():
    sample = read({"claim": "q", "label": False}, user="{claim}", assistant="{label}")
    assert outline(sample) == [Q, "assistant: false"]


@pytest.mark.parametrize(
    "record",
    [
        answered("good") | {"rejected_response": "bad"},
        answered("good") | {"rejected_response": said("", "bad")[1:]},
        answered("good") | {"rejected_messages": said("q", "bad")},
        {"query": "q", "response": "good", "rejected_response": "bad"},
        {"instruction": "q", "chosen_response": "good", "rejected_response": "bad"},
        {"chosen_messages": said("q", "good"), "rejected_messages": said("q", "bad")},
        {"chosen": json.dumps(said("q", "good")), "rejected": json.dumps(said("q", "bad"))},
    ],
)
def test_a_rejected_side_under_any_key_makes_a_pair(record):
    assert outline(read(record)) == [Q, *GOOD_BAD]


def test_sides_that_differ_only_in_embedded_media_part_at_it():
    record = {"messages": said("<image>q", "first", "more", "a"), "system": "s"}
    sample = read(record | {"images": [b"\xff1"], "rejected_images": [b"\xff2"]})
    assert [turn.role for turn in sample.messages] == ["system"]
    for side in (sample.chosen, sample.rejected):
        assert [turn.train for turn in side if turn.role == "assistant"] == [False, True]


def test_a_pair_whose_sides_begin_with_the_same_call_keeps_its_prompt():
    start = [call(1), {"role": "tool", "content": "r"}]
    sides = {key: [*start, *said("", key)[1:]] for key in ("chosen", "rejected")}
    assert outline(read({"prompt": "q", **sides}))[0] == Q


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("The sea is calm.", "The sea is cold.", "The sea is"),
        ("The sea", "The sea is cold.", "The"),
        ("海很平静", "海很冷", "海很"),
        ("Calm.", "Cold.", ""),
    ],
)
def test_what_two_texts_share_is_their_prompt(chosen, rejected, prompt):
    sample = read({"chosen": chosen, "rejected": rejected})
    assert sample.continued_text() == prompt
    wholes = [turn.content[0].text for (turn,) in sample.documents().values()]
    assert wholes == [chosen, rejected]


BOTH = "[call f {'x': 1}] [call f {'x': 2}]"
ANSWER = {"role": "assistant", "content": "a"}


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([ANSWER, call(1), call(2)], [f"assistant: a {BOTH}"]),
        ([call(1, loss=False), call(2)], [f"assistant, not a target: {BOTH}"]),
        ([ANSWER | {"loss_scale": 1}, ANSWER], ["assistant: aa"]),
        ([ANSWER, ANSWER], ["assistant: a"] * 2),
        (
            [call(1), {"role": "tool_response", "content": "r"}, call(2)],
            ["assistant: [call f {'x': 1}]", "tool: r", "assistant: [call f {'x': 2}]"],
        ),
        (
            [
                {
                    "role": "assistant",
                    "tool_calls": [{"name": "f", "args": {"x": n}} for n in (1, 2)],
                }
            ],
            [f"assistant: {BOTH}"],
        ),
    ],
)
def test_entries_that_are_one_answer_become_one_turn(turns, expected):
    assert outline(read([*said("q"), *turns])) == [Q, *expected]


@pytest.mark.parametrize(
    "record",
    [
        answered(thinking="hm"),
        answered(reasoning="hm", reasoning_content="hm"),
        answered(thinking="hm", reasoning_content=""),
        answered(reasoning_content=[text("h"), text("m")]),
        answered([{"type": "thinking", "thinking": "hm", "signature": "x"}, text("a")]),
        answered([{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "a"}]),
        {"question": "q", "thinking": "hm", "answer": "a"},
    ],
)
def test_reasoning_is_read_under_any_key(record):
    assert outline(read(record)) == [Q, "assistant: [reasoning hm] a"]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_content_that_spells_its_parts_is_parsed(spell):
    asked = [{"type": "image", "text": None}, text("q")]
    record = {"messages": said(spell(asked), spell([text("a")])), "images": ["a.jpg"]}
    assert outline(read(record)) == ["user: [image a.jpg] q", "assistant: a"]


@pytest.mark.parametrize(
    "answer",
    [[text("Title", bbox=[1, 2, 3, 4])], {"type": "video"}, [{"text": "STOP"}], ["type", "b"]],
)
def test_an_answer_in_json_stays_text(answer):
    assert outline(read(answered(json.dumps(answer)))) == [Q, f"assistant: {json.dumps(answer)}"]


def test_a_caption_that_spells_a_list_is_several_but_a_text_is_not():
    spelt = "['A cat.', 'A dog.']"
    assert outline(read({"image": "a", "text": spelt})) == ["document: [image a] A cat.|A dog."]
    assert outline(read({"caption": spelt})) == ["document: A cat.|A dog."]
    for settings in ({}, {"format": "text"}):
        assert outline(read({"text": spelt}, **settings)) == [f"document: {spelt}"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([*said("q"), ANSWER | {"loss": False}, call(1)], "a part of one answer"),
        ([*said("q"), ANSWER | {"loss": False}, ANSWER], "a part of one answer"),
        (answered([text("a", weight=0), text("b")]), "a part of one answer"),
        (answered(train_detail=[{"begin_offset": 0}]), "'train_detail'.*--ignore train_detail"),
        (answered(channel="analysis"), "Harmony's channel"),
        (answered([{"type": "redacted_thinking", "data": "x"}]), "encrypted"),
        (answered([{"type": "tool_use", "name": "f", "input": {}}, text("a")]), "calls last"),
        (answered(tool_calls=[{"name": "f", "kwargs": {"x": 1}}]), "the tool call"),
        ([{"role": "user", "content": "q", "train": True}, ANSWER], "--targets all"),
        (answered() | {"kto_tag": "maybe"}, "'kto_tag' must"),
        (answered() | {"rejected_response": "a"}, "equals the chosen"),
        (answered() | {"rejected_response": said("q", "b")}, "a user's turn"),
        ({"messages": said("q"), "rejected_response": "b"}, "no answer after"),
        (answered() | {"chosen": "b", "rejected": "c"}, "not the chosen one"),
        (answered() | {"image": "a", "rejected_messages": said("x", "b")}, "'rejected_images'"),
        (answered("<image>") | {"images": ["a"]}, "only <image> is in the assistant"),
    ],
)
def test_what_cannot_be_trained_as_it_is_meant_is_refused(record, message):
    with pytest.raises(BadSample, match=message):
        read(record)


@pytest.mark.parametrize(
    ("endings", "dialect"),
    [({"completion": " calm."}, "alpaca"), ({"chosen": " calm.", "rejected": " c"}, "preference")],
)
def test_a_text_that_continues_its_prompt_is_a_chat_only_by_a_flag(endings, dialect):
    record = {"prompt": "The sea is", **endings}
    with pytest.raises(BadSample, match=f"with a space.*--format {dialect}"):
        read(record)
    assert outline(read(record, format=dialect))[0] == "user: The sea is"
    assert outline(read(record | {"system": "s"}))[1] == "user: The sea is"


def test_an_answer_that_is_one_json_object_stays_text():
    reply = '{"type": "image", "url": "a.png"}'
    assert outline(read(answered(reply))) == [Q, f"assistant: {reply}"]
