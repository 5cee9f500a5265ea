"""CSV, TSV, Parquet and text, and every dialect in each container that can hold it."""

import csv
import datetime
import gzip
import io
import json
import pickle
import random
import shlex
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from mmprep.errors import SettingsError
from mmprep.ingest.readers import parquet, stream
from mmprep.ingest.readers.delimited import split_rows
from tests.support.pipeline import ingest, rejects
from tests.support.samples import EXAMPLES, MEDIA, content, ingested, outline, printed

ROWS = [
    ["id", "image", "caption"],
    ["007", "a.jpg", 'A café, "red"; big'],
    ["1e3", "b.jpg", "NA"],
    ["true", "c.jpg", " two\nlines "],
]
EXPECTED = [
    (row[0], [f"document: [image {row[1]}] {row[2]}".replace("\n", "\\n")]) for row in ROWS[1:]
]


def table(rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def samples(path, data, **settings):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return [(s["id"], outline(s)) for s in ingested(path, check_media=False, **settings)]


SAVED = {
    "plain": table(),
    "windows": "\ufeff" + table(lineterminator="\r\n"),
    "old mac": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons": "sep=;\n" + table(delimiter=";"),
    "bars": table(delimiter="|"),
    "unicode text": table(delimiter="\t").encode("utf-16"),
    "utf-32": table().encode("utf-32"),
    "title": table([["Images", "", ""], [], ["Exported", "today"], *ROWS]),
    "header case": table([[" ID", "Image ", "CAPTION"], *ROWS[1:]]),
    "blank rows": table([*ROWS[:2], [], ["", "", ""], ["  "], *ROWS[2:], ["", ""]]),
    "joined": table([*ROWS[:2], ROWS[0], *ROWS[2:]]),
    "last separator": table([[*row, ""] for row in ROWS]),
    "spaces": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "reversed": table([row[::-1] for row in ROWS]),
    "gzip": gzip.compress(table().encode()),
    "zstd": zstandard.compress(table().encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("block", [16, 1 << 20])
def test_a_table_as_people_save_it_gives_the_same_text(name, block, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", block)
    file = tmp_path / ("a.txt" if name == "unicode text" else "a.CSV")
    assert samples(file, SAVED[name]) == EXPECTED


def test_another_encoding_is_never_guessed(tmp_path):
    data = table().encode("cp1252")
    assert samples(tmp_path / "a.csv", data) == EXPECTED[1:]
    (reject,) = rejects(tmp_path / "out")
    assert (reject["record"], reject["reason"]) == (2, "bad_encoding")
    assert samples(tmp_path / "a.csv", data, encoding="cp1252") == EXPECTED
    with pytest.raises(SettingsError, match="unknown --encoding"):
        samples(tmp_path / "a.csv", data, encoding="hex")


@pytest.mark.parametrize("delimiter", ",\t;")
def test_random_cells_come_back_as_the_standard_writer_wrote_them(delimiter, tmp_path, monkeypatch):
    draw = random.Random(0)
    monkeypatch.setattr(stream, "BLOCK_BYTES", 500)
    texts = ["".join(["x", *draw.choices('",;\n\r é\u2028\x85a', k=9), "y"]) for _ in range(200)]
    rows = [["caption", "image"], *([text, "a.jpg"] for text in texts)]
    (tmp_path / "a.csv").write_bytes(
        table(rows, delimiter=delimiter, lineterminator="\r\n").encode()
    )
    found = ingested(tmp_path / "a.csv", check_media=False)
    assert [sample["messages"][0]["content"][1]["text"] for sample in found] == texts


def test_a_broken_row_costs_its_own_line(tmp_path):
    lines = [
        "image,text",
        'a.jpg,"open',
        "b.jpg,two",
        'c.jpg,"x, y"',
        "d.jpg,x, y",
        "Total",
        "e.jpg,",
    ]
    assert [name for name, _ in samples(tmp_path / "a.csv", "\n".join(lines))] == [
        "a.csv:3",
        "a.csv:4",
    ]
    found = {reject["record"]: reject["message"] for reject in rejects(tmp_path / "out")}
    causes = {2: "quotes", 5: "3 cell(s)", 6: "1 cell(s)", 7: "nothing in ['text']"}
    assert found.keys() == causes.keys()
    assert all(cause in found[line] for line, cause in causes.items())


def test_tables_without_a_header_or_quoting_or_a_second_column(tmp_path):
    lines = '"Big cat\ta.jpg\nA 5" nail\tb.jpg\nSays "hi"\tc.jpg\n'
    texts = ['[image a.jpg] "Big cat', '[image b.jpg] A 5" nail', '[image c.jpg] Says "hi"']
    for settings in ({}, {"column": ["caption=1", "image=2"]}):
        found = samples(tmp_path / "a.tsv", lines, **settings)
        assert [turns for _, turns in found] == [[f"document: {text}"] for text in texts]
    assert samples(tmp_path / "a.csv", "text\nOne, two\n") == [("a.csv:2", ["document: One, two"])]
    assert samples(tmp_path / "a.txt", ' "One", two \r\n\r\n[2]') == [
        ("a.txt:1", ['document: "One", two']),
        ("a.txt:3", ["document: [2]"]),
    ]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("image,text,Text\na,b,c", {}, r"a\.csv:1: two columns are named 'text'"),
        (
            "image,title\na,b",
            {"column": "caption=titel"},
            "no column 'titel'; did you mean 'title'",
        ),
        ("image,text\na,b", {"keep": "score"}, "--keep: .* no column 'score'"),
    ],
)
def test_wrong_columns_stop_the_run_before_it_starts(text, settings, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        samples(tmp_path / "a.csv", text, **settings)


@pytest.mark.parametrize(
    ("name", "text", "settings", "first", "count"),
    [
        ("a.csv", "text,in,out\nx,a,b\nbar,text,image\nbaz,caption,c", {}, "x", 3),
        ("a.csv", "text\nx\nWe mix audio, video, text, and more\ny", {}, "x", 3),
        ("a.csv", "Says,b\nx,c\ntext,image\ny,d", {"column": "text=says"}, "x", 3),
        ("a.csv", "text,n\nx,1\ntext,n\ny,2", {}, "x", 2),
        ("a.csv", "| text | n |\n|---|:--|\n| x | 1 |", {}, "x", 1),
        ("a.tsv", "x, y\ta.jpg\nz, w\tb.jpg", {}, "[image a.jpg] x, y", 2),
        ("a.txt", "a.jpg\tx, y\nb.jpg\tz", {}, "[image a.jpg] x, y", 2),
        ("a.csv", "1|x, y|x, y\n2|z, w|z, w", {"column": "text=2"}, "x, y", 2),
        ("a.csv", "n:text\n1:x, y", {"delimiter": ":"}, "x, y", 1),
        ("a.tsv", 'image\ttext\na.jpg\t"x\nb.jpg\ty\n\nc.jpg\t27"', {}, '[image a.jpg] "x', 3),
        ("a.csv", 'image,text\na.jpg,"x\nb.jpg,y\nc.jpg,27"', {}, "[image b.jpg] y", 2),
        ("a.txt", "Image, video, more\nx, y, z", {}, "Image, video, more", 2),
        ("a.txt", "[[Intro]] x", {}, "[[Intro]] x", 1),
        ("a.txt", '{"a": 1} is JSON', {"format": "text"}, '{"a": 1} is JSON', 1),
    ],
)
def test_data_is_not_taken_for_structure(name, text, settings, first, count, tmp_path):
    found = samples(tmp_path / name, text, **settings)
    assert (found[0][1], len(found)) == ([f"document: {first}"], count)


def test_a_quote_that_never_closes_is_followed_only_once(monkeypatch):
    read, reader = [], csv.reader
    monkeypatch.setattr(
        csv, "reader", lambda lines, **o: reader((read.append(0) or x for x in lines), **o)
    )
    assert [row.cells for row in split_rows(['5","x\n'] * 300, ",")] == [None] * 300
    assert len(read) < 1000


def test_parquet_gives_no_call_the_arguments_of_another(tmp_path):
    given = [{"a": 1}, {"b": "x"}]
    rows = [
        {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": a}]}]}
        for a in given
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [outline(s) for s in ingested(tmp_path / "a.parquet")] == [
        [f"assistant: [call f {a}]"] for a in given
    ]


def test_embedded_media_is_moved_into_a_folder_that_can_move_too(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "CHUNK_ROWS", 2)
    (tmp_path / "c.jpg").write_bytes(b"third")
    images = [{"bytes": data, "path": "c.jpg"} for data in (b"first", b"first", None, b"4", b"5")]
    rows = [{"image": image, "text": "x", "day": datetime.date(2020, 1, 2)} for image in images]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=3)
    ingest(tmp_path / "a.parquet", tmp_path / "first")
    assert (tmp_path / "first" / "media-000000.bin").read_bytes() == b"first"
    (tmp_path / "a.parquet").unlink()
    found = printed((tmp_path / "first").rename(tmp_path / "moved"))
    held = [content(sample["messages"][0]["content"][0]) for sample in found]
    assert held == [b"first", b"first", b"third", b"4", b"5"]
    assert (found[4]["id"], found[4]["extra"]) == ("a.parquet:5", {"day": "2020-01-02"})


def _as_csv(path, record, show):
    cells = [v if isinstance(v, str) else "" if v is None else show(v) for v in record.values()]
    path.write_text(table([list(record), cells]))


def _as_tar(path, record):
    with tarfile.open(path, "w") as tar:
        member = tarfile.TarInfo("k.json")
        member.size = len(data := json.dumps(record).encode())
        tar.addfile(member, io.BytesIO(data))


WRITERS = {
    "a.json.gz": lambda path, r: path.write_bytes(gzip.compress(json.dumps([r]).encode())),
    "a.jsonl.zst": lambda path, r: path.write_bytes(zstandard.compress(json.dumps(r).encode())),
    "a.parquet": lambda path, r: pq.write_table(pa.Table.from_pylist([r]), path),
    "a.pkl": lambda path, r: path.write_bytes(pickle.dumps([r])),
    "a.tar": _as_tar,
    "json.csv": lambda path, r: _as_csv(path, r, json.dumps),
    "python.csv": lambda path, r: _as_csv(path, r, repr),
}
WHOLE_FILES = ("flamingo.json", "instances.json", "docvqa.json", "activitynet.json")
# One column cannot mix text with lists.
SENSELESS = {("openai.jsonl", "a.parquet")}


@pytest.mark.parametrize("name", WRITERS)
def test_each_dialect_reads_the_same_from_each_container(name, tmp_path):
    for media in MEDIA:
        (tmp_path / media).touch()
    tried = 0
    for _, line, text, turns in EXAMPLES:
        file, *flags = shlex.split(line)
        settings = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
        if ".json" in file and file not in WHOLE_FILES and (file, name) not in SENSELESS:
            record = json.loads(text)
            WRITERS[name](tmp_path / name, record[0] if isinstance(record, list) else record)
            (sample,) = ingested(tmp_path / name, allow_pickle=True, **settings)
            assert outline(sample) == turns.splitlines(), file
            tried += 1
    assert tried > 10


@pytest.mark.parametrize("block", [1, 1 << 20])
def test_a_broken_row_leaves_the_next_ones_line_break_alone(block, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", block)
    found = samples(tmp_path / "a.csv", 'id,text\n1,"a"b\n2,"two\nlines, here"\n')
    assert found == [("2", ["document: two\\nlines, here"])]


def test_lines_between_tabs_that_may_be_one_row_or_two_are_rejected(tmp_path):
    rows = [["id", "text"], ["1", "if a:\n\tb()"], ["2", "x"]]
    assert samples(tmp_path / "a.tsv", table(rows, delimiter="\t"), max_rejects=1) == [
        ("2", ["document: x"])
    ]
    assert ["one row or several" in r["message"] for r in rejects(tmp_path / "out")] == [True] * 2


def test_a_table_may_begin_far_down(tmp_path):
    assert samples(tmp_path / "a.csv", ",,\n" * 70 + table()) == EXPECTED
