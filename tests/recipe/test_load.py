import json

import jsonschema
import pytest
import yaml

from mmprep.errors import SettingsError
from mmprep.recipe import load_recipe
from mmprep.recipe.schema import recipe_schema
from tests.support.pipeline import ROOT


def test_variables_give_paths_numbers_and_switches(recipe, monkeypatch, tmp_path):
    for name, value in {"DATA": tmp_path / "data", "W": 0.5, "EMPTY": "", "NAME": "007"}.items():
        monkeypatch.setenv(name, str(value))
    changes = {
        "[data/text.jsonl]": "['${DATA}/text.jsonl', '${EMPTY:-}']",
        "512": "${LENGTH_:-64}",
        "weight: 2": "weight: ${W}",
        "output: out": "output: ${NAME}",
    }
    loaded = load_recipe(recipe(changes, "strict: ${EMPTY:-true}\nlimit: ${LIMIT_:-}"))
    text = loaded.datasets[1]
    assert [source.name for source in text.ingest.sources] == [f"{tmp_path}/data/text.jsonl"]
    assert (loaded.pack.seq_len, text.share.weight, loaded.output) == (64, 0.5, f"{tmp_path}/007")
    assert (loaded.options.strict, text.encode.limit) == (True, None)
    for name in ("EMPTY", "ABSENT_"):
        with pytest.raises(SettingsError, match=f"dataset 'text': 'files' needs .* {name}, which"):
            load_recipe(recipe({"[data/text.jsonl]": f"${{{name}}}/text.jsonl"}))


@pytest.mark.parametrize(
    ("written", "read"),
    [
        *((text, text) for text in ("It costs $5, or $$ and $X.", "Pay ${price}", "${X}$ is real")),
        ("$${X}", "${X}"),
        ("${X}", "a: b\noverwrite: true # ${X}"),
    ],
)
def test_prompts_stay_text_and_a_value_is_never_yaml(written, read, recipe, monkeypatch):
    monkeypatch.setenv("X", "a: b\noverwrite: true # ${X}")
    loaded = load_recipe(recipe(more=f"system: {written}"))
    assert (loaded.datasets[0].encode.system, loaded.options.overwrite) == (read, False)


def test_a_shared_key_goes_to_each_stage_that_can_take_its_value(recipe):
    top = "user: [a, b]\nplaceholders: tokens\npack_seed: 1\nseed: 2\nlimit: 5\nstore: compact"
    own = "placeholders: false\n    encode-limit: 3\n    store: null"
    loaded = load_recipe(recipe({"weight: 2": own}, top))
    found = [
        (ingest.placeholders, encode.placeholders, ingest.limit, encode.limit, encode.store)
        for ingest, encode in ((own.ingest.settings, own.encode) for own in loaded.datasets)
    ]
    assert found == [(True, "tokens", 5, 5, "compact"), (False, "tokens", 5, 3, "decoded")]
    photos = loaded.datasets[0]
    assert (photos.ingest.settings.seed, photos.encode.seed, loaded.pack.seed) == (2, 2, 1)


def test_the_committed_schema_is_current():
    committed = json.loads((ROOT / "recipes" / "schema.json").read_text())
    assert committed == json.loads(json.dumps(recipe_schema())), "run `make schema`"
    jsonschema.Draft7Validator.check_schema(committed)


@pytest.mark.parametrize(
    ("old", "new", "valid"),
    [
        *(("512", new, True) for new in ("512", "${LENGTH_:-512}")),
        *(("512", new, False) for new in ("0", "long", "[1]")),
        *(("weight: 2", new, True) for new in ("placeholders: false", "placeholders: tokens")),
        *(("weight: 2", new, True) for new in ("max-frames: 4", "store: null", "s2_scale: 448")),
        *(("weight: 2", new, False) for new in ("wieght: 2", "weight: -1", "store: small")),
        *(("weight: 2", new, False) for new in ("seq_len: 8", "workers: 1", "placeholders: 1")),
        *(("weight: 2", new, True) for new in ("tools: [name: a]", "template_arg: {a: 1}")),
        ("seq-len: 512", "", False),
        ("    files: [data/text.jsonl]\n", "", False),
        ("[data/text.jsonl]", "[]", False),
    ],
)
def test_the_schema_and_the_loader_agree(old, new, valid, recipe, tmp_path):
    path = recipe({old: new})
    validator = jsonschema.Draft7Validator(recipe_schema())
    assert validator.is_valid(yaml.safe_load((tmp_path / "r.yaml").read_text())) == valid
    if valid:
        load_recipe(path)
    else:
        with pytest.raises(SettingsError):
            load_recipe(path)


def test_numbers_are_read_as_people_write_them(recipe):
    loaded = load_recipe(recipe(more="fraction: 0:0.5\ntoken_budget: 1e9\nvalidation: 1e-3"))
    assert loaded.datasets[0].ingest.settings.fraction == "0:0.5"
    assert (loaded.pack.token_budget, loaded.pack.validation) == (10**9, 0.001)
    assert load_recipe(recipe(more="system: 1e3")).datasets[0].encode.system == "1e3"
    with pytest.raises(SettingsError, match="weight cannot be '1:3'"):
        load_recipe(recipe({"weight: 2": "weight: 1:3"}))
    with pytest.raises(SettingsError, match="'weight:3' needs a space"):
        load_recipe(recipe(more="  more: {files: data/text.jsonl, weight:3}"))


def test_null_does_not_give_a_dataset_the_recipes_validation(recipe):
    loaded = load_recipe(recipe({"weight: 2": "validation: null"}, "validation: 0.5"))
    assert [own.share.validation for own in loaded.datasets] == [None, 0]
    with pytest.raises(SettingsError, match="cannot be unset for one dataset"):
        load_recipe(recipe({"weight: 2": "validation_by: null"}, "validation_by: topic"))


def test_paths_start_at_the_recipe_whatever_its_folder_or_ours(recipe, tmp_path, monkeypatch):
    (odd := tmp_path / "v[1]").mkdir()
    (odd / "a.jsonl").write_text('{"text": "A page."}')
    (odd / "r.yaml").write_text("{output: o, model: m, seq_len: 8, datasets: {a: {files: a.*}}}")
    (source,) = load_recipe(str(odd / "r.yaml")).datasets[0].ingest.sources
    assert source.name == str(odd / "a.jsonl")

    monkeypatch.chdir(odd)
    (odd / "t.jinja").touch()
    with pytest.raises(SettingsError, match=r"'template' t\.jinja is in the working directory"):
        load_recipe(recipe(more="template: t.jinja"))


def doubling(first, form):
    lines = [f"  a{i}: &a{i} " + form.replace("X", f"*a{i - 1}") for i in range(1, 40)]
    return "\n".join(["template_arg:", f"  a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("tools: &a [*a]", r"\*a on line 16 lies within its own anchor"),
        ("template_arg: &a {<<: *a}", "within its own anchor"),
        (doubling("x", "[X, X]"), "aliases stand for over"),
        (doubling("{k: 1}", "{<<: [X, X]}"), "aliases stand for over"),
        (doubling("x", "[[[X]]]"), "nested over 50 levels"),
        ("tools: " + "[" * 3000 + "]" * 3000, "line 16 is nested over 50 levels"),
        ("tools:\n" + "- " * 3000, "nested over 50 levels"),
        *((f"system: !!{tag} maybe", f"no valid {tag}") for tag in ("bool", "timestamp", "int")),
        ("system: 2024-13-01", "line 16 is no valid timestamp; put it in quotes"),
        ("system: !!map a", "expected a mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_without_bounds_is_refused(more, cause, recipe):
    with pytest.raises(SettingsError, match=cause):
        load_recipe(recipe(more=more))


def test_aliases_share_settings_between_datasets(recipe):
    loaded = load_recipe(recipe({"  text:": "  text: &text"}, "  again: {<<: *text, limit: 1}"))
    assert [dataset.share.weight for dataset in loaded.datasets] == [1, 2, 2]
