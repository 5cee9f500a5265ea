"""Unicode in each of its encodings gives the samples that UTF-8 gives."""

import gzip
import json

import pytest
import zstandard

from mmprep.errors import SettingsError
from tests.support.pipeline import ingest, rejects
from tests.support.samples import ingested

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
TEXTS = ["Un café noir.", "A cat, 猫, and a 🐈.", "The end."]
RECORDS = [{"text": text} for text in TEXTS]
FILES = {
    "a.json": json.dumps(RECORDS, ensure_ascii=False, indent=1),
    "a.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "a.csv": "id,text\r\n" + "".join(f'{i},"{text}"\r\n' for i, text in enumerate(TEXTS)),
    "a.txt": "\n".join(TEXTS),
}


def texts(path, data, **settings):
    path.write_bytes(data)
    return [sample["messages"][0]["content"][0]["text"] for sample in ingested(path, **settings)]


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["unmarked", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("name", FILES)
def test_each_text_container_reads_in_each_encoding(name, encoding, mark, tmp_path):
    for compress in (bytes, gzip.compress, zstandard.compress):
        assert texts(tmp_path / name, compress((mark + FILES[name]).encode(encoding))) == TEXTS


@pytest.mark.parametrize("first", ["“Quoted”", "一只猫", "Кот", "🐈"])
@pytest.mark.parametrize("encoding", WIDE)
def test_an_unmarked_text_need_not_begin_with_a_latin_letter(first, encoding, tmp_path):
    lines = [first, *TEXTS]
    assert texts(tmp_path / "a.txt", "\n".join(lines).encode(encoding)) == lines


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_a_mark_overrules_the_flag_and_the_flag_stands_in_for_a_mark(encoding, tmp_path):
    path, text = tmp_path / "a.txt", "一只猫在窗台上睡觉"
    assert texts(path, f"\ufeff{text}".encode(encoding), encoding="cp1252") == [text]
    assert texts(path, text.encode(encoding), encoding=encoding) == [text]


def test_zero_bytes_at_the_start_of_utf8_spoil_only_their_line(tmp_path):
    data = b"\0\0\0\n" + FILES["a.jsonl"].encode()
    assert texts(tmp_path / "a.jsonl", data) == TEXTS
    assert [reject["record"] for reject in rejects(tmp_path / "out")] == [1]


@pytest.mark.parametrize("encoding", ["utf-16", "UTF32"])
def test_an_encoding_without_its_byte_order_is_refused_for_a_file_without_a_mark(
    encoding, tmp_path
):
    exact = f"utf-{encoding[-2:]}-be"
    (tmp_path / "a.jsonl").write_bytes('{"text": "One."}\n'.encode(exact))
    with pytest.raises(SettingsError, match=rf"a\.jsonl has no byte-order mark.* or {exact}"):
        ingest(tmp_path / "a.jsonl", tmp_path / "out", encoding=encoding)
    assert ingest(tmp_path / "a.jsonl", tmp_path / "out", encoding=exact).counts.kept == 1
