"""Another package, laid out as pip would install it."""

import json
import shutil

from tests.support.pipeline import ROOT

PLUGINS = ROOT / "tests" / "fixtures" / "plugins"


def install(folder, module=None, **groups):
    """Each keyword is an entry point group of mmprep, with the lines to register there."""
    (info := folder / "plugin-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    sections = (f"[mmprep.{group}]\n" + "\n".join(lines) for group, lines in groups.items())
    (info / "entry_points.txt").write_text("\n".join(sections))
    if module:
        shutil.copy(PLUGINS / f"{module}.py", folder)
    return str(folder)


def retyped(checkpoint, folder, model_type):
    """A copy of a checkpoint that says it is of a type which mmprep has no family for."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder
