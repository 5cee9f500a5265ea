"""Other projects' readers and types, through the examples."""

import re
import runpy

import pytest

from mmprep import PackedDataset
from tests.support.processes import EXAMPLES, python

pytestmark = pytest.mark.slow


def test_webdataset_wids_and_energon_read_the_same_packs(mixed_shards):
    found = re.findall(r"with_(\w+) (\w+): (.*)", python(EXAMPLES / "readers.py", mixed_shards))
    for subset in ("train", "validation"):
        read = {reader: facts for reader, name, facts in found if name == subset}
        packs = list(PackedDataset(mixed_shards, subset=subset))
        documents = sum(len(pack.record.meta.documents) for pack in packs)
        assert read["webdataset"] == read["wids"] == read["energon"]
        assert read["wids"].startswith(f"{len(packs)} packs, {documents} documents")


@pytest.mark.filterwarnings("ignore")  # Megatron-Core lists the GPU libraries that it misses.
def test_the_megatron_batch_builds_packed_seq_params(mixed_shards, capsys):
    runpy.run_path(str(EXAMPLES / "megatron_batch.py"))["main"](mixed_shards)
    shown = capsys.readouterr().out
    assert shown.count("PackedSeqParams(qkv_format='thd', cu_seqlens_q=tensor([") == 4
    stages = re.findall(r"stage (\d).*", shown), re.findall(r"stage (\d).*pixel_values", shown)
    assert stages == (["0", "0", "1", "1"], ["0", "0"])
