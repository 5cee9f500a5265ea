"""InternVL's meta JSON and LLaMA-Factory's dataset_info.json, as a recipe's datasets."""

import json

import pytest

from mmprep.errors import SettingsError
from mmprep.ingest.inputs.dataset_lists import DatasetList
from mmprep.jobs.run import run_stage
from mmprep.recipe import load_recipe, run_recipe
from mmprep.recipe.listed import translate
from tests.support.pipeline import ingest, write_files
from tests.support.samples import llava, outline, printed

LINES = "\n".join(json.dumps(llava("<image>\nQ", str(n), image="a.png")) for n in range(10))
META = {"root": "play/images/", "annotation": "play/a.jsonl", "data_augment": False, "length": 10}


@pytest.fixture
def listing(recipe, tmp_path):
    """Loads a recipe whose third dataset is this list, with these keys. Gives that one's."""

    def load(entries, keys="", files=(), top="", name="vendor/dataset_info.json"):
        usual = {"vendor/play/a.jsonl": LINES, "vendor/play/images/a.png": ""}
        write_files(tmp_path, {name: entries, **usual, **dict(files)})
        return load_recipe(recipe(more=f"  sft: {{files: {name}, {keys}}}\n{top}")).datasets[2:]

    return load


def turns(dataset):
    run_stage(dataset.ingest, dataset.samples)
    return [" ".join(outline(sample)) for sample in printed(dataset.samples)]


def test_internvls_entries_keep_their_roots_repeats_and_tiles(listing):
    entries = {
        "geo+": META | {"repeat_time": 3, "max_dynamic_patch": 6},
        "part": META | {"repeat_time": 0.3},
        "none": META | {"repeat_time": 0},
    }
    geo, part = listing(entries, "weight: 2", name="vendor/shell/data/meta.json")
    assert [(d.name, d.share.weight) for d in (geo, part)] == [("sft.geo_", 6), ("sft.part", 2)]
    assert (geo.encode.max_tiles, geo.encode.total_tiles, part.encode.max_tiles) == (6, 6, None)
    assert turns(part) == [f"user: [image a.png] Q assistant: {n}" for n in range(3)]
    (geo,) = listing(entries, "subset: geo*, max_tiles: 2")
    assert (geo.encode.max_tiles, len(turns(geo))) == (2, 10)


@pytest.mark.parametrize(
    ("more", "top", "cause"),
    [
        ({"data_augment": True}, "", "add `ignore: data_augment`"),
        ({"task": "x"}, "", "'task' is unknown"),
        ({"repeat_time": 1.5}, "", "no whole number"),
        ({"repeat_time": "2"}, "", r"got `str` - at `\$.repeat_time`"),
        ({"repeat_time": 2}, "token_budget: 99", "each dataset has a share"),
    ],
)
def test_an_internvl_key_is_honoured_or_refused_or_declared_harmless(more, top, cause, listing):
    with pytest.raises(SettingsError, match=f"dataset 'sft': .*: 'a': .*{cause}"):
        listing({"a": META | more}, top=top)
    (dataset,) = listing({"a": META | more}, f"ignore: {next(iter(more))}", top=top)
    assert dataset.share.weight == 1


@pytest.mark.parametrize(
    ("keys", "top"), [("ignore: 'data_augment, loss'", ""), ("", "ignore: [data_augment, loss]")]
)
def test_ignore_is_read_as_for_any_dataset(keys, top, listing):
    (dataset,) = listing({"a": META | {"data_augment": True}}, keys, top=top)
    assert list(dataset.ingest.settings.ignore) == ["loss"]


RECORD = {
    "instruction": "I",
    "input": "N",
    "output": "O",
    "q": "Q",
    "a": "A",
    "system": "S",
    "history": [["h", "g"]],
    "good": "G",
    "bad": "B",
    **llava("C", "D"),
    "messages": [{"role": "user", "content": "M"}, {"role": "assistant", "content": "E"}],
}
ROLES = {"role_tag": "role", "content_tag": "content", "user_tag": "user"}
SHAREGPT = {"formatting": "sharegpt"}


@pytest.mark.parametrize(
    ("entry", "shown"),
    [
        ({}, "user: I\\nN assistant: O"),
        ({"columns": {"prompt": "q", "response": "a"}}, "user: Q assistant: A"),
        (
            {"columns": {"prompt": "q", "response": "a", "history": "history", "system": "system"}},
            "system: S user: h assistant: g user: Q assistant: A",
        ),
        ({"columns": {"prompt": "q"}}, "document: Q"),
        (
            {"ranking": True, "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"}},
            "user: Q chosen assistant: G rejected assistant: B",
        ),
        (SHAREGPT, "user: C assistant: D"),
        (
            SHAREGPT | {"columns": {"messages": "messages", "images": "pics"}, "tags": ROLES},
            "user: [image a.png] M assistant: E",
        ),
    ],
)
def test_only_the_columns_that_llama_factory_reads_are_trained(entry, shown, listing):
    entries = {"a": {"file_name": "sub/r.json", **entry}, "other": {"script_url": "x"}}
    record = RECORD | ({"pics": ["play/images/a.png"]} if "[image" in shown else {})
    (dataset,) = listing(entries, "subset: a", {"vendor/sub/r.json": [record]})
    assert turns(dataset) == [shown]


def test_llama_factorys_keys_for_the_hub_and_for_kto():
    entry = {"hf_hub_url": "a/b", "ms_hub_url": "c/d", "split": "full", "subset": "en"}
    entry["columns"] = {"prompt": "q", "response": "a", "kto_tag": "liked"}
    found = translate(DatasetList("LLaMA-Factory", {"a": entry}), "a", "/info.json", "/", ())
    assert (found.files, found.ingest["split"]) == ("hf://datasets/a/b", ["full"])
    assert (found.ingest["subset"], "kto_tag=liked" in found.ingest["column"]) == (["en"], True)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"ms_hub_url": "a/b"}, "'ms_hub_url' is not read"),
        ({"split": "train[:10%]"}, "does not apply to a file"),
        ({"formatting": "openai"}, "detailed thinking off"),
        ({"columns": {"promt": "q"}}, "did you mean 'prompt'"),
        (SHAREGPT | {"tags": {"role_tag": "speaker"}}, "the keys 'speaker' and 'value'"),
        (SHAREGPT | {"tags": {"user_tag": "gpt"}}, "'user_tag' gpt is not read as that role"),
        (SHAREGPT | {"tags": {"assistant_tag": "ai2"}}, "'assistant_tag' ai2"),
        (SHAREGPT | {"tags": {"function_tag": "function"}}, "rename it to function_call"),
    ],
)
def test_a_llama_factory_key_that_cannot_be_honoured_is_refused(entry, cause, listing):
    with pytest.raises(SettingsError, match=cause):
        listing({"a": {"file_name": "play/a.jsonl", **entry}})


def test_llama_factorys_datasets_are_chosen_by_name_and_drawn_by_number(listing, tmp_path):
    texts = {"vendor/t.json": [llava("Q", str(n)) for n in range(7)]}
    entries = {f"n{n}": SHAREGPT | {"file_name": "t.json", "num_samples": n} for n in (3, 16)}
    with pytest.raises(SettingsError, match=r"as in `subset: \[n3\]`"):
        listing(entries, files=texts)
    listing(entries, "subset: '*'")
    shards = run_recipe(load_recipe(str(tmp_path / "r.yaml"), engine="in-process"))
    assert [(s.name, s.samples) for s in shards.sources[2:]] == [("sft.n3", 3), ("sft.n16", 16)]


def test_ingest_sends_a_list_to_a_recipe_and_still_reads_records_by_id(tmp_path):
    records = {"1": {"file_name": "a.jpg", "text": "x"}, "2": {"file_name": "b.jpg", "text": "y"}}
    write_files(tmp_path, {"meta.json": {"a": META}, "records.json": records})
    with pytest.raises(SettingsError, match="InternVL's list of datasets"):
        ingest(tmp_path / "meta.json", tmp_path / "out")
    assert ingest(tmp_path / "records.json", tmp_path / "out", check_media=False).counts.kept == 2
