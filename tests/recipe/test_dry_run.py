import random
import shutil

import pytest

from mmprep import api
from tests.support.media import write_image
from tests.support.pipeline import chat, contents, write_jsonl
from tests.support.recipes import run_here


def work(path):
    steps = api.dry_run(path).steps
    return {f"{s.action} {s.stage} {s.dataset}".strip(): s.why for s in steps if s.action != "keep"}


def test_it_says_what_would_be_done_and_why_and_writes_nothing(recipe, tmp_path):
    path = recipe()
    before = sorted(tmp_path.rglob("*"))
    assert [name.split()[0] for name in work(path)] == ["make"] * 5
    assert sorted(tmp_path.rglob("*")) == before

    run_here(path)
    before = contents(tmp_path / "out")
    assert str(api.dry_run(path)).endswith("There is nothing to do.")
    assert work(recipe({"512": "256"})) == {"replace pack": "--seq-len was 512 and is now 256"}
    assert "weights" in work(recipe({"weight: 2": "weight: 3"}))["replace pack"]
    assert "--overwrite" not in str(api.dry_run(path))
    assert list(work(recipe({"3136": "6272"}))) == ["replace pack"]
    assert work(recipe({"13000": "20000"})) == {
        "replace encode photos": "--max-pixels was 13000 and is now 20000",
        "replace pack": "it follows from photos",
    }
    assert "needs --overwrite" in str(api.dry_run(path))
    write_jsonl(tmp_path / "data" / "text.jsonl", [chat("q", "b")])
    found = work(recipe())
    assert list(found) == ["replace ingest text", "replace encode text", "replace pack"]
    assert found["replace ingest text"].endswith("data/text.jsonl)")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    "more", ["    held_out: true\ntoken_budget: 50_000", "layout: rows\nvalidation: 0.2"]
)
def test_its_sizes_are_those_of_the_run(more, recipe, tmp_path):
    data, draw = tmp_path / "data", random.Random(0)
    images = [write_image(data / f"{i}.png", 60 + 9 * i, 100) for i in range(8)]
    photos = [chat([("image", draw.choice(images))], "A thing.") for _ in range(100)]
    write_jsonl(data / "photos.jsonl", photos)
    texts = [chat("Hex?", draw.randbytes(draw.randint(5, 120)).hex()) for _ in range(200)]
    write_jsonl(data / "text.jsonl", texts)
    out, path = tmp_path / "out", recipe({"weight: 2": "weight: 1"} if "held" in more else {}, more)
    forecast = api.dry_run(path)
    run_here(path)

    def size(folder):
        return sum(map(len, contents(folder).values()))

    for step in forecast.steps:
        name = {"ingest": "samples", "encode": "encoded"}.get(step.stage)
        real = size(out / "datasets" / step.dataset / name if name else out / "shards")
        # A few samples compress less well than all.
        assert step.size == pytest.approx(real, rel=0.5 if name == "samples" else 0.15), step
    assert forecast.needed == pytest.approx(size(out), rel=0.1)
    shutil.rmtree(out / "shards")
    assert api.dry_run(path).needed == pytest.approx(real, rel=0.1)


def test_it_allows_for_a_narrow_filter(recipe, tmp_path):
    write_jsonl(tmp_path / "data" / "text.jsonl", [chat("q", "a", n=n) for n in range(600)])
    path = recipe({"weight: 2": "where: n >= 595"})
    steps = api.dry_run(path).steps
    run_here(path)
    tars = (tmp_path / "out" / "datasets" / "text" / "encoded").glob("*.bin")
    assert steps[3].size == pytest.approx(sum(tar.stat().st_size for tar in tars), rel=0.15)


def test_a_dataset_of_which_nothing_would_be_kept_is_reported(recipe, tmp_path):
    (tmp_path / "data" / "pictures" / "a.png").unlink()
    text = str(api.dry_run(recipe()))
    assert "In a trial of ingest on photos, nothing was kept" in text
    assert "missing_media" in text
    assert "needs at least" in text


def test_it_says_which_root_would_help_and_that_the_run_would_fail(recipe, tmp_path):
    records = [chat([("image", "a.png")], "a"), chat("q", "a")] * 60
    write_jsonl(tmp_path / "data" / "photos.jsonl", records)
    text = str(api.dry_run(recipe()))
    assert f"--media-root {tmp_path}/data/pictures would find" in text
    assert "would fail, since max_rejects 0.05" in text
    assert "would fail" not in str(api.dry_run(recipe(), max_rejects=0.9))


def test_it_says_what_is_too_long(recipe, tmp_path):
    write_jsonl(tmp_path / "data" / "text.jsonl", [chat("q", "a" * n) for n in (1, 600)] * 20)
    text = str(api.dry_run(recipe()))
    assert "20 of the 40 samples of text exceed seq_len 512, and would be rejected" in text
    assert "would fail" in text
    text = str(api.dry_run(recipe(more="overlong: proportional")))
    assert ("would be cut" in text, "would fail" in text) == (True, False)


def test_a_pair_is_one_sample_as_long_as_both_its_documents(recipe, tmp_path):
    pairs = [chat("q" * n, chosen="a", rejected="b") for n in (1, 300)] * 10
    for name in ("photos", "text"):
        write_jsonl(tmp_path / "data" / f"{name}.jsonl", pairs)
    forecast = api.dry_run(path := recipe(more="max_rejects: 0.9"))
    assert "10 of the 20 samples of text exceed seq_len 512" in str(forecast)
    run_here(path)
    real = sum(map(len, contents(tmp_path / "out" / "shards").values()))
    assert forecast.steps[-1].size < 1.5 * real
