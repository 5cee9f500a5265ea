"""A field that could change what is trained or shown is honoured, or rejects the record."""

import re

import pytest

from mmprep.errors import BadSample
from tests.support.samples import llava, outline, read, said

QA = {"question": "Why?", "answer": "So."}
CHAT = llava("Why?", "So.")
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}
PHOTO, FILM = {"image": "a.jpg", "text": "A cat."}, {"video": "v.mp4", "text": "A cat."}
SOUND = {"audio": "a.wav", "text": "Hello."}

MEANINGFUL = [
    (CHAT, {"weight": 0.3}),
    (CHAT, {"Loss-Scale": "0"}),
    (CHAT, {"loss": False}),
    (CHAT, {"loss_mask": [True, False]}),
    (CHAT, {"mask": "Assistant"}),
    (CHAT, {"label": 0}),
    (CHAT, {"is_correct": False}),
    (CHAT, {"labels": [True, False]}),
    (CHAT, {"rejected": "No."}),
    (CHAT, {"negative_messages": [said("x")]}),
    (CHAT, {"history": [["Hi", "Hello"]]}),
    (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}),
    (CHAT, {"custom": {"_skipme": True}}),
    (llava("Why?", "So.", "And?"), {"completion": "Thus."}),
    (llava("Why?", "So.", "And?"), {"solution": "Thus."}),
    (llava("Why?", "So.", "And?"), {"reward_model": {"ground_truth": 4}}),
    ({"question": "Which?", "answer": "B"}, {"A": "Red", "B": "Blue"}),
    ({"question": "Which?", "answer": "(B)"}, {"option_1": "Red"}),
    (SOUND, {"answer": "Hallo."}),
    (SOUND, {"channel_selector": [0, 2]}),
    (PAIR, {"margin": 0.5}),
    (PAIR, {"rejected_images": ["b.jpg"]}),
    (PAIR, {"context": "A long story."}),
    (QA, {"context": "A long story."}),
    (QA, {"choices": ["So.", "Not so."]}),
    (QA, {"query": "Another thing?"}),
    (QA, {"Complex_CoT": "First this."}),
    (QA, {"picture": "a.png"}),
    (QA | {"image": "a.jpg"}, {"image_2": "b.jpg"}),
    ({"question": "q", "answers": ["a", "b"]}, {"label": 1}),
    (PHOTO, {"label": "False"}),
    (PHOTO, {"question": "What is it?"}),
    (PHOTO, {"crop": [0, 0, 5, 5]}),
    (PHOTO, {"Rotation": "90.0"}),
    (PHOTO, {"pages": [1, 2]}),
    ({"texts": ["a", None], "images": [None, "a.jpg"]}, {"video": "v.mp4"}),
    (FILM, {"start": 1, "end": 2}),
    (FILM, {"Start Time": "0:00:01.5", "End Time": "0:00:03"}),
    (FILM, {"start_frame": 10}),
    (FILM, {"timestamp": "['0:00:01', '0:00:02']"}),
    (FILM, {"cut": [0, 90]}),
    (FILM, {"offset": 3}),
    (SOUND, {"begin_time": 4.5}),
    (SOUND, {"channel": "B"}),
    (SOUND, {"context": "Translate it."}),
    ({"text": "Hello."}, {"recording_id": "r1"}),
]


@pytest.mark.parametrize(("record", "fields"), MEANINGFUL, ids=lambda value: next(iter(value)))
def test_the_flag_that_a_refusal_names_makes_the_field_metadata(record, fields):
    with pytest.raises(BadSample, match=re.escape(repr(next(iter(fields))))) as refusal:
        read(record | fields)
    names = re.search(r"--ignore (\S+) if it", str(refusal.value))[1]
    sample = read(record | fields, ignore=names)
    assert (outline(sample), sample.extra) == (outline(read(record)), fields)


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        (CHAT, {"weight": 1.0, "loss": 2.31, "label": "physics", "mask": "User", "score": 0}),
        (CHAT, {"channel": "math", "start": 3, "page": 4, "offset": 7, "timestamp": 1.5}),
        (CHAT, {"source": "manual.pdf", "file_name": "manual.pdf", "host": "http://example.pt"}),
        (CHAT, {"answer": "B", "choices": ["x", "y"], "rejected": False, "sha": "00ff"}),
        (CHAT, {"reasoning": "on", "thinking": "False", "solution": "Thus."}),
        (llava("Why?", "<think>I see.</think>So."), {"thinking": "I see."}),
        (QA, {"a": "one", "candidates": ["Thus."]}),
        (SOUND, {"translation": "Hallo.", "answer": "Hello.", "channel_selector": "average"}),
        (PAIR, {"score_chosen": 8, "rejected_model": "m", "chosen_response": "a", "margin": 0}),
        (QA, {"query": "Why? Be brief.", "user": "ann", "category": "Art", "context": "Why?"}),
        (PHOTO, {"label": 0, "page": 3, "clip": 0.31, "channel": 3, "rotation": 0, "start": 1}),
        (PHOTO, {"image_url": "http://localhost/a.jpg", "thumbnail": "t.jpg", "prompt": "cat"}),
        (FILM, {"timestamp": 1700000000, "start_time": "2020-01-01 10:00", "duration": 9}),
        (SOUND, {"channel": "News 24", "channels": 2, "duration": 3, "segments": [{"end": 1}]}),
    ],
)
def test_ordinary_metadata_passes(record, fields):
    sample = read(record | fields)
    assert (outline(sample), sample.extra) == (outline(read(record)), fields)


@pytest.mark.parametrize(
    ("fields", "settings", "first"),
    [
        ({"context": "Once."}, {"user": "{context} {question}"}, "user: Once. Why?"),
        ({"pic": "a.png"}, {"column": "image=pic"}, "user: [image a.png] Why?"),
        ({"video": "v", "clip": [1, 2]}, {"column": "clip="}, "user: [video v] Why?"),
        ({"video": "v", "clip": [1, 2]}, {"ignore": "Clip"}, "user: [video v] Why?"),
        (
            {"video": "v", "span": [[1, 2]]},
            {"column": "clip=span.0"},
            "user: [video v clip=(1.0, 2.0)] Why?",
        ),
    ],
)
def test_a_field_that_a_flag_names_is_not_in_doubt(fields, settings, first):
    assert outline(read(QA | fields, **settings))[0] == first


@pytest.mark.parametrize(
    "settings", [{"column": "answer=chosen"}, {"assistant": "{chosen}"}, {"format": "messages"}]
)
def test_flags_may_take_the_chosen_side_alone(settings):
    record = PAIR | ({"messages": said("q", "a")} if "format" in settings else {})
    assert outline(read(record, **settings)) == ["user: q", "assistant: a"]


@pytest.mark.parametrize(
    ("turn", "key"),
    [
        ({"content": "q", "images": ["a.jpg"]}, "images"),
        ({"content": "<video>", "start_time": 3}, "start_time"),
        ({"content": [{"type": "video", "video": "v", "start_frame": 3}]}, "start_frame"),
        ({"content": [{"type": "image", "image": "a", "crop": [0, 0, 1, 1]}]}, "crop"),
        ({"content": [{"image": "a", "text": "Hi"}]}, "text"),
        ({"content": [{"type": "audio", "audio": {"bytes": b"\xff", "start_ms": 5}}]}, "start_ms"),
    ],
)
def test_the_rule_holds_within_turns_and_parts(turn, key):
    record = {"messages": [{"role": "user", **turn}], "video": "v" * ("start_time" in turn)}
    with pytest.raises(BadSample, match=f"'{key}'.*--ignore {key} "):
        read(record)
    read(record, notes := set(), ignore=key)
    assert f"field '{key}'" in " ".join(notes)


def test_the_flags_that_a_grpo_prompt_is_given_train_its_solution_alone():
    record = {"messages": said("q", "weak", "more"), "solution": "good"}
    for half in ((), "answer=solution"):
        with pytest.raises(BadSample, match="--column prompt=messages --column answer=solution"):
            read(record, column=half)
    turns = outline(read(record, column=["prompt=messages", "answer=solution"]))
    assert turns[1::2] == ["assistant, not a target: weak", "assistant: good"]
    read({"messages": record["messages"]}, notes := set())
    assert "ends in a prompt" in notes.pop()


def test_a_translated_sound_is_trained_on_its_translation():
    task = {"source_lang": "de", "target_lang": "en", "taskname": "ast"}
    canary = read({"audio_filepath": "a.wav", "answer": "Hello."} | task)
    assert (outline(canary), canary.extra) == (outline(read(SOUND)), task)
    for key in ("answer", "translation"):
        record = {"audio": "a.wav", "text": "Hallo.", key: "Hello."} | task
        with pytest.raises(BadSample, match=f"--column caption={key}"):
            read(record)
        assert outline(read(record, column=f"caption={key}")) == outline(canary)
