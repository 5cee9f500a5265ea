"""Imports point down the list of layers in docs/architecture.md."""

import ast

import pytest

from tests.support.pipeline import ROOT

STAGES = {"ingest", "encode", "pack"}
BASE = {"format", "storage", "settings", "errors"}
LAYERS = [
    *("__main__", "api", "keywords", "cli", "recipe", "inspect", "verify", "export"),
    *("ingest", "encode", "pack", "generation"),
    *("__init__", "trainers", "stream"),
    *("models", "media", "chat", "jobs", "format", "sample", "storage"),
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
