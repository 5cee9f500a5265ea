"""`precompute`: training on what it stores equals training with the frozen models themselves."""

import copy
import re
import shutil
from collections import Counter

import pytest
import torch
import transformers

from mmprep import Collator, PackedDataset, SplitModel, api, document_logprobs, prompt_batches
from mmprep.errors import SettingsError
from mmprep.jobs.options import RunOptions
from mmprep.jobs.progress import Progress
from mmprep.jobs.run import plan_stage, run_share, run_stage
from mmprep.precompute.checkpoint import weights_version
from mmprep.precompute.encoders import Encoders
from mmprep.precompute.settings import PrecomputeSettings
from mmprep.precompute.stage import PrecomputeStage
from mmprep.verify.command import verify
from tests.support.media import write_image
from tests.support.pipeline import ROOT, chat, command, encode, encoded, ingest, pack, write_jsonl
from tests.support.post_training import disturbed, one_step, pairs

TYPES = ["qwen3_vl", "qwen2_audio"]
MORE_TYPES = ["qwen2_5_vl", "smolvlm", "llava", "llava_onevision", "internvl", "gemma3", "gemma4"]
MORE_TYPES += ["audioflamingo3", "qwen2_5_omni", "mistral3", "lfm2_vl", "paligemma"]


def precompute(folder, output, **settings):
    return api.precompute(folder, output, quiet=True, **settings)


def frozen(model):
    """A copy of which only the decoder and its head are trained."""
    model = copy.deepcopy(model).requires_grad_(False)
    model.get_decoder().requires_grad_(True)
    model.get_output_embeddings().requires_grad_(True)
    return model


def step(model, shards, **options):
    dataset = PackedDataset(shards)
    model.zero_grad()
    collate, losses = Collator(dataset, model=model, **options), []
    for one in dataset:
        losses.append(model(**collate(one)).loss)
        losses[-1].backward()
    grads = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return torch.stack(losses).detach(), torch.cat(grads)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model_type", TYPES + [pytest.param(name, marks=pytest.mark.long) for name in MORE_TYPES]
)
def test_features_give_the_loss_and_gradients_of_the_media(model_type, swept, tmp_path):
    sweep = swept(model_type)
    precompute(sweep.folder, tmp_path / "features", features=True, dtype="float32")
    for name, folder in (("before", sweep.folder), ("after", tmp_path / "features")):
        pack(folder, tmp_path / name, seq_len=sweep.seq_len, align=4, fair=False)
    assert verify(str(tmp_path / "features"), print) and verify(str(tmp_path / "after"), print)
    PackedDataset(tmp_path / "after").check(model := frozen(sweep.model), packed=False)
    expected = step(model, tmp_path / "before")
    for options in ({}, {"dummy_media": True}):
        for ours, theirs in zip(step(model, tmp_path / "after", **options), expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.abs().max())


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_a_split_takes_sound_beside_the_features_of_pictures(swept, tmp_path, monkeypatch):
    """As for a model whose sound fails the trial."""
    sweep, layouts, losses = swept("qwen2_5_omni"), Encoders.layouts, []
    monkeypatch.setattr(
        Encoders, "layouts", lambda self: {k: v for k, v in layouts(self).items() if k != "audio"}
    )
    precompute(sweep.folder, tmp_path / "features", features=True, dtype="float32")
    for name, folder in (("before", sweep.folder), ("after", tmp_path / "features")):
        pack(folder, tmp_path / name, seq_len=sweep.seq_len, fair=False)
        dataset, model = PackedDataset(tmp_path / name), SplitModel(sweep.model, loss_chunks=1)
        collate = Collator(dataset, split="contiguous")
        losses.append([model(**collate(one)).loss.item() for one in dataset])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@pytest.fixture(scope="module")
def stored(standin, tmp_path_factory):
    """Pairs with images: their records, and a folder with their shards before and after."""
    folder = tmp_path_factory.mktemp("stored")
    records = pairs(folder)
    samples = encoded(folder, records, standin("qwen2_5_vl").path, targets="with-newline")
    precompute(samples, folder / "precomputed", features=True, reference_logprobs=True)
    for name, source in (("before", samples), ("after", folder / "precomputed")):
        pack(source, folder / name, seq_len=160)
    return records, folder


def test_stored_log_probabilities_are_the_models_own(stored, standin):
    before, after = (PackedDataset(stored[1] / name) for name in ("before", "after"))
    for one, other in zip(before, after, strict=True):
        batch = Collator(before, per_document=True)(one)
        assert batch["documents"].reference_logprobs is None
        with torch.no_grad():
            inputs = {name: value for name, value in batch.items() if name != "documents"}
            expected = document_logprobs(standin("qwen2_5_vl").model(**inputs).logits, batch)
        found = Collator(after, per_document=True)(other)["documents"].reference_logprobs
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("changed", [False, True])
def test_a_reference_holds_few_logits_unless_its_model_changes_them(
    changed, stored, standin, tmp_path, monkeypatch
):
    def forbid_a_token(_, __, output):
        output.logits[..., 7] = -1e9

    model, rows = copy.deepcopy(standin("qwen2_5_vl").model), []
    model.lm_head.register_forward_hook(lambda _, __, out: rows.append(out[..., 0].numel()))
    if changed:
        model.register_forward_hook(forbid_a_token)
    monkeypatch.setattr("mmprep.precompute.parts.load_weights", lambda *_: model)
    monkeypatch.setattr("mmprep.precompute.reference._CHUNK_TARGETS", 16)
    precompute(stored[1] / "encoded", tmp_path / "out", reference_logprobs=True)
    assert (max(rows) > 16) == changed
    pack(tmp_path / "out", tmp_path / "shards", seq_len=160)
    dataset = PackedDataset(tmp_path / "shards")
    batch = Collator(dataset, per_document=True)(dataset[0])
    with torch.no_grad():
        logits = model(**{name: v for name, v in batch.items() if name != "documents"}).logits
    found = batch["documents"].reference_logprobs
    torch.testing.assert_close(found, document_logprobs(logits, batch), rtol=1e-5, atol=0)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_dpo_needs_no_second_model(stored, standin, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    from trl import DPOConfig

    from mmprep.trainers.trl import PackedDPOTrainer
    from tests.support.trl_runs import PLAIN

    own = standin("qwen2_5_vl")
    policy = frozen(own.model)
    policy.get_decoder().load_state_dict(disturbed(own.model).get_decoder().state_dict())

    def trainer(shards, **more):
        dataset = PackedDataset(stored[1] / shards)
        config = DPOConfig(str(tmp_path), **PLAIN, per_device_train_batch_size=len(dataset))
        tokenizer = transformers.AutoProcessor.from_pretrained(own.path)
        given = {"args": config, "train_dataset": dataset, "processing_class": tokenizer}
        return PackedDPOTrainer(copy.deepcopy(policy), **given, **more)

    ours, theirs = trainer("after"), trainer("before", ref_model=copy.deepcopy(own.model))
    assert ours.ref_model is None
    (loss, grads, _), (expected, their_grads, _) = one_step(ours), one_step(theirs)
    assert loss == pytest.approx(expected, rel=1e-4)
    assert abs(loss - 0.6931) > 1e-3
    torch.testing.assert_close(grads, their_grads, rtol=1e-2, atol=1e-5)


def test_a_pair_that_is_cut_keeps_no_value(stored, tmp_path):
    whole = {
        (d.id, d.role): length
        for one in PackedDataset(stored[1] / "after")
        for d, length in zip(one.record.meta.documents, one.tokens("seqlens"), strict=True)
    }
    longest = max(
        int(length + whole[name, "chosen"])
        for (name, role), length in whole.items()
        if role == "rejected"
    )
    manifest = pack(
        stored[1] / "precomputed", tmp_path, seq_len=longest - 2, overlong="proportional"
    )
    assert (bool(manifest.cuts.samples), bool(manifest.reference)) == (True, False)
    assert any("some samples were cut" in note for note in manifest.notes)
    for one in PackedDataset(tmp_path):
        for d, length in zip(one.record.meta.documents, one.tokens("seqlens"), strict=True):
            assert (d.reference_logprob is None) == bool(length < whole[d.id, d.role])


def test_what_stored_features_cannot_serve_is_refused(stored, standin, tmp_path):
    from peft import LoraConfig, get_peft_model

    dataset, model = PackedDataset(stored[1] / "after"), standin("qwen2_5_vl").model
    dataset.check(get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["q_proj"])))
    dataset.check(frozen(model).to(torch.bfloat16))
    del (bare := frozen(model)).model.visual
    dataset.check(bare)

    with pytest.raises(SettingsError, match=r"cannot be trained.*visual\..*lora"):
        dataset.check(get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["qkv"])))
    (other := frozen(model)).model.visual.merger.requires_grad_(True)
    with pytest.raises(SettingsError, match=r"cannot be trained.*merger"):
        dataset.check(other)
    list((other := frozen(model)).model.visual.merger.parameters())[-1][3] += 0.1
    with pytest.raises(SettingsError, match="other encoder or projector weights"):
        dataset.check(other)
    with pytest.raises(SettingsError, match="no pixels or sound for a media_transform"):
        Collator(dataset, per_document=True, media_transform=lambda pixels: pixels)
    with pytest.raises(SettingsError, match=r"precomputed features.*pack the samples that"):
        list(prompt_batches(dataset, batch_size=1))
    with pytest.raises(SettingsError, match="do not hold the features of one model"):
        pack([stored[1] / "encoded", stored[1] / "precomputed"], tmp_path, seq_len=160)
    with pytest.raises(SettingsError, match="holds features already"):
        precompute(stored[1] / "precomputed", tmp_path, features=True)
    other = shutil.copytree(stored[1] / "encoded", tmp_path / "other")
    with pytest.raises(SettingsError, match="is the output of `mmprep encode`"):
        precompute(stored[1] / "encoded", other, features=True, overwrite=True)
    with pytest.raises(SettingsError, match="for a composed model"):
        precompute(ROOT / "tests/fixtures/format-1/encoded", tmp_path, features=True)


def test_a_model_that_does_not_use_the_features_as_they_are_is_refused(
    stored, tmp_path, monkeypatch
):
    features = Encoders.features
    monkeypatch.setattr(Encoders, "features", lambda *a: [rows * 1.01 for rows in features(*a)])
    with pytest.raises(SettingsError, match="gives its decoder something else"):
        precompute(stored[1] / "encoded", tmp_path / "out", features=True)
    assert not (tmp_path / "out" / ".mmprep").exists()


def test_each_item_runs_once_in_a_job_array_and_in_updates(standin, tmp_path, monkeypatch):
    images = [write_image(tmp_path / f"{i}.jpg", 112, 56 * (1 + i % 2), seed=i) for i in range(4)]
    seen, features = Counter(), Encoders.features

    def counted(self, items):
        seen.update(item.meta.ref for item in items if item.meta.ref)
        return features(self, items)

    def prepared(question):
        records = [chat([("image", image), question], "That.") for image in images]
        files = [write_jsonl(tmp_path / f"{n}.jsonl", records[n:]) for n in range(3)]
        ingest(files, tmp_path / "samples", overwrite=True)
        settings = {"model": standin("qwen2_5_vl").path, "store": "compact", "overwrite": True}
        encode(tmp_path / "samples", tmp_path / "encoded", **settings)
        seen.clear()
        stage = PrecomputeStage(str(tmp_path / "encoded"), PrecomputeSettings(features=True))
        return stage, str(tmp_path / "out")

    class Listener(Progress):
        def advise(self, lines):
            said.extend(lines)

    monkeypatch.setattr(Encoders, "features", counted)
    job, said = prepared("What?"), []
    assert plan_stage(*job, progress=Listener()) == 3
    for share in range(2):
        run_share(*job, (share, 2))
    manifest = run_stage(*job)
    assert (manifest.counts.kept, list(seen.values())) == (9, [1] * 4)
    size = sum(
        file.size
        for file in manifest.parts + manifest.indexes
        if file.name.endswith((".tar", ".bin"))
    )
    assert float(said[0].split()[5]) * 1000 == pytest.approx(size, rel=0.25)
    assert "of a step with LoRA" in said[1]

    write_image(images[3], 112, 56, seed=9)
    run_stage(*prepared("And now?"), RunOptions(overwrite=True))
    assert list(seen.values()) == [1]
    assert verify(job[1], print)


def test_it_is_a_step_of_a_recipe(stored, standin, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"output: out\nmodel: {standin('qwen2_5_vl').path}\nseq_len: 160\nfeatures: true\n"
        f"reference_logprobs: true\nengine: in-process\ndatasets:\n  pairs:\n"
        f"    files: {stored[1] / 'data.jsonl'}\n"
    )
    forecast = api.dry_run(recipe)
    assert [step.stage for step in forecast.steps] == ["ingest", "encode", "precompute", "pack"]
    assert "of a DPO step with LoRA" in str(forecast)
    manifest = api.run(recipe, quiet=True)
    assert manifest.model.features and manifest.reference
    assert forecast.steps[-1].size == pytest.approx(manifest.parts[0].size, rel=0.35)
    assert {step.action for step in api.dry_run(recipe).steps} == {"keep"}
    assert api.export(tmp_path / "out/datasets/pairs/precomputed", tmp_path / "processor") == []


@pytest.mark.long
def test_the_command_with_workers_and_its_report(stored, tmp_path):
    flags = "--features", "--reference-logprobs", "--workers", 2
    result = command("precompute", stored[1] / "encoded", "-o", tmp_path / "out", *flags)
    assert (result.returncode, "precompute" in result.stderr) == (0, True), result.stderr
    assert command("inspect", tmp_path / "out", "--html", tmp_path / "page.html").returncode == 0
    assert "The first features" in (tmp_path / "page.html").read_text()


def test_a_checkpoint_of_the_hub_is_known_by_its_commit():
    name, commit = weights_version("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert re.fullmatch(r"[0-9a-f]{40}", commit), name
