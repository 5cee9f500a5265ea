import bz2
import gzip
import io
import json
import lzma
import random
import sqlite3
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import soundfile
import zstandard
from PIL import Image
from pyarrow import orc

from mmprep.errors import RunError, SettingsError
from mmprep.ingest import values
from mmprep.ingest.readers import stream
from mmprep.ingest.readers.containers import CONTAINERS, recognise
from mmprep.ingest.settings import IngestSettings
from tests.support.pipeline import chat, ingest, rejects

RECORDS = [chat(f'é "{i}" [a], {{b}} \\', "猫\u2028!", id=str(i)) for i in range(5)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(path):
    source = recognise(str(path), str(path), IngestSettings(), ())
    container = CONTAINERS[source.container]
    chunks = [chunk for chunk in container.chunks(source) if chunk.count]
    return [value for chunk in chunks for _, value in container.read(chunk, range(chunk.count))]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n\n" + "\n  \n".join(LINES) + "\n\n",
        json.dumps(RECORDS),
        "\ufeff \n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n") + "\n",
        "[" + ",\n".join(LINES) + ",\n]",
        "\r".join(LINES),
        ",\n".join(LINES),
        "\n\ufeff".join(LINES),
        json.dumps({"version": [1], "data": RECORDS, "licence": {"a": "]"}}),
        json.dumps({record["id"]: record for record in RECORDS}, indent=1),
        json.dumps({"data": {r["id"]: {"messages": r["messages"]} for r in RECORDS}}, indent=1),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [1, 150, 1 << 20])
def test_files_as_people_save_them_give_the_same_records(text, chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", chunk_bytes)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        for compress in (bytes, gzip.compress, zstandard.compress):
            (tmp_path / "a.json").write_bytes(compress(text.encode(encoding)))
            assert read(tmp_path / "a.json") == RECORDS


def test_random_arrays_split_as_the_standard_parser_splits_them(tmp_path, monkeypatch):
    draw = random.Random(0)

    def value(depth):
        match draw.randrange(4 if depth < 3 else 2):
            case 0:
                return "".join(draw.choices('\\\\"[]{},:é\n\x02\x0c;=', k=draw.randrange(9)))
            case 1:
                return draw.choice([None, 1.5, -3, True])
            case 2:
                return [value(depth + 1) for _ in range(draw.randrange(4))]
        return {str(value(3)): value(depth + 1) for _ in range(draw.randrange(4))}

    for _ in range(300):
        array = [value(0) for _ in range(draw.randrange(8))]
        text = json.dumps(array, indent=draw.choice([None, 1]), ensure_ascii=draw.random() < 0.5)
        (tmp_path / "a.json").write_text(text)
        monkeypatch.setattr(stream, "BLOCK_BYTES", draw.choice([1, 2, 3, 7, 64]))
        assert read(tmp_path / "a.json") == array


def test_a_lone_record_and_lines_of_bare_lists_are_read(tmp_path):
    (tmp_path / "one.json").write_text(json.dumps(RECORDS[0], indent=2))
    (tmp_path / "lists.jsonl").write_text("\n".join(json.dumps(r["messages"]) for r in RECORDS))
    (tmp_path / "list.jsonl").write_text(json.dumps(RECORDS[0]["messages"]))
    manifest = ingest(sorted(tmp_path.iterdir()), tmp_path / "out")
    assert (manifest.counts.read, manifest.counts.kept) == (7, 7)


@pytest.mark.parametrize(
    ("broken", "reason", "message"),
    [
        (b'{"id": "\\ud83d"}', "bad_json", "surrogate"),
        (b'{"id": "caf\xe9"}', "bad_encoding", "--encoding"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "too_large", "100 levels"),
        (b'{"text": "a", "a":' + b"[" * 100 + b"]" * 100 + b"}", "too_large", "100 levels"),
        (b'{"text": "%b"}' % (b"a" * (1 << 20)), "too_large", "larger than 1 MiB"),
    ],
    ids=["surrogate", "latin-1", "abyss", "depth", "size"],
)
@pytest.mark.parametrize(("form", "joint", "number"), [(b"%s", b"\n\n", 3), (b"[%s]", b",", 2)])
def test_one_broken_record_is_one_reject(
    broken, reason, message, form, joint, number, tmp_path, monkeypatch
):
    monkeypatch.setattr(values, "MAX_RECORD_BYTES", 1 << 20)
    monkeypatch.setattr(stream, "BLOCK_BYTES", 1 << 16)
    good = LINES[0].encode()
    (tmp_path / "a.json").write_bytes(form % joint.join([good, broken, good]))
    counts = ingest(tmp_path / "a.json", tmp_path / "out").counts
    (reject,) = rejects(tmp_path / "out")
    assert (counts.read, counts.kept, reject["record"]) == (3, 2, number)
    assert (reject["source"], reject["reason"]) == (str(tmp_path / "a.json"), reason)
    assert message in reject["message"]


def test_an_array_that_hides_an_unknown_number_of_records_fails_the_run(tmp_path):
    text = json.dumps(RECORDS)
    (tmp_path / "cut.json").write_text(text[: len(text) // 2])
    (tmp_path / "two.json").write_text(json.dumps(RECORDS, indent=1) * 2)
    with pytest.raises(RunError, match=r"cut\.json:3: the JSON array never closes"):
        ingest(tmp_path / "cut.json", tmp_path / "out")
    with pytest.raises(RunError, match="text follows the end"):
        ingest(tmp_path / "two.json", tmp_path / "out")


def test_a_syntax_error_costs_one_line_but_cannot_be_contained_elsewhere(tmp_path):
    quoted = [
        line.replace("猫", '5" nail') if i in (1, 3) else line for i, line in enumerate(LINES)
    ]
    (tmp_path / "lines.json").write_text("\n".join(quoted))
    assert ingest(tmp_path / "lines.json", tmp_path / "out").counts.read == 5
    assert [(r["record"], r["reason"]) for r in rejects(tmp_path / "out")] == [
        (2, "bad_json"),
        (4, "bad_json"),
    ]
    (tmp_path / "array.json").write_text(f"[{','.join(quoted)}]")
    (tmp_path / "stream.json").write_text("\n".join(json.dumps(r, indent=1) for r in RECORDS))
    for name, number in (("array", 2), ("stream", 1)):
        with pytest.raises(RunError, match=rf"{name}\.json:{number}: "):
            ingest([tmp_path / "lines.json", tmp_path / f"{name}.json"], tmp_path / name)


def test_nan_is_a_missing_value(tmp_path):
    missing = dict.fromkeys(["id", "image", "system", "tools", "conversations"], float("nan"))
    (tmp_path / "a.json").write_text(json.dumps([RECORDS[0] | missing]))
    assert ingest(tmp_path / "a.json", tmp_path / "out").counts.kept == 1


@pytest.mark.parametrize("first", ['{"id": "a', "// made by a script", "```json", "{", "[1, "])
def test_a_broken_first_line_is_one_reject_too(first, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join([first, *LINES]))
    assert ingest(tmp_path / "a.jsonl", tmp_path / "out").counts.kept == 5
    assert [reject["record"] for reject in rejects(tmp_path / "out")] == [1]


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_joined_compressed_files_are_read_whole_and_cut_ones_fail(compress, tmp_path):
    data = compress("\n".join([*LINES, ""]).encode())
    (tmp_path / "a.jsonl.gz").write_bytes(data * 2)
    assert read(tmp_path / "a.jsonl.gz") == RECORDS * 2
    (tmp_path / "a.jsonl.gz").write_bytes(data + data[:-3])
    with pytest.raises(RunError, match=r"a\.jsonl\.gz is cut short"):
        read(tmp_path / "a.jsonl.gz")


PICTURES = ["JPEG", "PNG", "WEBP", "TIFF"]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def database():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table records (text)")
        return connection.serialize()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"```json\n[\n]\n```", "code fence"),
        (b"<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04", "zip archive"),
        (bytes(range(256)) * 4, "binary, and no annotation file"),
        (bytes(999), "only zeros"),
        (lzma.compress(b"{}"), "with xz"),
        (bz2.compress(b"{}"), "with bzip2"),
        (gzip.compress(gzip.compress(b"{}", mtime=0), mtime=0), "Only one layer"),
        (written(lambda file: np.save(file, [1])), "NumPy array"),
        (written(lambda file: np.savez(file, a=[1])), "NumPy archive"),
        (written(lambda file: orc.write_table(pa.table({"a": [1]}), file)), "an ORC file"),
        *(
            (written(partial(Image.new("L", (9, 9)).save, format=f)), f"(?i)a {f} .*image")
            for f in PICTURES
        ),
        (written(partial(Image.new("L", (9, 9)).save, format="PDF")), "a PDF document"),
        (written(lambda file: soundfile.write(file, [0.0], 8000, format="FLAC")), "a FLAC sound"),
        (safetensors.numpy.save({"a": np.ones(2)}), "a safetensors file"),
        (database(), "SQLite database"),
        (b'<?xml version="1.0"?><annotation/>', "XML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_file_are_named(data, message, tmp_path):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(SettingsError, match=message) as refusal:
        ingest(tmp_path / "a.json", tmp_path / "out")
    assert "\\x" not in str(refusal.value)


@pytest.mark.parametrize("bare", [False, True])
def test_a_first_line_longer_than_what_detection_sees(bare, tmp_path):
    long = chat("q" * (stream.HEAD_BYTES + 1), "a")
    records = [long["messages"]] * 2 if bare else [{"meta": long, **long}] * 2
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read(tmp_path / "a.jsonl") == records


def test_what_lies_beside_the_records_is_counted_or_refused(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"advice": "In French", "data": RECORDS}))
    assert "'advice'" in str(ingest(tmp_path / "a.json", tmp_path / "out").notes)
    (tmp_path / "b.json").write_text(json.dumps({"data": RECORDS, "validation": RECORDS}))
    with pytest.raises(RunError, match="more records under 'validation'"):
        ingest(tmp_path / "b.json", tmp_path / "other")


def test_coco_captions_are_joined_to_their_images(tmp_path):
    captions = [{"image_id": n, "id": 5, "caption": "x"} for n in (2, 3)]
    coco = {"info": {}, "images": [{"id": 2, "file_name": "b.jpg"}], "annotations": captions}
    (tmp_path / "a.json").write_text(json.dumps(coco))
    joined, lost = read(tmp_path / "a.json")
    assert (joined, "no id 3" in str(lost)) == ({"image": "b.jpg", **captions[0]}, True)


def test_a_block_may_end_at_a_space_beside_the_records(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 1)
    (tmp_path / "a.json").write_text(json.dumps({"data": RECORDS, "two words": 1}))
    assert "'two words'" in str(ingest(tmp_path / "a.json", tmp_path / "out").notes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": {"text": "x"},, "b": {"text": "y"}}', "not valid JSON"),
        ('[{"text": "x"}, {"text": "y"}}', "a bracket here closes a brace"),
    ],
)
def test_a_syntax_error_between_records_fails_the_run(text, cause, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(RunError, match=rf"a\.json:2: {cause}"):
        read(tmp_path / "a.json")
