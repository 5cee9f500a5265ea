"""Real gloo process groups. They are started once, and do the work of all these tests."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mmprep import Collator, PackedDataset, api
from tests.support import tiny
from tests.support.attention import LAYERS
from tests.support.checkpoints import BUILDERS
from tests.support.flash import FLASH
from tests.support.media import write_image, write_sound, write_video
from tests.support.pipeline import chat, encoded, pack, read_stored
from tests.support.processes import python

pytestmark = pytest.mark.slow

RING_FLASH = find_spec("ring_flash_attn")
SPLITS = [
    *(
        (ranks, split, 1)
        for ranks in (2, 4)
        for split in ("ring", "zigzag", "contiguous", "llama3")
    ),
    (4, "ring", 2),
    (4, "zigzag", 2),
]
VARIANTS = {
    "sample": {"mean": "sample"},
    "sharded": {"fsdp": True},
    "lean": {"lean": True, "mean": "sample", "split": "contiguous"},
    "own attention": {"own": True},
    "loaded with flash": {"name": FLASH},
}
FAMILIES = {
    "smolvlm2": ("image video", {"max_tiles": 1, "max_frames": 2}),
    "qwen3_vl": ("image video", {"max_frames": 4}),
    "internvl": ("image video", {"max_tiles": 2, "max_frames": 2}),
    "llava": ("image", {}),
    "onevision": ("image video", {}),
    "flamingo": ("audio", {}),
    "glm4v": ("image", {}),
}
"""Beside Qwen2.5-VL: the kinds of media, and budgets that keep them small."""
PRECOMPUTED = ("qwen3_vl", "flamingo")
long = pytest.mark.long
"""Four ranks, the other families and the examples."""
SPLIT_CASES = [pytest.param(*split, marks=[long] * (split[0] == 4)) for split in SPLITS]


def family_cases(suffix=""):
    return [pytest.param(f + suffix, marks=[long] * (f not in PRECOMPUTED)) for f in FAMILIES]


def packs_by_media(shards):
    """A pack of text alone, the one with most images, and one with video."""
    kinds = [[item.kind for item in pack.record.meta.media] for pack in PackedDataset(shards)]
    return (
        kinds.index([]),
        kinds.index(max(kinds, key=lambda k: k.count("image"))),
        next(number for number, own in enumerate(kinds) if "video" in own),
    )


def family_shards(standin, folder):
    """Two packs: one of text, and one of a document with two items and one with each kind."""
    folder.mkdir()
    kinds, budgets = FAMILIES[standin.name]
    files = {
        "image": lambda i: write_image(folder / f"{i}.png", 64 + 20 * i, seed=i),
        "video": lambda i: write_video(folder / f"{i}.mp4", frames=8),
        "audio": lambda i: write_sound(folder / f"{i}.wav", 1 + i / 2, seed=i),
    }
    first, *others = kinds.split()
    items = [(kind, files[kind](i)) for i, kind in enumerate([first] * 3 + others)]
    twice = ([items[0], "What?"], "This.", [items[1], "And?"], "That.")
    records = [chat(*twice), chat([*items[2:], "What?"], "These.")]
    if standin.name == "flamingo":  # Its processor takes one sound for a conversation.
        records = [chat([item, "What?"], "This.") for item in items]
    media = encoded(folder, records, standin.path, **budgets)
    length = sum(len(row["labels.npy"]) + -len(row["labels.npy"]) % 4 for row in read_stored(media))
    text = encoded(folder / "text", [chat("Hi", "word " * 9)], standin.path, **budgets)
    assert pack([media, text], folder / "shards", seq_len=length, align=4).packs == 2
    return str(folder / "shards")


@pytest.fixture(scope="module")
def results(mixed_shards, standin, tmp_path_factory, request):
    ours = (item for item in request.session.items if item.path == request.path)
    every = any(item.get_closest_marker("long") for item in ours)
    folder, shards, jobs = tmp_path_factory.mktemp("ranks"), str(mixed_shards), []
    text, image, video = numbers = packs_by_media(shards)

    def add(name, ranks, function, /, **arguments):
        if every or (ranks == 2 and function != "example"):
            jobs.append(
                {"name": name, "ranks": ranks, "function": function, "arguments": arguments}
            )

    for ranks, split, ulysses in SPLITS:
        options = {"numbers": numbers, "split": split, "ulysses": ulysses}
        add(f"{ranks} {split} {ulysses}", ranks, "split_step", shards=shards, **options)
        options = {"split": split, "ulysses": ulysses}
        add(f"{ranks} {split} {ulysses} layers", ranks, "attention_errors", **options)
        if RING_FLASH and split != "contiguous":
            options["site"] = str(Path(RING_FLASH.origin).parents[1])
            add(f"{ranks} {split} {ulysses} kernels", ranks, "ring_flash_errors", **options)
    for name, options in VARIANTS.items():
        add(
            name,
            2,
            "split_step",
            shards=shards,
            **{"numbers": [image], "split": "zigzag"} | options,
        )
    lean = {"numbers": numbers, "split": "zigzag", "lean": True}
    add("sharded and lean", 2, "split_step", shards=shards, fsdp=True, **lean)
    for family in FAMILIES if every else PRECOMPUTED:
        if family in BUILDERS:
            checkpoint = standin(family)
        else:
            tiny.build(family, path := folder / f"{family}-model")
            checkpoint = SimpleNamespace(name=family, path=str(path))
        own = family_shards(checkpoint, folder / family)
        add(family, 2, "split_step", shards=own, numbers=[0, 1], split="zigzag")
        add(f"{family} ddp", 2, "data_parallel_step", shards=own, steps=[[0, 1]], wrapper="ddp")
    for family in PRECOMPUTED:
        stored, own = folder / family / "features", folder / family / "stored"
        api.precompute(
            folder / family / "encoded",
            stored,
            features=True,
            dtype="float32",
            quiet=True,
            engine="in-process",
        )
        pack(
            stored, own, seq_len=PackedDataset(folder / family / "shards").manifest.seq_len, align=4
        )
        add(f"{family} stored", 2, "split_step", shards=str(own), numbers=[0], split="zigzag")
    for wrapper in ("ddp", "fsdp"):
        steps = [[text, image, video, text], [text] * 4]
        add(wrapper, 4, "data_parallel_step", shards=shards, steps=steps, wrapper=wrapper)
    add("groups", 4, "errors_in_groups")
    for function in ("misuse", "unsplit_afterwards"):
        add(function, 2, function, shards=shards)
    for script, flags in (("sequence_parallel.py", ["--steps", "2"]), ("fsdp.py", [])):
        add(script, 2, "example", script=script, arguments=[shards, *flags])
    (folder / "jobs.json").write_text(json.dumps(sorted(jobs, key=lambda job: job["ranks"])))
    lines = python("-m", "tests.support.ranks", folder / "jobs.json").splitlines()
    return dict(json.loads(line) for line in lines if line.startswith('["'))


def assert_equal(steps):
    assert steps
    for step in steps:
        assert step["loss"] < 1e-5
        assert step["gradient"] < 1e-4


@pytest.mark.parametrize(("ranks", "split", "ulysses"), SPLIT_CASES)
def test_a_split_gives_the_unsplit_loss_and_gradients(ranks, split, ulysses, results):
    steps = results[f"{ranks} {split} {ulysses}"]
    assert_equal(steps)
    met = {fact for step in steps for fact in step["met"]}
    assert met >= {"no media", "an item across ranks", *["no targets"] * (ranks == 4)}


@pytest.mark.parametrize(
    "name", [*VARIANTS, "sharded and lean", *family_cases(), *(f"{f} stored" for f in PRECOMPUTED)]
)
def test_so_do_other_settings_and_families(name, results):
    assert_equal(results[name])


@pytest.mark.parametrize(("ranks", "split", "ulysses"), SPLIT_CASES)
def test_every_kind_of_layer_attends_as_under_a_dense_mask(ranks, split, ulysses, results):
    errors = results[f"{ranks} {split} {ulysses} layers"]
    assert errors.pop("bfloat16") < 0.03
    assert errors == pytest.approx(dict.fromkeys(LAYERS.keys() - {"bfloat16"}, 0), abs=1e-10)


@long
def test_a_group_need_not_be_all_ranks(results):
    assert max(results["groups"]) < 1e-10


@pytest.mark.skipif(not RING_FLASH, reason="`make attention` installs it")
@pytest.mark.parametrize(("ranks", "split", "ulysses"), [s for s in SPLITS if s[1] != "contiguous"])
@long
def test_so_does_ring_flash_attention_over_a_kernel_for_the_cpu(ranks, split, ulysses, results):
    assert results[f"{ranks} {split} {ulysses} kernels"] < 2e-3


def test_the_model_still_runs_unsplit_afterwards(results):
    assert results["unsplit_afterwards"] == [0, 0, 0]


@pytest.mark.parametrize(
    "wrapper", [*(pytest.param(w, marks=long) for w in ("ddp", "fsdp")), *family_cases(" ddp")]
)
def test_packs_of_any_media_share_a_step_and_dummies_add_nothing(wrapper, results):
    assert_equal(results[wrapper])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("rank", "this is rank 0 of 2 in the group, but the collator has sp_rank=1"),
        ("packs", "have different packs"),
        ("key", "has lost its split_row"),
        ("kernel", "cannot be used: they take float16 or bfloat16"),
        ("dropout", "has no dropout"),
        ("bypass", "does not take its attention from"),
    ],
)
def test_what_would_train_wrongly_is_refused(mistake, message, results):
    assert message in results["misuse"][mistake]


@torch.no_grad()
@pytest.mark.parametrize(("script", "packs"), [("sequence_parallel.py", 1), ("fsdp.py", 2)])
@long
def test_the_examples_start_from_the_unsplit_loss(script, packs, results, mixed_shards, standin):
    dataset = PackedDataset(mixed_shards)
    batch = Collator(dataset)([dataset[number] for number in range(packs)])
    first, *rest = map(float, re.findall(r"loss (\S+)", results[script]))
    assert first == pytest.approx(standin("qwen2_5_vl").model(**batch).loss.item(), abs=2e-4)
    assert rest
