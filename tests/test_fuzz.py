"""A short run of the fuzzers. `make fuzz` is the long one."""

import operator

import pytest

from mmprep.ingest.readers import delimited, json_files, tars
from mmprep.query import where
from tools.fuzz import TARGETS, run_case

CASES = 300


@pytest.mark.parametrize("target", TARGETS)
def test_a_parser_reads_as_the_standard_library_does_or_refuses(target, tmp_path):
    outcomes = {run_case(target, seed, tmp_path) for seed in range(CASES)}
    assert outcomes >= {"valid", "read alike", "with rejects"}


@pytest.mark.parametrize(
    ("target", "owner", "name", "wrong"),
    [
        ("json", json_files.ArrayScanner, "_escaped", lambda self, data: []),
        ("tables", delimited, "_name_media", lambda *_: True),
        ("tars", tars, "_items", lambda group: [group]),
        ("where", where, "_COMPARISONS", dict.fromkeys(where._COMPARISONS, operator.eq)),
    ],
    ids=list(TARGETS),
)
def test_a_fuzzer_finds_a_planted_fault(target, owner, name, wrong, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, name, wrong)
    with pytest.raises(AssertionError):
        for seed in range(CASES):
            run_case(target, seed, tmp_path)
