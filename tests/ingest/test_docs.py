"""Each example of docs/reference/records.md gives the turns shown below it."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from mmprep.cli.app import app
from mmprep.ingest.dialects.detect import DIALECTS
from mmprep.ingest.fields import SPELLINGS, TAR_KEY
from tests.support.pipeline import ROOT
from tests.support.samples import EXAMPLES, MEDIA, PAGE, outline, printed


@pytest.mark.parametrize(("section", "line", "text", "turns"), EXAMPLES, ids=lambda v: v[:12])
def test_an_example_gives_its_turns(section, line, text, turns, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in MEDIA:
        (tmp_path / name).touch()
    (tmp_path / line.split()[0]).write_text(text)
    named = ["--format", "media" if "features" in line else section] * (section in DIALECTS)
    for flags in ([], named):
        arguments = ["ingest", *shlex.split(line), "-o", "out", "--overwrite", "--strict", *flags]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0
        (sample,) = printed("out")
        assert outline(sample) == turns.splitlines()


def test_every_dialect_has_an_example_and_every_key_is_named():
    assert {example[0] for example in EXAMPLES} >= DIALECTS.keys()
    assert len(EXAMPLES) == PAGE.count("```text")
    keys = {key for spellings in SPELLINGS.values() for key in spellings[1:]} - {TAR_KEY}
    assert [key for key in keys if f"`{key}`" not in PAGE] == []


def test_the_example_of_records_from_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/reference/inputs.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, {})
    assert outline(printed("samples")[1])[1] == "assistant: All green."
