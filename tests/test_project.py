"""The wheel, the demo and the examples, as users meet them."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.support.pipeline import ROOT, chat, command, write_jsonl


def python(*arguments, **options):
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    files = [*ROOT.glob("mmprep/**/*.py"), *ROOT.glob("mmprep/**/templates/*")]
    sources = {str(path.relative_to(ROOT)) for path in files}
    assert sources <= set(zipfile.ZipFile(wheel).namelist())
    site = tmp_path / "site"
    python("-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target", site, wheel)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert python("-c", "import mmprep; print(mmprep.__file__)", **options).startswith(str(site))
    write_jsonl(tmp_path / "a.jsonl", [chat("q", "a")])
    python(site / "bin" / "mmprep", "ingest", "a.jsonl", "-o", "samples", **options)
    assert "1 kept" in python(site / "bin" / "mmprep", "inspect", "samples", **options)


def test_whatever_the_package_imports_is_a_dependency_or_an_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [own for name, own in project["optional-dependencies"].items() if name != "dev"]
    lines = [line for own in (project["dependencies"], *extras) for line in own]
    listed = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in lines}
    imported = set()
    for path in ROOT.glob("mmprep/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
                imported.update(name.partition(".")[0] for name in names)
    # ms-swift pins an older transformers, so no extra could install it. It imports us as a plugin.
    others = imported - sys.stdlib_module_names - {"mmprep", "swift"}
    distributions = {"PIL": "pillow", "yaml": "pyyaml"}
    assert {distributions.get(name, name) for name in others} <= listed


@pytest.mark.long
def test_the_demo_shows_a_pack_and_a_model_learns_from_it(standin, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    shards = tmp_path / "out" / "demo" / "shards"
    python(ROOT / "examples" / "make_demo_data.py", shards.parent / "data")
    result = command("run", tmp_path / "recipes" / "demo.yaml", "--workers", 1)
    assert result.returncode == 0, result.stderr
    assert "25 read, 24 kept, 1 rejected" in result.stderr

    shown = command("inspect", shards.parent, "--pack", 0).stdout
    assert re.search(
        r"<image> . 64⟩.*\n.*Assistant:⟦ A (circle|square)\.<end_of_utterance>⟧", shown
    )
    tiny = ["--model", standin("idefics3").path, "--steps", 12, "--lr", 0.01, "--check-packs", 1]
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, [shards, *tiny])])
    runpy.run_path(str(ROOT / "examples" / "train.py"), run_name="__main__")
    log = capsys.readouterr().out
    before, after = map(float, re.findall(r"(?:before|after): loss ([\d.]+)", log))
    assert after < 0.8 * before
