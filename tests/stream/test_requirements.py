"""Installed without its dependencies, mmprep refuses what the libraries at hand cannot do."""

import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import pytest

from mmprep import PackedDataset
from mmprep.errors import RunError, SettingsError
from mmprep.models import requirements
from mmprep.models.pretrained import pretrained
from mmprep.stream import compact
from tests.support.media import write_image
from tests.support.pipeline import ROOT, chat, encoded, pack


@pytest.fixture
def installed(monkeypatch):
    """Fill it with the versions that are to be found."""
    versions = {}

    def version(name):
        if name not in versions:
            raise PackageNotFoundError(name)
        return versions[name]

    declared = ["av>=17", "simplejpeg>=1.8", "transformers>=5.19", "ray>=2.40; extra == 'ray'"]
    monkeypatch.setattr(requirements, "requires", lambda _: declared)
    monkeypatch.setattr(requirements, "version", version)
    requirements.unmet.cache_clear()
    yield versions
    requirements.unmet.cache_clear()


@pytest.fixture(scope="module")
def compact_shards(standin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compact")
    records = [chat([("image", write_image(folder / "a.jpg", 40, 30)), "What?"], "This.")]
    samples = encoded(folder, records, standin("smolvlm2").quick, store="compact")
    pack(samples, folder / "shards", seq_len=1024)
    return folder / "shards"


@pytest.mark.slow
def test_the_readers_list_has_all_that_it_imports():
    script = (
        "import sys, torch; from importlib.metadata import packages_distributions as owners\n"
        "before = set(sys.modules)\n"
        "from mmprep import Collator, PackedDataset, SplitModel; import mmprep.stream.check\n"
        "new = {name.partition('.')[0] for name in sys.modules.keys() - before}\n"
        "print(*(each for name, some in owners().items() if name in new for each in some))"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).lower().split()
    with_transformers = {"numpy", "tokenizers", "jinja2", "markupsafe", "mmprep"}
    assert "msgspec" in imported
    assert set(imported) - with_transformers <= set((ROOT / "reader.txt").read_text().splitlines())


def test_an_older_transformers_loads_no_checkpoint(installed):
    installed["transformers"] = "5.8.0"
    with pytest.raises(SettingsError, match=r"needs transformers>=5.19 \(not 5.8.0\)"):
        pretrained(None, "any")


def test_compact_media_needs_its_decoders(compact_shards, installed):
    installed["av"] = "16.0.0"
    with pytest.raises(RunError, match=r"av>=17 \(not 16.0.0\), simplejpeg; .* --store decoded"):
        PackedDataset(compact_shards)[0]


def test_and_the_filter_that_it_was_planned_with(compact_shards, monkeypatch):
    assert PackedDataset(compact_shards)[0]
    monkeypatch.setattr(compact, "_has_lanczos", lambda: False)
    with pytest.raises(RunError, match=r"torch>=2\.12, for its Lanczos"):
        PackedDataset(compact_shards)[0]
