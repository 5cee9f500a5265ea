"""`inspect` in the terminal, against what webdataset reads and what `pack` does."""

import re
import shutil

import fsspec
import numpy as np
import pytest

from mmprep.errors import SettingsError
from mmprep.inspect import row_lengths, statistics
from mmprep.inspect.blocks import Histogram
from mmprep.inspect.outputs import open_output
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import run_stage
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.pack.stage import PackStage
from tests.support import drawn
from tests.support.inspecting import HOSTILE, inspect, number, section
from tests.support.pipeline import ROOT, chat, ingest, pack, read_stored, write_jsonl

STORED = ROOT / "tests" / "fixtures" / "format-1"


def token_counts(text):
    return {row[0]: number(row[1]) for row in section(text, "Tokens") if len(row) > 1}


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """A third are pairs."""
    specs = drawn.random_pages(np.random.default_rng(0), 150, longest=60)
    for at, spec in enumerate(specs[:50]):
        spec.update(group=str(at // 2), role=("chosen", "rejected")[at % 2], record=1000 + at // 2)
    return drawn.write_encoded(tmp_path_factory.mktemp("pages"), specs)


@pytest.mark.parametrize("stage", ["mixed", "mixed_shards"])
def test_tokens_and_lengths_are_those_in_the_tars(stage, request, standin):
    folder, config = request.getfixturevalue(stage), standin("qwen2_5_vl").model.config
    rows, text = read_stored(folder), inspect(folder)
    ids, labels = (np.hstack([row[f"{n}.npy"] for row in rows]) for n in ("input_ids", "labels"))
    lengths = np.hstack([row.get("seqlens.npy", len(row["labels.npy"])) for row in rows])
    media = np.isin(ids, [config.image_token_id, config.video_token_id]).sum()
    targets = (labels != -100).sum()
    expected = {"text": lengths.sum() - media - targets, "media": media, "target": targets}
    if stage == "mixed_shards":
        expected["padding"] = len(ids) - lengths.sum()
    assert token_counts(text) == expected
    (quantiles,), *bins = section(text, "Tokens in a document")
    percents = [0, 25, 50, 75, 90, 99, 100]
    assert [int(pair.split()[1]) for pair in quantiles.split(", ")] == np.percentile(
        lengths, percents, method="inverted_cdf"
    ).tolist()
    assert sum(number(row[1]) for row in bins) == len(lengths)
    assert "from" not in text.partition("\n\n")[2]


@pytest.mark.parametrize("values", [[0], [7, 7], [0, 1], [1, 17], [0, 3, 1 << 26], range(900, 990)])
def test_bins_hold_each_value_once(values):
    bins = Histogram.of("", list(values)).bins(14)
    assert len(bins) <= 14
    assert [n for *_, n in bins] == [sum(a <= v <= b for v in values) for a, b, _ in bins]
    assert sum(n for *_, n in bins) == len(values)


@pytest.mark.parametrize("align", [1, 8])
def test_each_row_length_gives_what_pack_then_does(pages, tmp_path, align):
    text = inspect(pages, "--align", align, "--seq-len", 96, "--seq-len", 200)
    rows = (
        section(text, "Row lengths")[1:-1]
        + section(inspect(pages, "--align", align), "Row lengths")[1:3]
    )
    assert rows[0][0] == "96*"
    stored = read_stored(pages)
    tokens = sum(len(row["labels.npy"]) for row in stored)
    targets = sum((row["labels.npy"] != -100).sum() for row in stored)
    for at, (length, packs, fill, *lost) in enumerate(rows):
        made = pack(
            pages,
            tmp_path / str(at),
            seq_len=number(length),
            align=align,
            max_rejects=1,
            mix_roles=True,
        )
        assert (number(packs), fill) == (made.packs, f"{made.fill:.2%}")
        losses = [made.counts.rejected, tokens - made.tokens, targets - made.targets]
        assert list(map(number, lost[:3])) == losses


def test_what_is_sampled_says_so_and_is_near(pages, shards, corpus, monkeypatch):
    exact = [inspect(pages), inspect(shards), inspect(pages, "--seq-len", 512)]
    for name, value in {"_DOCUMENTS": 20, "_PACKS": 10, "_PLACES": 4, "_RUN": 2}.items():
        monkeypatch.setattr(statistics, name, value)
    monkeypatch.setattr(row_lengths, "_PLANNED", 60)
    for folder, whole, note in zip((pages, shards), exact, ("20 of", "10 of"), strict=False):
        assert f"Text and media are estimated from {note} the" in (text := inspect(folder))
        assert token_counts(text) == pytest.approx(token_counts(whole), rel=0.4)
    planned, estimated = (section(own, "Row lengths")[2] for own in (exact[0], inspect(pages)))
    assert estimated[1].startswith("~") and estimated[3:6] == planned[3:6]
    assert number(estimated[1]) == pytest.approx(number(planned[1]), rel=0.1)
    asked = inspect(pages, "--seq-len", 512)
    assert section(asked, "Row lengths") == section(exact[2], "Row lengths")
    assert re.search(r"Sampled from \d of the 60 samples", inspect(corpus.parent / "samples"))


def test_the_mixture_is_shown_as_realised(tmp_path):
    for name in ("few", "many", "test"):
        (tmp_path / name).mkdir()
        drawn.write_encoded(tmp_path / name, [drawn.page(9)] * 4)
    (tmp_path / "ids.txt").write_text("0\n")
    inputs = [
        Input.open(str(tmp_path / "few"), exclude_ids=[str(tmp_path / "ids.txt")]),
        Input.open(str(tmp_path / "many"), 3, name="thrice"),
        Input.open(str(tmp_path / "test"), held_out=True),
    ]
    run_stage(
        PackStage(inputs, PackSettings(seq_len=40)), str(tmp_path / "out"), RunOptions(workers=1)
    )
    text = inspect(tmp_path / "out")
    assert [row[:4] for row in section(text, "Mixture")[1:-1]] == [
        ["few", "1", "3 (20.0%)", "30 (20.0%)"],
        ["thrice", "3", "12 (80.0%)", "120 (80.0%)"],
    ]
    assert section(text, "Held out")[1][:3] == ["test", "whole", "4 (100.0%)"]
    assert section(text, "Left out")[1:] == [["few", "1", "0"]]


def test_records_that_were_left_out_are_counted_by_cause(tmp_path):
    records = [chat("Q?", answer, score=len(answer)) for answer in ("a", "bb", "bb", "bb", "ccc")]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    ingest(source, tmp_path / "samples", where="score > 1", dedup=True)
    causes = section(inspect(tmp_path / "samples"), "Left out")[1:]
    assert [(row[0][:7], row[1]) for row in causes] == [
        ("--dedup", "2 (40.0%)"),
        ("--where", "1 (20.0%)"),
    ]


def test_a_pack_marks_its_targets_and_collapses_placeholders(shards, standin):
    tokenizer, row = standin("qwen2_5_vl").tokenizer, read_stored(shards)[-1]
    text = inspect(shards, "--pack", int(row["__key__"])).partition("\n")[2]
    labels = row["labels.npy"]
    assert "".join(re.findall("⟦(.*?)⟧", text)) == tokenizer.decode(labels[labels != -100])
    body = "".join(re.findall("│ (.*)", text)).replace("↵", "\n")
    body = re.sub(r"⟨(\S+) . (\d+)⟩", lambda run: run[1] * int(run[2]), re.sub("[⟦⟧]", "", body))
    documents = np.split(row["input_ids.npy"], row["padded_seqlens.npy"].cumsum())
    real = [ids[:length] for ids, length in zip(documents, row["seqlens.npy"], strict=False)]
    assert body == tokenizer.decode(np.hstack(real))


@pytest.mark.parametrize("name", ["samples", "encoded", "compact", "shards"])
def test_stored_folders_show_a_pair_whole(name):
    assert " kept, " in inspect(STORED / name)
    text = inspect(STORED / name, "--id", "pair")
    assert re.search(r"(?s)chosen.*⟦4(<\|im_end\|>)?⟧.*rejected.*⟦5(<\|im_end\|>)?⟧", text)
    assert "Colour" not in text


def test_added_tokens_and_sentinels_are_named_and_ids_stand_in_for_a_lost_tokenizer(standin):
    shown = inspect(STORED / "encoded", "--id", "red")
    assert re.search(r"<\|vision_start\|>⟨image -200 . 4⟩<\|vision_end\|>Colour\?", shown)
    for model, why in [
        ("/absent", "no tokenizer"),
        (standin("qwen2_5_vl").path, "this data 49,154"),
    ]:
        shown = inspect(STORED / "encoded", "--id", "red", "--model", model)
        assert why in shown and "--model" in shown and "⟦12869 30 2 ⟧" in shown


def test_every_pack_and_id_is_found_and_others_are_refused(mixed, mixed_shards):
    held = read_stored(mixed_shards / "validation")[-1]
    last, wanted = int(held["__key__"]), held["meta.json"]["documents"][0]["id"]
    assert f"pack {last} in validation/" in inspect(mixed_shards, "--id", wanted)
    for arguments, message in [
        ((mixed_shards, "--pack", last + 1), f"from 0 to {last}"),
        ((mixed_shards, "--id", "absent"), "no sample with the id"),
        ((mixed, "--id", "\udc80"), "no sample with the id"),
        ((mixed, "--pack", 0), "holds no packs"),
        ((mixed, "--id", "1", "--jsonl"), "only one of"),
        ((mixed, "--seq-len", 100, "--align", 8), "must divide"),
        ((mixed_shards, "--seq-len", 64), "does not hold"),
    ]:
        with pytest.raises(SettingsError, match=message):
            inspect(*arguments)


def test_users_text_cannot_steer_the_terminal_or_forge_a_mark(tmp_path):
    records = [
        chat(HOSTILE + "\nid forged", "Yes.", id=HOSTILE, **{HOSTILE: HOSTILE}),
        chat([("image", HOSTILE)], "No.", id=HOSTILE + "\n"),
    ]
    ingest(write_jsonl(tmp_path / "a\x1b.jsonl", records), folder := tmp_path / "samples")
    overview, shown = inspect(folder), inspect(folder, "--id", HOSTILE)
    assert section(overview, "Rejects")[0] == ["1 missing_media"]
    for text in (overview, shown):
        assert not re.search("[\x1b\r\u202e]", text) and r"[bold]\x1b[2J\r\u202e\u27e7" in text
    assert re.findall("⟦.*?⟧", shown) == ["⟦target⟧", "⟦Yes.⟧"] and "\nid forged" not in shown
    coloured = inspect(folder, "--id", HOSTILE, FORCE_COLOR="1")
    assert "\x1b[30;42mYes.\x1b[0m" in coloured and "\x1b[2J" not in coloured
    assert inspect(folder, "--id", HOSTILE, FORCE_COLOR="1", NO_COLOR="1") == shown


def test_a_recipes_folder_shows_its_stages_finished_or_not(tmp_path):
    for name in ("samples", "encoded"):
        shutil.copytree(STORED / name, tmp_path / "datasets" / "own" / name)
    text = inspect(tmp_path)
    assert section(text, "Stages")[1:4] == [
        ["datasets/own/samples", "4", "3", "1", "0"],
        ["datasets/own/encoded", "3", "3", "0", "0"],
        ["shards (unfinished)"],
    ]
    assert "(id lost)" in section(text, "Rejects in datasets/own/samples")[1][0]
    with pytest.raises(SettingsError, match="datasets/own/encoded"):
        inspect(tmp_path, "--pack", 0)
    shutil.copytree(STORED / "shards", tmp_path / "shards")
    assert token_counts(inspect(tmp_path)) == token_counts(inspect(STORED / "shards"))
    (tmp_path / "shards" / "shard-000000.tar").unlink()
    assert "is missing" in section(inspect(tmp_path), "Not measured")[0][0]


def test_remote_folders_read_as_local_ones():
    fsspec.filesystem("memory").put(str(STORED), "/inspected", recursive=True)
    for name in ("samples", "compact", "shards"):
        for more in ([], ["--id", "film"])[: 1 + (name != "samples")]:
            remote = inspect(f"memory://inspected/{name}", *more)
            assert remote.replace("memory://inspected", str(STORED)) == inspect(
                STORED / name, *more
            )


def test_a_dataset_that_has_left_the_recipe_is_set_aside(tmp_path):
    for dataset in ("kept", "gone"):
        for name in ("samples", "encoded"):
            shutil.copytree(STORED / name, tmp_path / "datasets" / dataset / name)
    pack(f"kept={tmp_path}/datasets/kept/encoded", tmp_path / "shards", seq_len=128, mix_roles=True)
    names = [row[0] for row in section(inspect(tmp_path), "Stages")]
    assert {"datasets/gone/samples (not in the shards)", "datasets/kept/samples"} <= set(names)
    assert open_output(str(tmp_path)).rejected_earlier == 1
