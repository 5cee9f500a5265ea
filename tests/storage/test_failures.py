"""A storage error that may pass is tried again, then fails the run. It is never a reject."""

import errno
import os

import pytest

from mmprep import storage
from mmprep.errors import RunError
from mmprep.storage import retry
from tests.support.media import write_image, write_sound, write_video
from tests.support.pipeline import chat, contents, encode, ingest, write_jsonl


@pytest.fixture
def failing(monkeypatch):
    """Call it with a function of `os`, a test of its arguments, and how often that is to fail."""
    monkeypatch.setattr(retry, "PAUSES", (0, 0))
    real = {name: getattr(os, name) for name in ("pread", "stat")}

    def fail(name, applies, times):
        left = [times]

        def flaky(*arguments, **options):
            if left[0] and applies(*arguments):
                left[0] -= 1
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real[name](*arguments, **options)

        monkeypatch.setattr(os, name, flaky)
        return left

    return fail


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("kind", "name", "write", "model"),
    [
        ("image", "a.png", lambda path: write_image(path, 200, 200), "qwen2_5_vl"),
        ("video", "a.mkv", lambda path: write_video(path, options={"qp": "0"}), "qwen2_5_vl"),
        ("audio", "a.wav", lambda path: write_sound(path, 4), "flamingo"),
    ],
)
def test_a_read_that_fails_inside_a_decoder(kind, name, write, model, failing, standin, tmp_path):
    inode = os.stat(path := write(tmp_path / name)).st_ino
    records = [chat("q", "a"), chat([(kind, path)], "a")]
    ingest(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "samples")

    def past_the_header(descriptor, size, offset):
        return os.fstat(descriptor).st_ino == inode and offset + size > os.path.getsize(path) * 0.7

    def run(out):
        return encode(tmp_path / "samples", tmp_path / out, model=standin(model).path)

    assert run("whole").counts.kept == 2
    failing("pread", past_the_header, 10**6)
    with pytest.raises(RunError, match=rf"access to \S+{name} failed 3 times"):
        run("out")
    assert not (tmp_path / "out" / "rejects.jsonl").exists()
    left = failing("pread", past_the_header, 2)
    run("out")
    assert (contents(tmp_path / "out"), left) == (contents(tmp_path / "whole"), [0])


def test_a_look_up_that_fails_is_no_missing_file(failing, tmp_path):
    records = [chat("q", "a"), chat([("image", write_image(tmp_path / "a.png"))], "a")]
    file = write_jsonl(tmp_path / "a.jsonl", records)
    failing("stat", lambda path: str(path).endswith("a.png"), 10**6)
    with pytest.raises(RunError, match="Input/output error"):
        ingest(file, tmp_path / "out")
    failing("stat", lambda path: str(path).endswith("a.png"), 2)
    assert ingest(file, tmp_path / "out").counts.kept == 2


def test_a_system_that_takes_no_advice_is_written_to_all_the_same(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "posix_fadvise", refuse, raising=False)
    data = bytes(3 << 20)
    with storage.Writer(str(tmp_path / "a")) as file:
        file.write_known([data], storage.crc32(data))
    assert (tmp_path / "a").read_bytes() == data
