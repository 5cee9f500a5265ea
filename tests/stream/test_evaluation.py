"""One source, each sample once, and the transform of media."""

import random
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from transformers import TrainingArguments

from mmprep import Collator, PackedDataset, PackedTrainer, batch_loss, prompt_batches
from mmprep.errors import SettingsError
from mmprep.pack.mixture import Input
from tests.support.drawn import page, write_encoded
from tests.support.media import write_image, write_sound
from tests.support.pipeline import chat, encoded, pack
from tests.support.reference import process

JITTER = v2.ColorJitter(0.5, 0.5)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Each word's id is unique within a source, and tells its page."""
    root = tmp_path_factory.mktemp("mixture")
    a = write_encoded(root / "a", [page(3 + i % 7) for i in range(30)])
    pairs = [
        page(4, group=f"g{i // 2}", role=("chosen", "rejected")[i % 2], record=i // 2)
        for i in range(20)
    ]
    b = write_encoded(root / "b", pairs)
    pack(
        [f"{a}:2.5", f"{b}:3"],
        root / "out",
        seq_len=32,
        validation=0.3,
        shard_mb=0.03,
        mix_roles=True,
    )
    return root / "out"


def trained(dataset):
    found = Counter()
    for own in dataset:
        labels = own.tokens("labels").split(own.tokens("padded_seqlens").tolist())
        for document, row in zip(own.record.meta.documents, labels, strict=True):
            found[document.source[0], document.id] += bool((row != -100).any())
    return +found


@pytest.mark.parametrize("ranks", [1, 3, 40])
def test_each_sample_counts_once_over_subsets_sources_and_ranks(ranks, mixture):
    found = Counter()
    for subset in ("train", "validation"):
        views = [
            PackedDataset(mixture, subset=subset, once=True, rank=rank, world_size=ranks)
            for rank in range(ranks)
        ]
        whole = sum(map(trained, views), Counter())
        for name in "ab":
            own = [view.by_source()[name] for view in views]
            assert len({len(view) for view in own}) == 1
            assert sum(map(trained, own), Counter()) == {k: 1 for k in whole if k[0] == name}
        asked = [
            key
            for view in views
            for batch in prompt_batches(view)
            for key in zip(batch.sources, batch.ids, strict=True)
        ]
        assert sorted(asked) == sorted(k for k in whole if k[0] == "a" or int(k[1]) % 2 == 0)
        found += whole
    assert found == {(name, str(i)): 1 for name, n in (("a", 30), ("b", 20)) for i in range(n)}


def test_a_source_keeps_its_repeats_unless_asked_and_has_a_state_of_its_own(mixture):
    dataset = PackedDataset(mixture, source="b")
    assert set(trained(dataset).values()) == {3}
    with pytest.raises(SettingsError, match="other shards"):
        PackedDataset(mixture).load_state_dict(dataset.state_dict(steps=1))
    with pytest.raises(SettingsError, match="no source 'c'; choose from a, b"):
        PackedDataset(mixture, source="c")


@pytest.mark.parametrize("total", [None, torch.tensor(0)])
def test_a_pack_that_fills_the_last_step_has_no_loss(total, mixture):
    dataset = PackedDataset(mixture, once=True, rank=98, world_size=99)
    batch = Collator(dataset, mean="sample", per_document=True)(dataset[0])
    assert batch_loss(torch.zeros(1, 32, 2), batch, total) == 0


@pytest.mark.slow
def test_trainer_gives_each_sources_loss_and_transforms_only_in_training(mixed, standin, tmp_path):
    own = standin("qwen2_5_vl")
    image = write_image(tmp_path / "x.png", 60, 60)
    sets = {
        "seen": [chat([("image", image), "What?"], "A picture."), chat("So?", "So it is, then.")],
        "read": [chat("Two and two?", "4")],
    }
    held = [Input.open(str(encoded(tmp_path / n, sets[n], own.path)), held_out=True) for n in sets]
    pack([mixed, *held], tmp_path / "out", seq_len=128)
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "learning_rate": 0}
    steps = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    args, calls = TrainingArguments(str(tmp_path), **quiet, **steps, **sizes), set()

    def blank(pixels):
        calls.add((trainer.state.global_step, trainer.model.training))
        return pixels.zero_()

    train, held_out = (PackedDataset(tmp_path / "out", subset=s) for s in ("train", "validation"))
    data = {"train_dataset": train, "eval_dataset": held_out.by_source()}
    trainer = PackedTrainer(deepcopy(own.model), args, **data, media_transform=blank)
    trainer.train()
    assert calls == {(0, True), (1, True)}
    logged = {key: value for entry in trainer.state.log_history for key, value in entry.items()}
    for name, records in sets.items():
        losses = []
        for record in records:
            inputs = process(own, record["messages"])
            start = process(own, record["messages"][:1], prompt=True)["input_ids"].shape[1]
            logits, ids = own.model(**inputs).logits[0], inputs["input_ids"][0]
            losses += torch.nn.functional.cross_entropy(
                logits[start - 1 : -2], ids[start:-1], reduction="none"
            ).tolist()
        assert logged[f"eval_{name}_loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    with pytest.raises(SettingsError, match="does not fit this model"):
        PackedTrainer(deepcopy(standin("qwen2_vl").model), args, **data)


def test_draws_follow_the_seed_the_epoch_and_the_item_alone(mixed, tmp_path):
    pack(f"{mixed}:2", tmp_path, seq_len=128, align=4)

    def draws(dataset, **options):
        seen = []

        def watch(pixels):
            assert (pixels.dtype, pixels.shape[1]) == (torch.uint8, 3)
            seen.append((torch.rand(()).item(), random.random(), np.random.rand()))
            return pixels

        list(map(Collator(dataset, media_transform=watch, **options), dataset))
        return seen

    dataset, before = PackedDataset(tmp_path), (torch.get_rng_state(), random.getstate())
    first = draws(dataset)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert len(set(np.ravel(first))) == 3 * len(first) > 60, "repeats too have their own"
    ranks = [draws(dataset, split="zigzag", sp_size=2, sp_rank=rank) for rank in range(2)]
    assert sorted(ranks[0] + ranks[1]) == sorted(first)
    (resumed := PackedDataset(tmp_path, seed=9)).load_state_dict(dataset.state_dict(steps=5))
    assert (rest := draws(resumed)) == first[-len(rest) :] != first
    dataset.set_epoch(1)
    assert not set(first) & {*draws(dataset), *draws(PackedDataset(tmp_path, seed=1))}


def test_pixels_change_before_normalising_and_must_keep_their_shape(mixed_shards):
    dataset = PackedDataset(mixed_shards)
    packs = list(dataset)
    plain = Collator(dataset)(packs)
    jittered = Collator(dataset, media_transform={"image": JITTER})(packs)
    assert not torch.equal(jittered["pixel_values"], plain["pixel_values"])
    assert torch.equal(jittered["pixel_values_videos"], plain["pixel_values_videos"])
    inverted = Collator(dataset, media_transform=lambda pixels: pixels.bitwise_not_())(packs)
    rule = dataset.manifest.model.media["image"].normalisation
    sums = (inverted["pixel_values"] + plain["pixel_values"]).unflatten(1, (3, -1))
    expected = (1 - 2 * torch.tensor(rule.mean)) / torch.tensor(rule.std)
    torch.testing.assert_close(sums, expected[:, None].expand_as(sums))
    assert torch.equal(Collator(dataset)(packs)["pixel_values"], plain["pixel_values"])
    for wrong in (v2.Resize((28, 28)), v2.ToDtype(torch.float32, scale=True), lambda _: None):
        with pytest.raises(SettingsError, match="keep its shape"):
            Collator(dataset, media_transform=wrong)(packs)
    with pytest.raises(SettingsError, match="did you mean 'image'"):
        Collator(dataset, media_transform={"images": JITTER})


def test_a_mask_on_sound_leaves_the_padding(standin, tmp_path):
    records = [chat([("audio", write_sound(tmp_path / "a.wav", 0.5)), "What?"], "A tone.")]
    pack(encoded(tmp_path, records, standin("flamingo").path), tmp_path / "out", seq_len=128)
    dataset = PackedDataset(tmp_path / "out")
    plain = Collator(dataset)(dataset[0])
    masked = Collator(dataset, media_transform=lambda mel: mel.fill_(7))(dataset[0])
    expected = plain["input_features"].masked_fill(plain["input_features_mask"][:, None] == 1, 7)
    assert torch.equal(masked["input_features"], expected)
