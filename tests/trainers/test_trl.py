"""On packs, TRL's trainers get the loss and the gradients that they get on padded records."""

import runpy

import pytest
import torch

from mmprep import PackedDataset
from mmprep.errors import SettingsError
from mmprep.pack.mixture import Input
from tests.support import tiny
from tests.support.pipeline import encoded, pack
from tests.support.post_training import completions, one_step, pairs
from tests.support.processes import EXAMPLES, torchrun
from tests.support.ranks import errors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]
long = pytest.mark.long


@pytest.fixture(scope="module")
def trainer_for():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        from tests.support.trl_runs import trainer_for

        yield trainer_for


@pytest.fixture(scope="module")
def prepared(standin, tmp_path_factory):
    """Call it with a maker of records: the model, the records and their shards."""
    made = {}

    def make(records_of):
        if records_of not in made:
            folder, path = tmp_path_factory.mktemp("trl"), standin("qwen2_5_vl").path
            records = records_of(folder)
            samples = encoded(folder, records, path, targets="with-newline")
            seq_len = 100 if records_of is completions else 160
            assert pack(samples, folder / "shards", seq_len=seq_len).packs > 1
            made[records_of] = path, records, folder / "shards"
        return made[records_of]

    return make


def assert_same_step(ours, theirs, metrics=()):
    (loss, grads, logged), (*expected, their_log) = one_step(ours), one_step(theirs)
    found = errors(loss, grads, expected)
    assert found["loss"] < 1e-5
    assert found["gradient"] < 1e-3
    assert max(grad.abs().max() for grad in grads) > 0
    for name in ("num_tokens", *metrics):
        assert logged[name] == pytest.approx(their_log[name], rel=1e-4, abs=1e-5), name


@long
@pytest.mark.parametrize(
    "settings",
    [{}, {"loss_type": "dft"}, {"label_smoothing_factor": 0.1}, {"gradient_checkpointing": True}],
)
def test_sft_equals_trls_own(settings, prepared, trainer_for, tmp_path):
    path, records, shards = prepared(completions)
    assert_same_step(*(trainer_for(path, data, tmp_path, **settings) for data in (shards, records)))


def test_dpo_over_packs_with_unequal_numbers_of_pairs_equals_trls_own(
    prepared, trainer_for, tmp_path
):
    path, records, shards = prepared(pairs)
    assert len({len(pack.record.meta.documents) for pack in PackedDataset(shards)}) > 1
    assert_same_step(*(trainer_for(path, data, tmp_path, True) for data in (shards, records)))


@long
@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": ["ipo"]},
        {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]},
        {"loss_type": ["aot"], "ld_alpha": 0.5},
        {"use_weighting": True, "f_divergence_type": "js_divergence"},
        {"gradient_checkpointing": True, "lora": True},
    ],
)
def test_dpo_keeps_trls_other_losses_and_its_metrics(settings, prepared, trainer_for, tmp_path):
    from peft import LoraConfig

    path, records, shards = prepared(pairs)
    settings, together = dict(settings), len(PackedDataset(shards))
    lora = settings.pop("lora", False)

    def trainer(data, **batch):
        config = LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)
        return trainer_for(path, data, tmp_path, True, config if lora else None, **settings | batch)

    ours = trainer(shards, per_device_train_batch_size=together, gradient_accumulation_steps=1)
    metrics = "entropy", "logps/chosen", "logits/rejected", "rewards/margins", "rewards/accuracies"
    assert_same_step(ours, trainer(records), metrics)


@long
def test_dpo_on_two_ranks_with_a_filled_step_equals_trls_own(prepared, trainer_for, tmp_path):
    path, records, shards = prepared(pairs)
    assert len(PackedDataset(shards)) % 2
    torchrun(2, "-m", "tests.support.trl_runs", path, shards, tmp_path)
    loss, grads, evaluated = torch.load(tmp_path / "found.pt")
    *expected, _ = one_step(trainer_for(path, records, tmp_path, True))
    found = errors(loss, grads, expected)
    assert found["loss"] < 1e-5
    assert found["gradient"] < 1e-3
    assert evaluated == pytest.approx(expected[0], rel=1e-5)


@long
def test_evaluation_is_the_mean_over_all_targets(prepared, trainer_for, tmp_path):
    path, records, shards = prepared(completions)
    ours = trainer_for(path, shards, tmp_path, per_device_eval_batch_size=2)
    expected, *_ = one_step(trainer_for(path, records, tmp_path))
    assert ours.evaluate(PackedDataset(shards))["eval_loss"] == pytest.approx(expected, rel=1e-5)


@long
def test_what_would_train_otherwise_than_asked_is_refused(prepared, trainer_for, tmp_path):
    path, _, plain = prepared(completions)
    paired = prepared(pairs)[2]
    with pytest.raises(SettingsError, match="PackedDPOTrainer"):
        trainer_for(path, paired, tmp_path).train()
    with pytest.raises(SettingsError, match="is no preference pair"):
        trainer_for(path, plain, tmp_path, True).train()
    with pytest.raises(SettingsError, match="max_length has no effect on shards"):
        trainer_for(path, plain, tmp_path, max_length=64)
    with pytest.raises(SettingsError, match="precompute_ref_log_probs has no effect"):
        trainer_for(path, paired, tmp_path, True, precompute_ref_log_probs=True)
    with pytest.raises(ValueError, match="eval_dataset"):
        trainer_for(path, plain, tmp_path, eval_strategy="epoch")


@long
@pytest.mark.parametrize(("script", "records_of"), [("dpo.py", pairs), ("trl_sft.py", completions)])
def test_the_examples_learn_and_resume_with_trls_defaults(
    script, records_of, prepared, trainer_for, tmp_path
):
    """Those are bfloat16 and gradient checkpointing."""
    samples, shards = prepared(records_of)[2].with_name("encoded"), tmp_path / "shards"
    held_out = Input.open(str(samples), name="again", held_out=True)
    pack([samples, held_out], shards, seq_len=160, overlap="keep")
    main = runpy.run_path(str(EXAMPLES / script))["main"]
    flags = "--use_cpu --report_to none --learning_rate 0.01 --lr_scheduler_type constant"
    given = [str(shards), "--output_dir", str(tmp_path / "run"), *flags.split()]
    first = main(*given, "--max_steps", "1")
    resume = "--resume_from_checkpoint", str(tmp_path / "run" / "checkpoint-1")
    second = main(*given, "--max_steps", "6", *resume)
    before, after = (
        next(value for name, value in t.state.log_history[-1].items() if name.endswith("_loss"))
        for t in (first, second)
    )
    assert after < before - 0.01


@long
@pytest.mark.parametrize("model_type", ["gemma3", "lfm2_vl", "idefics3"])
@pytest.mark.parametrize("records_of", [completions, pairs])
@pytest.mark.filterwarnings("ignore:.*needs padded rows")
def test_masked_padded_and_tiled_batches_equal_trls_own(
    model_type, records_of, trainer_for, tmp_path
):
    tiny.build(model_type, path := tmp_path / "model")
    records = [record for record in records_of(tmp_path) if len(record["images"]) == 1]
    samples = encoded(tmp_path, records, str(path), targets="with-newline")
    pack(samples, shards := tmp_path / "shards", seq_len=2048)
    sides = (trainer_for(path, data, tmp_path, records_of is pairs) for data in (shards, records))
    assert_same_step(*sides)
