"""Providers' chats, tables of several or timed captions, and lhotse's cuts, without flags."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmprep.errors import BadSample
from tests.support.pipeline import ingest, rejects, write_jsonl
from tests.support.samples import cut, ingested, outline, read, said, supervision

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Looks it up."}
OSLO = {"city": "Oslo"}

GEMINI = {
    "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
    "tools": [{"functionDeclarations": [TOOL | {"parameters": SCHEMA}]}],
    "contents": [
        {"parts": [{"fileData": {"mimeType": "image/jpeg", "fileUri": "a.jpg"}}, {"text": "Wet?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Ask.", "thought": True},
                {"functionCall": {"id": "c1", "name": "weather", "args": OSLO}},
            ],
        },
        {"role": "user", "parts": [{"functionResponse": {"id": "c1", "response": {"mm": 4}}}]},
        {"role": "model", "parts": [{"text": "Yes."}]},
    ],
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "Be brief."}],
    "toolConfig": {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]},
    "messages": said(
        [
            {"image": {"format": "jpeg", "source": {"s3Location": {"uri": "a.jpg"}}}},
            {"text": "Wet?"},
        ],
        [
            {"reasoningContent": {"reasoningText": {"text": "Ask."}}},
            {"toolUse": {"toolUseId": "c1", "name": "weather", "input": OSLO}},
        ],
        [{"toolResult": {"toolUseId": "c1", "content": [{"json": {"mm": 4}}]}}],
        [{"text": "Yes."}],
    ),
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [TOOL | {"input_schema": SCHEMA}],
    "messages": said(
        [
            {"type": "image", "source": {"type": "url", "url": "a.jpg"}},
            {"type": "text", "text": "Wet?"},
        ],
        [
            {"type": "thinking", "thinking": "Ask.", "signature": "x"},
            {"type": "tool_use", "id": "c1", "name": "weather", "input": OSLO},
        ],
        [{"type": "tool_result", "tool_use_id": "c1", "content": '{"mm": 4}'}],
        [{"type": "text", "text": "Yes."}],
    ),
}


@pytest.mark.parametrize("record", [GEMINI, BEDROCK, ANTHROPIC], ids=["gemini", "aws", "claude"])
@pytest.mark.parametrize("form", ["jsonl", "json", "parquet"])
def test_every_provider_gives_the_same_conversation(record, form, tmp_path):
    (tmp_path / "a.jpg").touch()
    if form == "parquet":  # Each block then has the keys of all the others, as nulls.
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    else:
        (tmp_path / f"a.{form}").write_text(json.dumps(record, indent={"json": 1}.get(form)))
    (sample,) = ingested(tmp_path / f"a.{form}")
    assert outline(sample) == [
        "system: Be brief.",
        "user: [image a.jpg] Wet?",
        "assistant: [reasoning Ask.] [call weather {'city': 'Oslo'}]",
        'tool: {"mm": 4}',
        "assistant: Yes.",
    ]
    asks, gives = sample["messages"][2:4]
    assert asks["tool_calls"][0]["id"] == gives["tool_call_id"] == "c1"
    assert sample["tools"] == [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]


def gemini(*parts):
    return {"contents": [{"role": "user", "parts": [*parts]}]}


FILM = {"file_data": {"mime_type": "video/mp4", "file_uri": "v"}}


@pytest.mark.parametrize(
    ("record", "turns"),
    [
        (
            gemini(FILM | {"videoMetadata": {"startOffset": "5s", "endOffset": {"seconds": 7}}}),
            ["user: [video v clip=(5.0, 7.0)]"],
        ),
        (gemini({"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}}), ["user: [audio ]"]),
        (
            said([{"type": "tool_result", "content": "r"}, {"type": "text", "text": "And?"}]),
            ["tool: r", "user: And?"],
        ),
        (
            {"image": "a", "question": "q", "answers": ["ten", "10", "10"], "docId": 4},
            ["user: [image a] q", "assistant: 10|ten"],
        ),
        ({"imgname": "a", "query": "q", "label": "0"}, ["user: [image a] q", "assistant: 0"]),
        ({"image": "a", "query": "q", "label": ["No"]}, ["user: [image a] q", "assistant: No"]),
        (
            {"file_name": "a.wav", "caption_10": "c", "caption_2": "b", "caption_1": "a"},
            ["document: [audio a.wav] a|b|c"],
        ),
        ({"text": "t", "contents": "Chapter 1"}, ["document: t"]),
    ],
)
def test_a_layout_needs_no_flags(record, turns):
    assert outline(read(record)) == turns


def test_openai_preferences_keep_their_tools():
    request = {"messages": said("q"), "tools": [TOOL], "parallel_tool_calls": True}
    good, bad = ([{"role": "assistant", "content": text}] for text in "ab")
    sample = read({"input": request, "preferred_output": good, "non_preferred_output": bad})
    assert outline(sample) == ["user: q", "chosen assistant: a", "rejected assistant: b"]
    assert sample.tools == [TOOL]


CLIPS = ["[video v.mkv clip=(0.5, 2.0)]", "[video v.mkv clip=(61.0, 63.5)]"]
TIMED = {
    "activitynet.json": json.dumps(
        {"v": {"duration": 70, "timestamps": [[0.5, 2], [61, 63.5]], "sentences": ["In.", "Out."]}}
    ),
    "panda.csv": "videoID,url,timestamp,caption,matching_score\nv,https://localhost/watch?v=v,"
    "\"[['0:00:00.500', '0:00:02.000'], ['0:01:01.000', '0:01:03.500']]\","
    "\"['In.', 'Out.']\",\"[0.4, 0.5]\"\n",
    "hub.jsonl": '{"video": "v.mkv", "caption": "In. Out.", "sentences": ["In.", "Out."], '
    '"timestamps": [[0.5, 2], [61, 63.5]]}',
}


@pytest.mark.parametrize("name", TIMED)
def test_each_timed_caption_is_a_sample_of_its_clip(name, tmp_path):
    (tmp_path / "v.mkv").touch()
    (tmp_path / name).write_text(TIMED[name])
    samples = ingested(tmp_path / name)
    expected = [[f"document: {CLIPS[0]} In."], [f"document: {CLIPS[1]} Out."]]
    assert list(map(outline, samples)) == expected
    assert [sample["id"][-2:] for sample in samples] == ["#1", "#2"]
    if "panda" in name:
        assert [sample["extra"]["matching_score"] for sample in samples] == [0.4, 0.5]
    asked = ingested(tmp_path / name, user="What?", check_media=False)
    assert outline(asked[1]) == [f"user: {CLIPS[1]} What?", "assistant: Out."]


def test_timed_captions_are_accounted_for_singly_and_repeat_only_as_a_row(tmp_path):
    (tmp_path / "v.mkv").write_bytes(b"film")

    def row(*events):
        return {"video": "v.mkv", "events": [{"at": at, "what": what} for at, what in events]}

    first, other = row(([0, 1], "a"), ([5, 2], "b")), row(([0, 1], "a"), ([2, 5], "c"))
    file = write_jsonl(tmp_path / "a.jsonl", [first, other, other, row(([0, 1], "d"))])
    columns = ["caption=events.what", "timestamps=events.at"]
    counts = ingest(file, tmp_path / "out", column=columns, dedup=True).counts
    assert (counts.kept, counts.rejected, counts.unselected) == (4, 1, 1)
    assert [(r["record"], r["id"]) for r in rejects(tmp_path / "out")] == [(1, "a.jsonl:1#2")]


def source(name, *channels, kind="file"):
    return {"type": kind, "channels": list(channels), "source": name}


PADDING = {"id": "p", "duration": 1, "sampling_rate": 16000, "feat_value": 0, "type": "PaddingCut"}


def mixed(*cuts):
    tracks = [{"cut": each, "type": each["type"], "offset": 0.0} for each in cuts]
    return {"id": "m", "tracks": tracks, "type": "MixedCut"}


HEARD = "clip=(2.0, 5.0)"


@pytest.mark.parametrize(
    ("record", "shown"),
    [
        (cut(), f"[audio a.wav {HEARD}] Hello."),
        (cut(start=0, duration=9), "[audio a.wav] Hello."),
        (cut(supervisions=[]), f"[audio a.wav {HEARD}]"),
        (
            cut(supervisions=[supervision("B.", 2, 1), supervision("A.", 0, 1)]),
            f"[audio a.wav {HEARD}] A. B.",
        ),
        (
            cut([source("a", 0), source("b", 4, 5)], channel=5, supervisions=[]),
            f"[audio b {HEARD} channel=1]",
        ),
        (cut([source("a", 0, 1)], channel=[0, 1], type="MultiCut"), f"[audio a {HEARD}] Hello."),
        (
            cut([source(name, n) for n, name in enumerate("abc")], channel=[0, 2], type="MultiCut"),
            f"[audio a c {HEARD}] Hello.",
        ),
        (
            cut([source("v", 0) | {"video": {"fps": 9}}]),
            f"[video v {HEARD}] [audio v {HEARD}] Hello.",
        ),
        (mixed(PADDING, cut()), f"[audio a.wav {HEARD}] Hello."),
    ],
)
def test_a_cut_is_its_stretch_and_channels_of_the_recording(record, shown):
    assert outline(read(record)) == [f"document: {shown}"]


def test_a_cut_takes_templates_and_columns():
    record = cut(custom={"clean": "hello"})
    sample = read(record, user="In {supervisions.0.language}?", column="caption=custom.clean")
    assert outline(sample) == [f"user: [audio a.wav {HEARD}] In Welsh?", "assistant: hello"]
    assert (sample.id, sample.extra["speaker"]) == ("c1", "ann")


def transformed(name):
    return cut(recording=cut()["recording"] | {"transforms": [{"name": name, "kwargs": {}}]})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (PADDING, "PaddingCut is only silence"),
        (mixed(cut(), cut()), "MixedCut of 2 sounds.*save_audios"),
        (transformed("Speed"), "transform 'Speed'"),
        (cut([source("sox a.wav |", 0, kind="command")]), "type 'command'"),
        (cut([source("a", 0, 1, 2)], channel=[0, 1]), "choice of the channels"),
        (cut(channel=3), "has no channel 3"),
        (cut(recording=None, features={"type": "fbank"}), "no recording"),
        (cut(supervisions=[supervision("A.", -1, 2)]), "beyond the cut"),
        (cut(supervisions=[supervision("A.", 0, 2), supervision("B.", 1, 2)]), "overlaps"),
        (cut(supervisions=[supervision("A.", 0, 2) | {"channel": 1}]), "another channel"),
        (cut(custom={"_skipme": True}), "'_skipme'"),
        (gemini({"fileData": {"mimeType": "application/pdf", "fileUri": "a"}}), "a document"),
        (said([{"document": {"format": "pdf", "source": {"bytes": "AA"}}}]), "a document"),
        ([*said("q"), {"role": "assistant", "candidates": [{"content": []}]}], "'candidates'"),
        (gemini({"text": "q"}) | {"completions": [{"score": 1}]}, "--column chosen="),
        ({"question": "q", "answers": {"text": ["a"]}}, "--column answer=answers"),
        ({"image": "a", "query": "q", "label": 1}, "must be texts"),
        ({"id": "v", "timestamps": [[0, 1]], "sentences": ["a", "b"]}, "2 captions and 1 range"),
        ({"video": ["a", "b"], "timestamps": [[0, 1]], "caption": ["a"]}, "'timestamps'"),
    ],
)
def test_a_layout_that_cannot_be_read_is_refused_by_name(record, message):
    with pytest.raises(BadSample, match=message):
        read(record)


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_spell_a_system_prompt(spell):
    def system(value):
        return outline(read({"system": spell(value), "question": "q", "answer": "a"}))[0]

    blocks = [{"type": "text", "text": "Be brief."}]
    for value in (blocks, {"parts": blocks}, {"role": "system", "content": "Be brief."}):
        assert system(value) == "system: Be brief."
    for data in ([{"text": "Stop", "bbox": [1, 2]}], {"role": "tutor", "content": "Maths"}):
        assert system(data) == f"system: {spell(data)}"


def test_a_supervision_says_what_its_text_is():
    task = {"source_lang": "de", "target_lang": "en"}
    first = supervision("A.", 0, 1) | {"custom": task | {"texts": ["a"]}}
    assert read(cut(supervisions=[first])).extra.items() >= task.items()
    other = supervision("B.", 1, 1) | {"custom": {"target_lang": "fr"}}
    with pytest.raises(BadSample, match="differ in 'target_lang'"):
        read(cut(supervisions=[first, other]))
