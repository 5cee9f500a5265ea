import re
import shutil

import pytest

from mmprep import api
from mmprep.errors import RunError, SettingsError
from mmprep.models import load
from tests.support.hub import NAME, serving
from tests.support.pipeline import chat, contents, read_stored, write_jsonl
from tests.support.recipes import run_here
from tests.support.samples import printed

MORE = "  more:\n    files: data/text.jsonl\n"


def test_a_recipe_runs_only_what_is_not_current(recipe, tmp_path):
    manifest, stages = run_here(recipe())
    assert stages == ["ingest photos", "ingest text", "encode photos", "encode text", "pack"]
    assert [source.samples for source in manifest.sources] == [1, 2]
    (row,) = read_stored(tmp_path / "out" / "shards")
    assert row["media-00000-pixels.npy"].shape == (1, 112, 112, 3)

    assert run_here(recipe()) == run_here(recipe(), overwrite=True) == (manifest, [])
    (tmp_path / "out" / "shards" / "shard-000000.tar").unlink()
    assert run_here(recipe()) == (manifest, ["pack"])
    assert run_here(recipe(more=MORE))[1] == ["ingest more", "encode more", "pack"]


def test_a_new_weight_length_or_order_only_packs_again(recipe, tmp_path):
    run_here(recipe())
    (tmp_path / "data" / "pictures" / "a.png").unlink()
    manifest, stages = run_here(recipe({"weight: 2": "weight: 3"}))
    assert (stages, manifest.sources[1].samples) == (["pack"], 3)
    manifest, stages = run_here(recipe({"512": "256"}))
    assert (stages, manifest.seq_len) == (["pack"], 256)
    manifest, stages = run_here(recipe(more="pack_seed: 5"))
    assert (stages, manifest.settings["seed"]) == (["pack"], 5)


def test_encoding_is_never_thrown_away_without_overwrite(recipe, tmp_path):
    run_here(recipe())
    before = contents(tmp_path / "out" / "datasets" / "photos")
    edited = recipe({"13000": "20000", "datasets:\n": "datasets:\n" + MORE})
    with pytest.raises(
        SettingsError, match=r"--max-pixels was 13000 and is now 20000\n.*overwrite"
    ):
        run_here(edited)
    assert contents(tmp_path / "out" / "datasets" / "photos") == before
    assert not (tmp_path / "out" / "datasets" / "more" / "encoded").exists()
    assert run_here(edited, overwrite=True)[1] == ["encode more", "encode photos", "pack"]

    write_jsonl(tmp_path / "data" / "text.jsonl", [chat("q", "b")])
    with pytest.raises(SettingsError, match=r"the annotations changed \(\S+/text.jsonl\)"):
        run_here(edited)


def test_shards_do_not_make_way_for_a_length_that_nothing_fits(recipe, tmp_path):
    run_here(recipe())
    before = contents(tmp_path / "out")
    with pytest.raises(RunError, match=r"(?s)exceed --seq-len 4.*is left as it was"):
        run_here(recipe({"512": "4"}))
    assert contents(tmp_path / "out") == before


def test_the_folder_around_a_stages_output_leads_to_it(recipe, tmp_path):
    run_here(recipe())
    with pytest.raises(SettingsError, match=r"did you mean \S+/out/shards\?"):
        api.export(tmp_path / "out", tmp_path / "x")
    with pytest.raises(SettingsError, match=r"text/samples or \S+/text/encoded\?"):
        api.pack(tmp_path / "out" / "datasets" / "text", tmp_path / "x", seq_len=8)


def test_missing_media_is_the_last_word_and_can_be_restored(recipe, tmp_path, capsys):
    pictures = tmp_path / "data" / "pictures"
    records = [chat([("image", f"/old/{name}.png")], name) for name in "ab"]
    write_jsonl(tmp_path / "data" / "photos.jsonl", records)
    run_here(path := recipe())
    api.run(path, workers=1)
    *others, loss, advice = capsys.readouterr().err.splitlines()
    assert "ingest rejected 1 of the 2 records of photos (missing_media)" in loss
    assert "--retry-rejects --overwrite" in advice
    assert any("3 samples with repeats in" in line for line in others)

    shutil.copy(pictures / "a.png", pictures / "b.png")
    assert "photos has 1 record(s) whose media was missing; --retry" in str(api.dry_run(path))
    assert run_here(path, retry_rejects=True)[1] == []
    manifest, stages = run_here(path, retry_rejects=True, overwrite=True)
    assert (manifest.sources[0].samples, stages) == (2, ["ingest photos", "encode photos", "pack"])


def test_a_budget_for_other_media_leaves_a_dataset_as_if_encoded_again(recipe, tmp_path):
    run_here(recipe())
    edited = recipe({"3136": "6272"}, "max_frames: 6")
    assert run_here(edited)[1] == ["pack"]
    spared = contents(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    run_here(edited)
    assert spared == contents(tmp_path / "out")

    edited = recipe({"3136": "6272"}, "max_frames: 6\nmin_pixels: 4000")
    assert run_here(edited, overwrite=True)[1] == ["encode photos", "pack"]


def test_a_top_level_key_that_one_dataset_rules_out_applies_to_the_others(recipe, tmp_path):
    write_jsonl(tmp_path / "data" / "text.jsonl", [{"text": "A page."}])
    run_here(recipe({"weight: 2": "template: none"}, "system: Be brief."))
    (row,) = read_stored(tmp_path / "out" / "shards")
    text = bytes(i for i in row["input_ids.npy"].tolist() if 0 <= i < 256)
    assert (text.count(b"Be brief."), text.count(b"A page.")) == (1, 1)


def test_datasets_with_equal_settings_share_one_loading(recipe, monkeypatch):
    monkeypatch.setenv("MMPREP_CACHE", "")
    loads, real = [], load.load_model
    monkeypatch.setattr(load, "load_model", lambda *given: loads.append(given) or real(*given))
    path = recipe({"    max_pixels: 13000\n": ""}, MORE)
    run_here(path)
    monkeypatch.setattr("mmprep.encode.stage.EncodeStage.plan", None)
    assert run_here(path)[1] == []
    assert len(loads) == 2


def test_weights_are_shares_of_a_token_budget_if_there_is_one(recipe):
    photos, text = run_here(recipe(more="token_budget: 6_000"))[0].sources
    assert 1850 < photos.tokens <= 2000
    assert 3850 < text.tokens <= 4000


def test_each_dataset_has_its_own_template_tools_and_tokens(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("MOOD", "calm")
    write_jsonl(tmp_path / "data" / "text.jsonl", [chat("q", "<spot>")])
    (tmp_path / "data" / "tools.json").write_text('[{"name": "saw"}]')
    (tmp_path / "data" / "t.jinja").write_text(
        "[{{ mood }} {{ tools[0].name if tools }}]"
        "{% for t in messages %}<|im_start|>{{ t.role }}:{{ t.content }}<|im_end|>{% endfor %}"
    )
    own = """template: data/t.jinja
    template_arg:
      mood: ${MOOD}
    tools: data/tools.json
    add_token: <spot>"""
    more = "    template: data/t.jinja\n    template_arg: mood=glad\n    tools: [name: axe]\n"
    manifest, _ = run_here(recipe({"weight: 2": own}, MORE + more))
    (row,) = read_stored(tmp_path / "out" / "shards")
    ids = row["input_ids.npy"].tolist()
    text = bytes(i for i in ids if 0 <= i < 256)
    assert sorted(re.findall(rb"\[.*?]", text)) == [b"[calm saw]", b"[glad axe]"]
    assert ids.count(manifest.model.added_tokens["<spot>"]) == 2


def test_each_dataset_selects_and_prompts_for_itself(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAST", "3")
    (tmp_path / "data" / "shop.csv").write_text("item,price\npen,2\nink,5\nink,5\n")
    write_jsonl(tmp_path / "data" / "text.jsonl", [{"id": "a", "text": "Old."}])
    (tmp_path / "data" / "new.json").write_text('{"a": "New."}')
    more = """  shop:
    files: data/shop.csv
    where: price >= ${LEAST}
    dedup: true
    user: ["What costs ${price}?"]
    assistant: "{item}"
"""
    run_here(recipe({"weight: 2": "recaption: data/new.json"}, more))
    for name, texts in (("shop", ["What costs $5?", "ink"]), ("text", ["New."])):
        (sample,) = printed(tmp_path / "out" / "datasets" / name / "samples")
        assert [turn["content"][0]["text"] for turn in sample["messages"]] == texts


def test_hub_datasets_mix_with_files(recipe, tmp_path, monkeypatch):
    more = f"  hub:\n    files: {NAME}\n  test:\n    files: {NAME}\n    split: test\nsplit: train"
    files = {f"{split}.jsonl": f'{{"text": "From {split}."}}' for split in ("train", "test")}
    with serving(tmp_path, monkeypatch) as hub:
        hub.push(files)
        run_here(recipe(more=more))
        assert run_here(recipe(more=more))[1] == []
    for name, text in (("hub", "From train."), ("test", "From test.")):
        (sample,) = printed(tmp_path / "out" / "datasets" / name / "samples")
        assert sample["messages"][0]["content"][0]["text"] == text


def test_each_dataset_has_its_name_and_its_own_part_in_validation(recipe, tmp_path):
    data = tmp_path / "data"
    for name in ("text", "more", "test"):
        records = [chat(f"{name} {i}?", "a", id=str(i), topic=i // 5) for i in range(20)]
        write_jsonl(data / f"{name}.jsonl", records)
    for name, ids in {"all": "0", "text": "1\n2", "more": "3"}.items():
        (data / f"{name}.txt").write_text(ids)
    more = """  more:
    files: data/more.jsonl
    validation: 0.25
    validation_by: topic
  test:
    files: data/test.jsonl
    held_out: true
exclude_ids: [data/all.txt, more=data/more.txt]
"""
    manifest, _ = run_here(recipe({"weight: 2": "exclude_ids: data/text.txt"}, more))
    assert [source.name for source in manifest.sources] == ["photos", "text", "more", "test"]
    assert [source.excluded for source in manifest.sources] == [0, 3, 2, 1]
    assert [source.samples for source in manifest.sources][1::2] == [17, 0]
    held = [
        (document["source"].split("/")[-1], document["extra"]["topic"])
        for row in read_stored(tmp_path / "out" / "shards" / "validation")
        for document in row["meta.json"]["documents"]
    ]
    assert sorted(name for name, _ in set(held)) == ["more.jsonl"] * 2 + ["test.jsonl"] * 4

    (data / "text.txt").write_text("1")
    assert run_here(tmp_path / "r.yaml")[1] == ["pack"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seq-len", "seqlen", "r.yaml: unknown key 'seqlen'; did you mean 'seq_len'"),
        ("weight", "wieght", "dataset 'text': unknown key 'wieght'; did you mean 'weight'"),
        ("weight", "seq_len", "'seq_len' does not belong here; move it to the top level"),
        ("output: out", "output: out\nseq_len: 3", "'seq_len' is given twice"),
        ("seq-len: 512", "", "'seq_len' is missing"),
        ("seq-len: 512", "seq_len: long", "--seq-len cannot be 'long'"),
        ("  text:", "  photos:", "'photos' appears again on line 13"),
        ("  text:", "  ../text:", "becomes a folder"),
        ("text.jsonl", "txt.jsonl", "txt.jsonl is not a file"),
        ("output: out", "output: [", "not valid YAML"),
        ("output: out", "output: 2024-13-45", "not valid YAML"),
        ("[data/", "[${DATA}/", "a variable needs quotes"),
        ("weight: 2", "placeholders: tokens", "photos .* and text .* have different"),
        ("weight: 2", "exclude_ids: ids.txt", "ids.txt is not a file"),
        ("weight: 2", "weight: 2\n    held_out: true", "remove its weight"),
        (
            "output: out",
            "output: out\nsplit: train",
            "--split does not apply to an input that has no split",
        ),
        ("weight: 2", "max_tiles: 2", "dataset 'text': --max-tiles does not apply"),
        ("output: out", "output: out\nmax_tiles: 2", "--max-tiles does not apply"),
    ],
)
def test_a_bad_recipe_is_refused_before_any_encoding(old, new, message, recipe, tmp_path):
    with pytest.raises(SettingsError, match=message):
        run_here(recipe({old: new}))
    assert not list(tmp_path.glob("out/*/*/encoded"))
