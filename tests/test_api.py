import ast

import pytest

from mmprep import api
from mmprep.errors import SettingsError
from tests.support.checkpoints import byte_tokenizer
from tests.support.pipeline import ROOT, chat, read_stored, write_jsonl
from tests.support.samples import printed
from tools import keywords


def test_the_three_functions_make_shards(tmp_path, capsys):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "One."}, {"text": "Two."}, chat("q", "a")])
    samples, encoded, shards, model = (tmp_path / name for name in "abcd")
    byte_tokenizer(model)
    made = api.ingest(tmp_path / "a.jsonl", samples, media_root=[tmp_path], limit=2)
    assert (made.counts.kept, made.counts.unselected) == (2, 1)
    assert "3 read, 2 kept" in capsys.readouterr().err
    api.encode(samples, encoded, model=model, template="none", engine="in-process", quiet=True)
    for mixture, copies in ((encoded, 1), ([f"{encoded}:2"], 2), ({encoded: 3}, 3)):
        api.pack(mixture, shards, seq_len=64, overwrite=True, quiet=True)
        (row,) = read_stored(shards)
        assert bytes(row["input_ids.npy"].tolist()).count(b"Two.") == copies
    assert not capsys.readouterr().err


def test_ingest_takes_records(tmp_path):
    records = (chat(f"{n} + 1?", str(n + 1), id=f"sum-{n}") for n in range(3))
    api.ingest(records, tmp_path / "samples", quiet=True)
    assert [sample["id"] for sample in printed(tmp_path / "samples")] == ["sum-0", "sum-1", "sum-2"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.ingest("a", "b", media_rot="c"), "did you mean 'media_root'"),
        (lambda: api.encode("a", "b", model="m", maxpixels=1), "did you mean 'max_pixels'"),
        (lambda: api.pack("a", "b", seq_len="long"), "--seq-len cannot be 'long'"),
        (lambda: api.pack("a", "b"), "'seq_len' is missing"),
        (lambda: api.run(ROOT / "recipes" / "demo.yaml", worker=1), "did you mean 'workers'"),
    ],
)
def test_wrong_keywords_are_refused(call, message):
    with pytest.raises(SettingsError, match=message):
        call()


def test_the_keywords_for_type_checkers_are_current():
    committed = ast.parse((ROOT / "mmprep" / "keywords.py").read_text())
    assert ast.dump(committed) == ast.dump(ast.parse(keywords.source())), "run `make schema`"
