"""Finding out, before a long run, what it will give."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from mmprep.errors import RunError
from mmprep.jobs import run as jobs
from mmprep.media.image import ImageFile
from tests.support.media import write_image
from tests.support.pipeline import chat, encode, ingest, read_stored, write_jsonl
from tests.support.tampering import faults


@pytest.fixture
def run(standin, tmp_path):
    images = [write_image(tmp_path / f"{i}.bmp", 280, 280, seed=i) for i in range(50)]
    records = [chat([("image", image)], "a", id=i) for i, image in enumerate(images)]
    files = [write_jsonl(tmp_path / f"{i}.jsonl", records[i : i + 25]) for i in (0, 25)]
    ingest(files, tmp_path / "samples")
    model = standin("qwen2_5_vl").path
    return lambda **more: encode(tmp_path / "samples", tmp_path / "out", model=model, **more)


def test_a_limit_takes_the_first_samples_and_counts_the_others(run, tmp_path):
    counts = run(limit=27).counts
    ids = [row["meta.json"]["documents"][0]["id"] for row in read_stored(tmp_path / "out")]
    assert (ids, counts.read, counts.unselected) == ([str(i) for i in range(27)], 50, 23)


@pytest.mark.parametrize("reuse", [True, False])
def test_what_the_probe_decodes_is_not_decoded_again(reuse, run, tmp_path, monkeypatch):
    run()
    unprobed = read_stored(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    decoded, pixels = [], ImageFile.pixels
    monkeypatch.setattr(ImageFile, "pixels", lambda image: decoded.append(1) or pixels(image))
    monkeypatch.setattr(jobs, "_PROBED", 5)
    run(reuse=reuse)
    assert len(decoded) == 50
    np.testing.assert_equal(read_stored(tmp_path / "out"), unprobed)
    assert faults(tmp_path / "out")[0].startswith(f"{tmp_path / 'out'} is whole")
    assert not (tmp_path / "out" / ".mmprep").exists()


def test_a_disk_that_is_too_small_stops_the_run_before_it_writes(run, tmp_path, monkeypatch):
    disk = SimpleNamespace(total=10**9, free=10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    with pytest.raises(RunError, match=r"has 10\.0 MB free\. Add --store compact") as failure:
        run()
    assert not [*tmp_path.glob("out/part-*"), *tmp_path.glob("out/media/*")]
    estimate = float(re.search(r"about ([\d.]+) MB", str(failure.value))[1])
    run(check_disk=False)
    files = [*tmp_path.glob("out/*.bin"), *tmp_path.glob("out/media/*.tar")]
    written = sum(path.stat().st_size for path in files)
    assert estimate * 1e6 == pytest.approx(written, rel=0.02)
    disk.free = 2 * 10**7
    assert run(overwrite=True).counts.kept == 50


def test_probed_media_whose_bytes_went_with_the_power_is_made_again(run, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_PROBED", 5)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(jobs._Run, "work", lambda *_: 1 / 0)
        run()
    for lost in tmp_path.glob("out/media/*.tar"):
        lost.write_bytes(bytes(lost.stat().st_size))
    monkeypatch.setattr("mmprep.jobs.machine.booted", lambda: float("inf"))
    run()
    assert faults(tmp_path / "out")[0].startswith(f"{tmp_path / 'out'} is whole")


@pytest.mark.parametrize("seed", range(1, 5))
def test_no_reuse_mends_a_damaged_store_also_where_the_probe_went(seed, run, tmp_path, monkeypatch):
    run(limit=25)
    (damaged,) = tmp_path.glob("out/media/*.tar")
    damaged.write_bytes(bytes(damaged.stat().st_size))
    monkeypatch.setattr(jobs, "_PROBED", 5)
    run(overwrite=True, reuse=False, seed=seed)
    assert faults(tmp_path / "out")[0].startswith(f"{tmp_path / 'out'} is whole")
