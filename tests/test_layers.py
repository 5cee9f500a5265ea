"""Imports point down the list of layers in docs/contributing.md."""

import ast
import re
from collections import Counter

import pytest

from mmprep.format.layouts import LAYOUTS
from mmprep.models.families import FAMILIES
from tests.support.pipeline import ROOT

STAGES = {"ingest", "encode", "pack"}
BASE = {"format", "storage", "settings", "errors"}
LAYERS = [
    *("__main__", "api", "keywords", "cli", "recipe", "inspect", "verify", "export", "precompute"),
    *("ingest", "encode", "pack", "generation"),
    *("__init__", "trainers", "stream"),
    *("models", "media", "chat", "jobs", "query", "format", "sample", "storage"),
    *("plugins", "moved", "settings", "errors"),
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            if name.startswith("mmprep.") and name != "mmprep.__version__":
                yield name.split(".")[1]


@pytest.mark.parametrize(
    "entry", [p for p in (ROOT / "mmprep").iterdir() if p.suffix == ".py" or list(p.glob("*.py"))]
)
def test_imports_point_down(entry):
    layer = entry.stem
    allowed = set(LAYERS[LAYERS.index(layer) :])
    if layer in STAGES:
        allowed -= STAGES - {layer}  # Stages meet only through files.
    if layer == "stream":
        allowed = {"stream", "media", "models", *BASE}
    for path in entry.rglob("*.py") if entry.is_dir() else [entry]:
        assert set(imported_layers(path)) <= allowed, path


def definitions(path):
    """Classes, and aliases that are spelled like one."""
    for node in ast.parse(path.read_text()).body:
        targets = [t.id for t in getattr(node, "targets", ()) if isinstance(t, ast.Name)]
        for name in [node.name] if isinstance(node, ast.ClassDef) else targets:
            if re.fullmatch(r"_?([A-Z][a-z0-9]+)+", name):
                yield name.lstrip("_")


def test_a_type_name_has_one_meaning():
    names = Counter(name for path in ROOT.glob("mmprep/**/*.py") for name in definitions(path))
    assert len(names) > 200
    assert [name for name, count in names.items() if count > 1] == []


def test_shared_code_tests_for_no_layout_and_no_family():
    layouts = "|".join(kind.__name__ for kind in LAYOUTS.values())
    families = "|".join(re.escape(name) for f in FAMILIES for name in (f.name, *f.model_types))
    switch = re.compile(rf'isinstance\([^()]*\b({layouts})\b|(==|in|case) \(?"({families})"')
    found = {
        str(path.relative_to(ROOT / "mmprep"))
        for path in ROOT.glob("mmprep/**/*.py")
        if switch.search(path.read_text())
    }
    assert found == {"models/family.py"}  # The check that the families with tiles share.
