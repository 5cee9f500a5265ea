"""Help, the version and completion."""

import os
import re
import subprocess
import sys

from typer.testing import CliRunner

import mmprep
from mmprep.cli.app import app


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"mmprep {mmprep.__version__}\n"


def test_the_help_of_encode_comes_in_short_sections():
    text = CliRunner().invoke(app, ["encode", "--help"]).stdout
    parts = re.split(r"(?m)^(\w[\w ]+):$", text)[1:]
    flags = [re.findall(r"(?m)^  (?:-o, )?(--[\w-]+)", part) for part in parts[1::2]]
    sections = dict(zip(parts[::2], flags, strict=True))
    assert sections["Options"][:2] == ["--output", "--model"]
    assert {"--max-tiles", "--fps"} <= set(sections["Options"])
    assert "--snap-frames" in sections["Video"]
    assert "--overwrite" in sections["Running"]
    assert max(map(len, flags)) <= 14


def test_bash_completes_commands_flags_and_choices(tmp_path):
    (tmp_path / "mmprep").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m mmprep "$@"')
    (tmp_path / "mmprep").chmod(0o755)
    script = """
        eval "$(mmprep --show-completion)"
        try() {
            COMP_WORDS=(mmprep "$@") COMP_CWORD=$#
            _mmprep_completion mmprep && echo "${COMPREPLY[@]}"
        }
        try enc; try run --dry; try pack --overlong ex
    """
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    shown = subprocess.check_output(["bash", "-c", script], env=environment, text=True)
    assert shown.split() == ["encode", "--dry-run", "exchanges"]


def test_only_the_flags_given_to_run_override_the_recipe(monkeypatch):
    seen = []
    monkeypatch.setattr("mmprep.recipe.load_recipe", lambda path, **flags: seen.append(flags))
    monkeypatch.setattr("mmprep.recipe.run_recipe", lambda *given: None)
    for line in ("", "--workers 0 --overwrite --time-limit 9 --no-check-disk"):
        assert CliRunner().invoke(app, ["run", "r.yaml", *line.split()]).exit_code == 0
    assert not any(options.pop("allow_code") for options in seen)
    assert seen == [{}, {"workers": 0, "overwrite": True, "time_limit": 9, "check_disk": False}]
    refused = CliRunner().invoke(app, ["run", "r.yaml", "--media-root=x"]).exception
    assert "belongs in the recipe, as `media_root: ...`" in str(refused)
