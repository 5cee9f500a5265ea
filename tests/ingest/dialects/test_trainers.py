"""Each form of record in six trainers' format docs is read as they mean it, or refused.

The records have the keys and the structure of those examples, and content of our own. One is
followed by its turns, with ` / ` between them, or by `refused: ` and words of the message.
"""

import json

import pytest

from mmprep.errors import BadSample
from tests.support.samples import cut, outline, read, said, supervision

QA, PAIR = "user: q / assistant: a", "user: q / chosen assistant: a / rejected assistant: b"
SYSTEM, ASKS, A, B = (
    {"role": "system", "content": "s"},
    said("q"),
    said("", "a")[1:],
    said("", "b")[1:],
)
TWICE, CONTEXT = said("p", "o", "q", "a"), "user: p / assistant, not a target: o"
CALLED = "[call f {'x': 1}]"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALLS = [{"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}]
CALL = {"role": "tool_call", "content": '{"name": "f", "arguments": {"x": 1}}'}
USE = {"type": "tool_use", "id": "t", "name": "f", "input": {"x": 1}}
SEES = said("<image>q", "a")
OTHER_IMAGE = (
    "chosen user: [image i] q / chosen assistant: a / "
    "rejected user: [image j] q / rejected assistant: a"
)


def chat(*turns, **fields):
    return {"messages": [*turns], **fields}


def shared(*values, names=("human", "gpt"), **fields):
    turns = [{"from": names[i % len(names)], "value": value} for i, value in enumerate(values)]
    return {"conversations": turns, **fields}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def result(content, role="tool", **fields):
    return {"role": role, "content": content, **fields}


def text(value, key="text", **fields):
    return {"type": "text", key: value, **fields}


def image(**source):
    return {"type": "image", "source": source}


def grounded(reply, **objects):
    return chat(*said("<image>Find <ref-object>", reply), images=["i"], objects=objects)


AGENT = [*ASKS, CALL, CALL, result("r", "tool_response"), result("t", "tool_response"), *A]
ACTED = f"user: q / assistant: {CALLED} {CALLED} / tool: r / tool: t"
BOX, FOUND = [1, 2, 30, 40], "user: [image i] Find owl / assistant:"
SHOWN = "[box (1.0, 2.0, 30.0, 40.0)"

SWIFT = [
    (chat(SYSTEM, *TWICE), f"system: s / user: p / assistant: o / {QA}"),
    ({"system": "s", "conversation": [{"human": "q", "assistant": "a"}]}, f"system: s / {QA}"),
    (
        chat(*ASKS, answer(None, tool_calls=CALLS), result("r")),
        f"user: q / assistant: {CALLED} / tool: r",
    ),
    (
        chat(
            *said(
                [
                    text("q"),
                    {"type": "image_url", "image_url": {"url": "i"}},
                    {"type": "image_url", "image_url": "j"},
                ]
            ),
            answer([text("a")], tool_calls=CALLS),
        ),
        f"user: q [image i] [image j] / assistant: a {CALLED}",
    ),
    (
        chat(
            answer([text("a"), USE]),
            *said([{"type": "tool_result", "tool_use_id": "t", "content": "r"}]),
        ),
        f"assistant: a {CALLED} / tool: r",
    ),
    (
        chat(
            *said(
                [text("q"), image(type="base64", media_type="image/png", data="AAAA")],
                [USE],
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "t",
                        "content": [image(type="url", url="j"), text("r")],
                    }
                ],
            )
        ),
        f"user: q [image ] / assistant: {CALLED} / tool: [image j] r",
    ),
    (
        {"system": "s", "query": "q", "response": "a", "history": [["p", "o"]]},
        f"system: s / user: p / assistant: o / {QA}",
    ),
    (
        {"system": "s", "instruction": "p", "input": "q", "output": "a"},
        r"system: s / user: p\nq / assistant: a",
    ),
    (chat(*A), "document: a"),
    (chat(*said("p"), answer("o", loss=False), *ASKS, answer("a", loss=True)), f"{CONTEXT} / {QA}"),
    (
        chat(*ASKS, answer("o", loss_scale=1.0), answer("a", loss_scale=2.0)),
        "refused: a part of one answer",
    ),
    (
        chat(*ASKS, CALL | {"loss": False}, CALL),
        f"user: q / assistant, not a target: {CALLED} {CALLED}",
    ),
    (
        chat(*SEES, images=["i"], chat_template_kwargs={"max_pixels": 9}),
        "refused: 'chat_template_kwargs'",
    ),
    (
        chat(*ASKS, chat_template_kwargs={"enable_thinking": False}),
        "refused: 'chat_template_kwargs'",
    ),
    (chat(*ASKS, *A, channel="maths"), QA),
    (chat(*TWICE, rejected_response="b"), f"user: p / assistant: o / {PAIR}"),
    (
        chat(*SEES, images=["i"], rejected_messages=said("<image>q", "b"), rejected_images=["i"]),
        PAIR.replace("q", "[image i] q"),
    ),
    (chat(*SEES, images=["i"], rejected_messages=SEES, rejected_images=["j"]), OTHER_IMAGE),
    (chat(*SEES, images=["i"], rejected_response="b"), PAIR.replace("q", "[image i] q")),
    (chat(*SEES, images=["i"], rejected_images=["j"]), OTHER_IMAGE),
    (chat(*SEES, images=["i"], rejected_response=B), PAIR.replace("q", "[image i] q")),
    # Its code, unlike a comment in its docs, keeps the results of tools in the prompt.
    (chat(*AGENT, tools=json.dumps([TOOL]), rejected_response=B), PAIR.replace("user: q", ACTED)),
    (chat(*ASKS, *A, label=False), "user: q / assistant, undesirable: a"),
    (chat(*TWICE, label=True), f"{CONTEXT} / user: q / assistant, desirable: a"),
    # Prompts for reinforcement learning, classes and scores have no answer, so encode refuses them.
    (chat(SYSTEM, *ASKS), "system: s / user: q"),
    *((chat(*ASKS, label=label), "user: q") for label in (1, 0, [], [0, 2], 0.8, [1.2, -0.6])),
    (chat(*TWICE[:3]), "user: p / assistant: o / user: q"),
    (chat(answer("<image>a<image>b"), images=["i", "j"]), "document: [image i] a [image j] b"),
    (chat(answer("<audio>a"), audios=["w"]), "document: [audio w] a"),
    (
        chat(answer("<image>a<video>b"), images=["i"], videos=["v"]),
        "document: [image i] a [video v] b",
    ),
    (
        chat(*said("<image><image>q", "a"), images=["i", "j"]),
        "user: [image i] [image j] q / assistant: a",
    ),
    (chat(*said("<audio>q", "a"), audios=["w"]), "user: [audio w] q / assistant: a"),
    (
        chat(*said("<image>p<video>q", "a"), images=["i"], videos=["v"]),
        "user: [image i] p [video v] q / assistant: a",
    ),
    (
        chat(*said("<image>q", "<|box_start|>(1,2)<|box_end|>"), images=["i"]),
        "user: [image i] q / assistant: <|box_start|>(1,2)<|box_end|>",
    ),
    (grounded("<ref-object><bbox>", ref=["owl", "it"], bbox=[BOX]), f"{FOUND} {SHOWN} label=it]"),
    (grounded("<bbox><bbox>", ref=["owl"], bbox=[BOX, BOX]), f"{FOUND} {SHOWN}] {SHOWN}]"),
    (grounded("tap <bbox>", ref=["owl"], bbox=[[5, 6]]), f"{FOUND} tap  [points ([5.0, 6.0, 1],)]"),
    (
        grounded('{"at": <bbox>, "is": "<ref-object>"}', ref=["owl", "it"], bbox=[BOX]),
        f'{FOUND} {{"at":  {SHOWN}] , "is": "it"}}',
    ),
    (chat(*AGENT, tools=json.dumps([TOOL])), f"{ACTED} / assistant: a"),
    (
        chat(
            *said("<image>q", "o"), CALL, result("<image>", "tool_response"), *A, images=["i", "j"]
        ),
        f"user: [image i] q / assistant: o {CALLED} / tool: [image j] / assistant: a",
    ),
    (
        chat(SYSTEM, *said("q", "<image>"), images=["i"]),
        "refused: the only <image> is in the assistant",
    ),
]

STEPS = {"prompt": "q", "completions": ["o", "a"], "labels": [True, False]}
TRL = [
    ({"text": "a"}, "document: a"),
    (chat(*ASKS, *A), QA),
    ({"prompt": "q"}, "refused: needs 'instruction' and 'output'"),
    ({"prompt": ASKS}, "refused: needs 'instruction' and 'output'"),
    ({"prompt": "q", "completion": "a"}, QA),
    ({"prompt": ASKS, "completion": A}, QA),
    ({"prompt": "q", "chosen": "a", "rejected": "b"}, PAIR),
    (
        {"chosen": "q a", "rejected": "q b"},
        "document: q / chosen document:  a / rejected document:  b",
    ),
    ({"prompt": ASKS, "chosen": A, "rejected": B}, PAIR),
    ({"chosen": ASKS + A, "rejected": ASKS + B}, PAIR),
    ({"prompt": "q", "completion": "a", "label": True}, "user: q / assistant, desirable: a"),
    ({"prompt": ASKS, "completion": A, "label": False}, "user: q / assistant, undesirable: a"),
    (STEPS, "refused: several completions or steps"),
    *(
        (
            chat(
                *ASKS,
                {"role": "assistant", "tool_calls": CALLS},
                result("r", name="f"),
                *A,
                tools=tools,
            ),
            f"user: q / assistant: {CALLED} / tool: r / assistant: a",
        )
        for tools in ([TOOL], json.dumps([TOOL]))
    ),
    (
        chat(result("s", "developer"), *ASKS, answer("a", thinking="t")),
        "system: s / user: q / assistant: [reasoning t] a",
    ),
    (
        {
            "prompt": said([{"type": "image"}, text("q")]),
            "completion": [answer([text("a")])],
            "images": ["i"],
        },
        "user: [image i] q / assistant: a",
    ),
    ({"prompt": said([text("q")]), "completion": [answer([text("a")])], "images": []}, QA),
]


def v1(role, weight, *parts):
    content = [{"type": kind, "value": value} for kind, value in parts]
    return {"role": role, "content": content, "loss_weight": weight}


V1_ASKS = v1("user", 0.0, ("text", "q"))
LLAMA_FACTORY = [
    (
        {"instruction": "q", "input": "", "output": "a", "system": "s", "history": [["p", "o"]]},
        f"system: s / user: p / assistant: o / {QA}",
    ),
    ({"text": "a"}, "document: a"),
    ({"instruction": "q", "input": "", "chosen": "a", "rejected": "b"}, PAIR),
    (
        shared(
            *("q", CALL["content"], "r", "a"),
            names=("human", "function_call", "observation", "gpt"),
            system="s",
            tools=json.dumps([TOOL["function"]]),
        ),
        f"system: s / user: q / assistant: {CALLED} / tool: r / assistant: a",
    ),
    (
        shared(
            "p",
            "o",
            "q",
            chosen={"from": "gpt", "value": "a"},
            rejected={"from": "gpt", "value": "b"},
        ),
        f"user: p / assistant: o / {PAIR}",
    ),
    (shared("q", "a", kto_tag="false"), "user: q / assistant, undesirable: a"),
    *(
        (shared(f"<{kind}>q", "a", **{f"{kind}s": ["m"]}), f"user: [{kind} m] q / assistant: a")
        for kind in ("image", "video", "audio")
    ),
    (chat(SYSTEM, *ASKS, *A), f"system: s / {QA}"),
    (chat(V1_ASKS, v1("assistant", 1.0, ("text", "a"))), "user, not a target: q / assistant: a"),
    (
        chat(
            v1("user", None, ("image_url", "i"), ("text", "q")),
            v1("assistant", None, ("reasoning", "t"), ("tool_call", CALL["content"])),
        ),
        f"user: [image i] q / assistant: [reasoning t] {CALLED}",
    ),
    (
        {
            "chosen_messages": [V1_ASKS, v1("assistant", 1.0, ("text", "a"))],
            "rejected_messages": [V1_ASKS, v1("assistant", 1.0, ("text", "b"))],
        },
        PAIR.replace("user", "user, not a target"),
    ),
]

PARTLY = [text("o", train=False), text("a", train=True)]
NO_DIALECT = "refused: --user '{KEY}' --assistant '{KEY}'"
REVIEWED = {"scores": "3", "critiques": "Too short.", "instruction": "q", "answer": "a"}
AXOLOTL = [
    ({"text": "a"}, "document: a"),
    (
        {"segments": [{"label": False, "text": "q"}, {"label": True, "text": "a"}]},
        "refused: 'segments'",
    ),
    (chat(*TWICE), f"user: p / assistant: o / {QA}"),
    (shared("q", "a"), QA),
    ({"conversations": [{"role": "user", "value": "q"}, {"role": "model", "value": "a"}]}, QA),
    (
        chat(
            *ASKS,
            {"role": "assistant", "tool_calls": CALLS},
            result("r", tool_call_id="t", name="f"),
            tools=[TOOL],
        ),
        f"user: q / assistant: {CALLED} / tool: r",
    ),
    (
        {
            "conversations": [
                {"from": "human", "value": "q", "train": True},
                {"from": "assistant", "value": "a", "train_detail": [{"train": False}]},
            ]
        },
        "refused: a user turn is marked as trained",
    ),
    (chat(*ASKS, answer(PARTLY)), "refused: a part of one answer"),
    (
        chat(*ASKS, answer([text("a", train=True)], reasoning_content=PARTLY)),
        "refused: a part of one answer",
    ),
    (chat(*ASKS, answer("<think>t</think>a")), "user: q / assistant: <think>t</think>a"),
    (chat(*ASKS, answer("a", reasoning_content="t")), "user: q / assistant: [reasoning t] a"),
    (
        chat(
            result([text("s")], "system"),
            *said([{"type": "image", "url": "i"}, text("q")], [text("a")]),
        ),
        "system: s / user: [image i] q / assistant: a",
    ),
    *(
        ({"instruction": "p", "input": "q", key: "a"}, r"user: p\nq / assistant: a")
        for key in ("output", "response")
    ),
    ({"input": "q", "output": "a"}, QA),
    ({"question": "q", "category": "Birds", "answer": "a"}, QA),
    ({"INSTRUCTION": "q", "RESPONSE": "a"}, QA),
    ({"question": "q", "answer": "a"}, QA),
    ({"system_prompt": "s", "question": "q", "response": "a"}, f"system: s / {QA}"),
    (
        {
            "instruction": "p",
            "input": "q",
            "output": "a",
            "reflection": "Not so.",
            "corrected": "b",
        },
        "refused: 'reflection'",
    ),
    ({"question": "q", "choices": ["a"], "solution": "a", "explanation": "e"}, NO_DIALECT),
    ({"article": "q", "summary": "a"}, NO_DIALECT),
    ({"message_1": "q", "message_2": "a"}, NO_DIALECT),
    ({"article": "c", "unanswerable_question": "q"}, NO_DIALECT),
    ({"instruction": "q", "revision": "a"}, NO_DIALECT),
    ({"prompt": "q", "generation": "a"}, NO_DIALECT),
    *(
        ({key: "c", "question": "q", "answer": "a"}, f"refused: '{key}'")
        for key in ("article", "context")
    ),
    (REVIEWED, "refused: 'critiques'"),
    (REVIEWED | {"revision": "A longer one."}, "refused: 'critiques'"),
    (STEPS, "refused: several completions or steps"),
    (
        {"input_ids": [5, 6], "attention_mask": [1, 1], "labels": [-100, 6]},
        "refused: tokenised already",
    ),
    (
        {"system": "s", "instruction": "q", "chosen_response": "a", "rejected_response": "b"},
        f"system: s / {PAIR}",
    ),
    ({"chosen": ASKS + A, "rejected": ASKS + B}, PAIR),
    *(
        ({"system": "s", key: "q", "chosen": "a", "rejected": "b"}, f"system: s / {PAIR}")
        for key in ("input", "question", "prompt")
    ),
    (
        {"system": "s", "prompt": "q", "chosen": ASKS + A, "rejected": ASKS + B},
        f"system: s / {PAIR}",
    ),
    (
        {"prompt": "q", "answers": [{"answer": "a", "rank": 1}, {"answer": "b", "rank": 2}]},
        "refused: name the one",
    ),
    (chat(SYSTEM, *ASKS, chosen=A[0], rejected=B[0]), f"system: s / {PAIR}"),
    *(
        ({"system": "s", key: "q", "completion": "a"}, f"system: s / {QA}")
        for key in ("instruction", "question", "prompt")
    ),
    ({"chosen": ASKS, "completion": A}, "refused: --column TARGET=SOURCE"),
    ({"completion": ASKS + A}, "refused: --column TARGET=SOURCE"),
    (
        {"system": "s", "prompt": "q", "completion": "a", "label": False},
        "system: s / user: q / assistant, undesirable: a",
    ),
    ({"prompt": ASKS, "answer": "a"}, QA),
]

HEARD = {"audio_filepath": "w", "offset": 1, "duration": 2}
SPEAKERS = HEARD | {"label": "infer", "text": "-", "num_speakers": 2, "rttm_filepath": "w.rttm"}
SPOKEN = {"value": "w", "duration": 2, "type": "audio"}
DUPLEX = cut(
    supervisions=[supervision("q", 0, 1), supervision("a", 1, 2)],
    recording={"id": "r", "path": "w", "sampling_rate": 16000},
    custom={"target_audio": {"id": "t", "path": "x", "sampling_rate": 22050}},
)
NEMO = [
    ({"audio_filepath": "w", "duration": 2, "text": "a"}, "document: [audio w] a"),
    (HEARD | {"text": "{'act': 'a'}"}, "document: [audio w clip=(1.0, 3.0)] {'act': 'a'}"),
    ({"text": "a", "tts_text": "A.", "tts_text_normalized": "A."}, "document: a"),
    ({"text": "a"}, "document: a"),
    (
        {"audio_filepath": "w", "text": "a", "normalized_text": "A", "speaker": 5, "duration": 2},
        "document: [audio w] a",
    ),
    (SPEAKERS, "refused: 'rttm_filepath'"),
    (SPEAKERS | {"duration": None, "uem_filepath": "w.uem"}, "refused: 'rttm_filepath'"),
    (HEARD | {"label": "ann"}, "refused: --column TARGET=SOURCE"),
    ({"audio_filepath": "w", "duration": 2, "label": "up"}, "refused: --column TARGET=SOURCE"),
    (
        {"input_filepath": "w", "target_filepath": "x", "duration": 2},
        "refused: a sound as its target",
    ),
    (HEARD | {"context": "q", "answer": "a"}, "user: [audio w clip=(1.0, 3.0)] q / assistant: a"),
    (
        {"audio_filepath": ["w", "x"], "context": "[audio]or[audio]", "answer": "a"},
        "user: [audio w] or [audio x] / assistant: a",
    ),
    (
        {"conversations": [text("q", "value") | {"from": "user"}, SPOKEN | {"from": "assistant"}]},
        "refused: an answer is the audio 'w'",
    ),
    (
        {
            "conversations": [
                *(text(word, "value") | {"from": "User"} for word in "pq"),
                SPOKEN | {"from": "User"},
                text("a", "value") | {"from": "Assistant"},
            ]
        },
        "user: p q [audio w] / assistant: a",
    ),
    (DUPLEX, "refused: a second recording, 'target_audio'"),
]

# lhotse documents its manifests by their classes. Kinds of cuts are in test_layouts.py.
LHOTSE = [
    (cut(), "document: [audio a.wav clip=(2.0, 5.0)] Hello."),
    (cut()["recording"], "refused: fits no dialect"),
    (supervision("a", 0, 1) | {"text": None}, "refused: fits no dialect"),
    (supervision("a", 0, 1), "refused: 'recording_id'"),
    (supervision("a", 0, 1) | {"alignment": {"phone": [["A", 0, 1]]}}, "refused: 'recording_id'"),
    (supervision("a", 0, 1) | {"channel": [0, 1]}, "refused: 'recording_id'"),
]

PROJECTS = {
    "ms-swift": SWIFT,
    "trl": TRL,
    "llama-factory": LLAMA_FACTORY,
    "axolotl": AXOLOTL,
    "nemo": NEMO,
    "lhotse": LHOTSE,
}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        pytest.param(*case, id=f"{name}-{number}")
        for name, cases in PROJECTS.items()
        for number, case in enumerate(cases)
    ],
)
def test_a_documented_record_is_read_rightly_or_refused(record, expected):
    if not expected.startswith("refused: "):
        assert " / ".join(outline(read(record))) == expected
        return
    with pytest.raises(BadSample) as refusal:
        read(record)
    assert expected.removeprefix("refused: ") in str(refusal.value)
