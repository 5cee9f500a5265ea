"""Roles, log-probabilities, loss weights and prompts, from records to batches."""

import json
import shutil
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy
from typer.testing import CliRunner

import mmprep
from mmprep import Collator, PackedDataset, api, batch_loss, document_logprobs, prompt_batches
from mmprep.cli.app import app
from mmprep.errors import SettingsError
from mmprep.pack.mixture import Input
from tests.support.checkpoints import byte_tokenizer
from tests.support.media import write_image
from tests.support.pipeline import chat, encode, encoded, ingest, pack, rejects, write_jsonl
from tests.support.post_training import ONE_STEP, one_step
from tests.support.processes import python
from tests.support.ranks import errors, gradients
from tests.support.reference import process
from tests.support.samples import said

CHATML = (
    "{% for m in messages %}{{ m.role ~ ':' ~ m.content ~ '</s>' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
RECORDS = {
    "plain": [{"messages": said(f"q{i}", "a")} for i in range(3)],
    "pairs": [{"prompt": f"q{i}", "chosen": "a", "rejected": "bb"} for i in range(3)],
    "good": [{"id": "good", "prompt": "q", "completion": "a", "label": True}],
    "bad": [{"id": "bad", "prompt": "q", "completion": "bb", "label": False}],
}


def assert_verifies(folder, *flags):
    result = CliRunner().invoke(app, ["verify", str(folder), *map(str, flags)])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A tokenizer whose ids are bytes."""
    return byte_tokenizer(tmp_path_factory.mktemp("letters"), chat_template=CHATML)


@pytest.fixture(scope="module")
def kinds(letters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    made = {name: encoded(folder / name, records, letters) for name, records in RECORDS.items()}
    made["both"] = encoded(folder / "both", RECORDS["plain"] + RECORDS["pairs"], letters)
    made["prompts"] = encoded(folder / "prompts", RECORDS["plain"], letters, targets="none")
    return made


def test_an_input_that_mixes_pairs_with_plain_samples_is_packed_with_a_remark(
    kinds, tmp_path, capsys
):
    api.pack(kinds["both"], tmp_path, seq_len=128, workers=1)
    assert "mix preference pairs with plain samples" in capsys.readouterr().err


@pytest.mark.parametrize("names", ["plain pairs", "both plain", "plain bad", "prompts plain"])
def test_pack_mixes_what_no_one_loss_serves_only_when_asked(names, kinds, tmp_path):
    inputs = [kinds[name] for name in names.split()]
    with pytest.raises(SettingsError, match=r"plain samples.*--mix-roles"):
        pack(inputs, tmp_path / "refused", seq_len=128)
    pack(inputs, tmp_path / "shards", seq_len=128, mix_roles=True)
    assert_verifies(tmp_path / "shards")


@pytest.mark.parametrize(
    ("name", "way"),
    [("pairs", "PackedDPOTrainer"), ("bad", "per_document"), ("prompts", "prompt_")],
)
def test_plain_training_refuses_and_names_the_way(name, way, kinds, tmp_path):
    assert "roles" in pack(kinds[name], tmp_path, seq_len=128).requires
    with pytest.raises(SettingsError, match=way):
        Collator(PackedDataset(tmp_path), plain_loss=True)


def test_pairs_of_a_release_that_did_not_list_roles_are_refused_too(kinds, tmp_path):
    def as_released(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        for listing in manifest.get("sources", [manifest]):
            del listing["roles"]
        (folder / "manifest.json").write_text(json.dumps(manifest | {"requires": []}))

    pack(kinds["pairs"], tmp_path / "shards", seq_len=128)
    as_released(tmp_path / "shards")
    dataset = PackedDataset(tmp_path / "shards")
    with pytest.raises(SettingsError, match="PackedDPOTrainer"):
        Collator(dataset, plain_loss=True)(dataset[0])
    with pytest.warns(UserWarning, match="would learn their rejected answers"):
        Collator(dataset)(dataset[0])
    as_released(older := shutil.copytree(kinds["pairs"], tmp_path / "older"))
    with pytest.raises(SettingsError, match="--mix-roles"):
        pack([older, kinds["plain"]], tmp_path / "mixed", seq_len=128)


def test_verdicts_reach_the_batch_and_desirable_answers_train_plainly(kinds, tmp_path):
    pack([kinds["good"], kinds["bad"]], tmp_path / "kto", seq_len=128)
    dataset = PackedDataset(tmp_path / "kto")
    documents = Collator(dataset, per_document=True)(dataset[0])["documents"]
    for numbers, name, size in (
        (documents.desirable, "good", 2),
        (documents.undesirable, "bad", 3),
    ):
        assert [(documents.ids[n], documents.targets[n]) for n in numbers] == [(name, size)]
    held_out = Input.open(str(kinds["prompts"]), held_out=True)
    pack([kinds["good"], kinds["plain"], held_out], tmp_path / "sft", seq_len=128)
    dataset = PackedDataset(tmp_path / "sft")
    assert (Collator(dataset)(dataset[0])["labels"] != -100).sum() == 8


@pytest.fixture(scope="module")
def weighted(letters, tmp_path_factory):
    """The letter of each answer says its weight."""
    folder, dialogue = tmp_path_factory.mktemp("weighted"), said("q", "aa", "q", "bbb", "q", "c")
    dialogue[1]["weight"], dialogue[5]["weight"] = 0.5, 3
    first = encoded(folder / "first", [{"messages": dialogue, "loss_weight": 2}], letters)
    second = encoded(folder / "second", [{"messages": said("q", "dd")}], letters)
    options = {"seq_len": 96, "align": 4, "overlong": "exchanges", "loss_weight": "second=0.25"}
    assert "loss-weights" in pack([first, second], folder / "shards", **options).requires
    assert_verifies(folder / "shards")
    return PackedDataset(folder / "shards"), {"a": 1, "b": 2, "c": 6, "d": 0.25}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"trainer": "padded"},
        {"trainer": "megatron"},
        {"mean": "sample"},
        {"split": "zigzag", "sp_size": 2},
    ],
)
def test_weights_of_turns_samples_and_datasets_multiply(options, weighted):
    dataset, expected = weighted
    found = set()
    for rank in range(options.get("sp_size", 1)):
        batch = Collator(dataset, **options, sp_rank=rank)(list(dataset))
        names = (
            ("labels", "loss_mask") if "loss_mask" in batch else ("shift_labels", "loss_weights")
        )
        assert "labels" in names or "labels" not in batch
        labels, weights = (batch[name].flatten().tolist() for name in names)
        assert [label > 0 for label in labels] == [weight > 0 for weight in weights]
        found |= {(chr(a), round(b, 5)) for a, b in zip(labels, weights, strict=True) if a > 2}
    if "mean" in options:
        expected = {k: round(w / (3 if k == "d" else 9), 5) for k, w in expected.items()}
    assert found == set(expected.items())


def test_a_recipe_weights_a_dataset(letters, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", RECORDS["plain"])
    datasets = {"a": {"files": "a.jsonl", "loss_weight": 0.5}}
    recipe = {"model": letters, "output": "out", "seq_len": 64, "datasets": datasets}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"engine": "in-process"}))
    api.run(tmp_path / "recipe.yaml")
    dataset = PackedDataset(tmp_path / "out" / "shards")
    assert Collator(dataset)(dataset[0])["loss_weights"].unique().tolist() == [0, 0.5]


def test_a_dataset_weight_needs_a_name_and_a_number(kinds, tmp_path):
    for given, message in (
        ("plian=2", "did you mean 'plain'"),
        ("plain=0", "above 0"),
        ("2", "NAME"),
    ):
        with pytest.raises(SettingsError, match=message):
            pack(kinds["plain"], tmp_path, seq_len=64, loss_weight=given)


def test_the_answers_of_a_dialogue_stay_on_one_side_of_the_split(letters, tmp_path):
    records = [
        {"id": str(i), "messages": said(f"q{i}", "a", "r", "b", "s", "c")} for i in range(12)
    ]
    assert_verifies(samples := encoded(tmp_path, records, letters, split_answers=True))
    pack(samples, tmp_path / "shards", seq_len=128, validation=0.4)
    sides = [
        [d for p in PackedDataset(tmp_path / "shards", subset=s) for d in p.record.meta.documents]
        for s in ("train", "validation")
    ]
    assert {d.id for d in sides[0]}.isdisjoint(d.id for d in sides[1])
    assert sorted(d.answer for side in sides for d in side) == sorted([0, 1, 2] * 12)


def test_an_update_follows_a_new_weight_and_keeps_the_roles(letters, tmp_path):
    records = [*RECORDS["good"], *RECORDS["bad"]]
    encoded(tmp_path, records, letters)
    records[0] = records[0] | {"loss_weight": 0.5}
    ingest(write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "samples", overwrite=True)
    manifest = encode(tmp_path / "samples", tmp_path / "encoded", model=letters, overwrite=True)
    assert manifest.roles == {"desirable": 1, "undesirable": 1}
    assert manifest.requires == ["dense-parts", "roles", "loss-weights"]


def answer_logprob(own, messages):
    """Of the last answer with its end marker, by the processor and the model alone."""
    inputs, start = process(own, messages), process(own, messages[:-1], prompt=True)["input_ids"]
    ids, start = inputs["input_ids"][0, :-1], start.shape[1]
    logits = own.model(**inputs).logits[0, start - 1 : -2]
    return -cross_entropy(logits, ids[start:], reduction="sum"), len(ids) - start


@pytest.fixture(scope="module")
def paired(standin, tmp_path_factory):
    """Shards of one pack, and each side's conversation."""
    folder, records, sides = tmp_path_factory.mktemp("paired"), [], {}
    image = ("image", write_image(folder / "a.png", 60, 90))
    for name, asked in (("seen", [image, "What?"]), ("text", "2+2?")):
        good, bad = (chat(asked, answer)["messages"] for answer in ("Four.", "It may be five."))
        records.append({"id": name, "chosen": good, "rejected": bad})
        sides[name] = good, bad
    samples = encoded(folder, records, standin("qwen2_5_vl").path)
    assert pack(samples, folder / "shards", seq_len=176, align=4).packs == 1
    return folder / "shards", sides


@pytest.mark.parametrize("options", [{"dummy_media": True}, {"trainer": "padded"}])
@torch.no_grad()
def test_log_probabilities_are_those_of_each_conversation_alone(options, paired, standin):
    own, dataset = standin("qwen2_5_vl"), PackedDataset(paired[0])
    batch = Collator(dataset, per_document=True, **options)(dataset[0])
    found, documents = document_logprobs(own.model(**batch).logits, batch), batch["documents"]
    assert len(documents.chosen) == 2
    for pair in zip(documents.chosen, documents.rejected, strict=True):
        for number, messages in zip(pair, paired[1][documents.ids[pair[0]]], strict=True):
            expected, targets = answer_logprob(own, messages)
            assert found[number].item() == pytest.approx(expected.item(), rel=1e-5)
            assert documents.targets[number] == targets


@pytest.mark.long
def test_a_split_gives_the_loss_and_the_gradients_of_the_whole_row(paired, tmp_path):
    jobs = [
        {"name": split, "ranks": 2, "function": "preference_step"}
        | {"arguments": {"shards": str(paired[0]), "split": split}}
        for split in ("zigzag", "contiguous")
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    results = dict(
        map(json.loads, python("-m", "tests.support.ranks", tmp_path / "jobs.json").splitlines())
    )
    assert len(results) == 2
    for found in results.values():
        assert found["loss"] < 1e-5
        assert found["gradient"] < 1e-3


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("trainer", ["batch_loss", "transformers", "trl"])
def test_trainers_apply_the_weights(trainer, standin, tmp_path):
    from transformers import TrainingArguments

    from tests.support.trl_runs import PLAIN, PackedSFTTrainer, trl

    own, image = standin("qwen2_5_vl"), ("image", write_image(tmp_path / "a.png", 60, 90))
    records = [chat([image, "What?"], "A blur.", loss_weight=0.3), chat("2+2?", "It is four.")]
    pack(encoded(tmp_path, records, own.path), tmp_path / "shards", seq_len=128)
    alone = SimpleNamespace(**vars(own) | {"model": deepcopy(own.model)})
    (first, one), (second, two) = (answer_logprob(alone, r["messages"]) for r in records)
    (loss := -(0.3 * first + second) / (one + two)).backward()
    dataset, model = PackedDataset(tmp_path / "shards"), deepcopy(own.model)
    if trainer == "batch_loss":
        batch = Collator(dataset)(dataset[0])
        (ours := batch_loss(model(**batch).logits, batch)).backward()
        step = ours.item(), gradients(model)
    elif trainer == "trl":
        config = trl.SFTConfig(str(tmp_path), **PLAIN)
        given = {"train_dataset": dataset, "processing_class": deepcopy(own.processor)}
        step = one_step(PackedSFTTrainer(model, config, **given))
    else:
        args = TrainingArguments(str(tmp_path), **ONE_STEP)
        step = one_step(mmprep.PackedTrainer(model, args, train_dataset=dataset))
    found = errors(*step[:2], (loss.item(), gradients(alone.model)))
    assert found["loss"] < 1e-5
    assert found["gradient"] < 1e-3


def test_prompts_have_the_processors_ids_and_their_ground_truth(standin, tmp_path):
    own, image = standin("qwen2_5_vl"), str(write_image(tmp_path / "a.png", 60, 90))
    records = [
        {"id": "verl", "prompt": said("<image>How many?"), "images": [image], "level": 2}
        | {"reward_model": {"ground_truth": "3"}},
        {"id": "easy", "problem": "2+2?", "answer": 4},
        {"id": "long", "problem": "Why? " * 99, "answer": "So."},
    ]
    ingest(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "samples", format="prompt")
    encode(tmp_path / "samples", tmp_path / "encoded", model=own.path, targets="none")
    pack(f"{tmp_path / 'encoded'}:2", tmp_path / "shards", seq_len=64, overlong="proportional")
    assert "a prompt is never cut" in rejects(tmp_path / "shards")[0]["message"]
    dataset = PackedDataset(tmp_path / "shards")
    asked = {"verl": [("image", image), "How many?"], "easy": "2+2?"}
    (batch,) = prompt_batches(dataset)
    assert dict(zip(batch.ids, batch.ground_truths, strict=True)) == {"verl": "3", "easy": 4}
    for row, name in enumerate(batch.ids):
        expected = process(own, chat(asked[name])["messages"], prompt=True)
        length = batch.lengths[row]
        assert batch.inputs["attention_mask"][row].sum() == length
        assert (
            batch.inputs["input_ids"][row, -length:].tolist() == expected["input_ids"][0].tolist()
        )
        if name == "verl":
            torch.testing.assert_close(batch.inputs["pixel_values"], expected["pixel_values"])
            assert batch.extras[row]["level"] == 2
    (repeated,) = prompt_batches(dataset, once=False)
    assert sorted(repeated.ids) == ["easy", "easy", "verl", "verl"]
