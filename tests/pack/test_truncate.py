"""`--overlong`. A cut conversation must equal the shorter conversation, encoded."""

from functools import cache
from itertools import groupby

import numpy as np
import pytest
import torch

from mmprep.errors import RunError
from mmprep.models import load
from mmprep.pack.truncate import allowances
from tests.support.drawn import BOS, CLOSE, EOS, IMAGE, OPEN, documents, page, write_encoded
from tests.support.media import write_image
from tests.support.pipeline import chat, encoded, pack, read_stored, rejects

TOKENS = ("input_ids", "labels", "mrope_position_ids")


# Prompt, answer and room, then the prompt and answer that stay. The template and the image take 34
# tokens of the prompt, and the end marker 2 of the answer.
PROPORTIONS = [
    (100, 20, 64, 44, 20),
    (40, 100, 90, 40, 50),
    (100, 60, 64, 40, 24),
    (50, 200, 60, 35, 25),  # NeMo would give the prompt 12, and lose the image.
]


def say(count):
    return "word" + " word" * (count - 1)


@pytest.fixture(scope="module")
def encode(standin, tmp_path_factory):
    """Call it with a record's name, for an encoded folder of that record alone."""
    folder = tmp_path_factory.mktemp("cuts")
    image = "image", write_image(folder / "a.png", 112, 84)  # Twelve tokens between two markers.
    turns = [[image, "One?"], say(5), "Two?", say(9), [image, "Three?"], say(4)]
    records = {
        "three": chat(*turns),
        "two": chat(*turns[:4]),
        "images": chat([image, say(8)], say(6), [say(9), image], say(12)),
        "pair": pair(say(80), chosen="yes " * 60, rejected="no no"),
        "late pair": pair("q", "a", "q", chosen=say(90), rejected=say(91)),
    }
    (turn,) = chat([say(15), image, say(30), image, say(8)])["messages"]
    records["page"] = {"messages": [turn | {"role": "document"}]}
    for case in PROPORTIONS:
        for prompt, answer in (case[:2], case[3:]):
            records[f"{prompt} {answer}"] = chat([say(prompt - 34), image], say(answer - 2))
    path = standin("qwen2_5_vl").path
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load, "load_model", cache(load.load_model))
        yield lambda name: encoded(folder / name, [records[name]], path)


def pair(*turns, chosen, rejected):
    ends = {"chosen": chosen, "rejected": rejected}
    return chat(*turns, **{k: [{"role": "assistant", "content": v}] for k, v in ends.items()})


def packed(source, **settings):
    folder = source.parent / "-".join(map(str, settings.values()))
    return pack(source, folder, **settings), list(documents(read_stored(folder)))


def assert_same(found, expected):
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        for name in TOKENS:
            assert a[name].tolist() == b[name].tolist(), name
        assert a["turns"] == b["turns"]
        for x, y in zip(a["media"], b["media"], strict=True):
            assert (x["spans"], x["block"]) == (y["spans"], y["block"])
            assert np.array_equal(x["pixels"], y["pixels"])


def test_allowances_are_nemos():
    assert allowances(100, 20, 64) == (44, 20)
    assert allowances(20, 100, 64) == (20, 44)
    assert allowances(100, 60, 64) == (40, 24)
    assert allowances(10, 5, 1) == (0, 1)


def test_trailing_exchanges_go_whole_and_are_counted(encode):
    source = encode("three")
    (whole,) = packed(source, seq_len=256)[1]
    expected = packed(encode("two"), seq_len=256)[1]
    length = len(expected[0]["labels"])
    for limits in (
        {"seq_len": length},
        {"seq_len": len(whole["labels"]) - 1},
        {"seq_len": 256, "media_per_pack": 1},
        {"seq_len": 256, "patches_per_pack": 95},
    ):
        manifest, found = packed(source, overlong="exchanges", **limits)
        assert_same(found, expected)
        cuts = manifest.cuts
        assert (cuts.samples, cuts.pieces, cuts.targets, cuts.media_items) == (1, 1, 5, 1)
        assert (manifest.tokens, cuts.tokens) == (length, len(whole["labels"]) - length)
        assert manifest.targets == 16
    with pytest.raises(RunError, match="its first exchange alone is too much"):
        packed(source, overlong="exchanges", seq_len=30)


@pytest.mark.parametrize("case", PROPORTIONS)
def test_a_proportional_cut_shortens_only_text(case, encode):
    prompt, answer, room, *kept = case
    expected = packed(encode(f"{kept[0]} {kept[1]}"), seq_len=room)[1]
    manifest, found = packed(encode(f"{prompt} {answer}"), seq_len=room, overlong="proportional")
    assert_same(found, expected)
    assert (manifest.tokens, manifest.cuts.tokens) == (room, prompt + answer - room)


def test_a_proportional_cut_leaves_whole_turns_at_every_length(encode, standin):
    source = encode("images")
    tokenizer, answers = standin("qwen2_5_vl").tokenizer, set()
    with pytest.raises(RunError, match="leave no room for text"):
        packed(source, seq_len=37, overlong="proportional")
    for seq_len in range(38, 100):
        (document,) = packed(source, seq_len=seq_len, overlong="proportional")[1]
        text = tokenizer.decode(document["input_ids"].tolist())
        runs = [
            list(run)
            for target, run in groupby(document["labels"].tolist(), (-100).__ne__)
            if target
        ]
        assert all(tokenizer.decode(run).endswith("word<|im_end|>") for run in runs)
        assert text.count("<|im_start|>") == text.count("<|im_end|>\n") == 1 + 2 * len(runs)
        block = f"<|vision_start|>{'<|image_pad|>' * 12}<|vision_end|>"
        assert text.count(block) == len(document["media"]) == len(runs)
        answers.add(len(runs))
    assert answers == {1, 2}


def test_a_pair_keeps_one_prompt_and_must_still_differ(encode):
    source = encode("pair")
    manifest, (chosen, rejected) = packed(source, seq_len=120, overlong="proportional")
    prompt = np.flatnonzero(chosen["labels"] != -100)[0]
    assert np.flatnonzero(rejected["labels"] != -100)[0] == prompt < 60
    assert np.array_equal(chosen["input_ids"][:prompt], rejected["input_ids"][:prompt])
    assert (manifest.cuts.samples, manifest.cuts.pieces, manifest.counts.kept) == (1, 2, 1)

    source = encode("late pair")
    with pytest.raises(RunError, match="would no longer differ"):
        packed(source, seq_len=100, overlong="proportional")
    with pytest.raises(RunError, match="no target would be left"):
        packed(source, seq_len=100, overlong="exchanges")
    with pytest.raises(RunError, match="it is a conversation"):
        packed(source, seq_len=100, overlong="split")


@pytest.mark.parametrize("seed", range(6))
def test_a_split_page_keeps_its_order_its_media_and_every_target_once(seed, tmp_path):
    random, pages = np.random.default_rng(seed), []
    for number in range(8):
        parts = []
        for i in range(random.integers(1, 6)):
            parts += [(f"{number}-{i}", int(random.integers(1, 14))), int(random.integers(1, 40))]
        pages.append(page(*parts[number % 2 :], bos=seed % 2 == 1))
    source = write_encoded(tmp_path / "in", pages)
    wholes = {d["id"]: d for d in packed(source, seq_len=512)[1]}
    budget = {"media_per_pack": 1} if seed > 3 else {}
    manifest, pieces = packed(source, seq_len=24, align=1 + seed % 3, overlong="split", **budget)

    assert (manifest.cuts.targets, manifest.cuts.tokens, manifest.cuts.media_items) == (0, 0, 0)
    assert manifest.counts.emitted == 8 < len(pieces)
    assert manifest.tokens == sum(len(piece["labels"]) for piece in pieces)
    for name, whole in wholes.items():
        own = [piece for piece in pieces if piece["id"] == name]
        trained = [label for piece in own for label in piece["labels"] if label != -100]
        assert sorted(trained) == sorted(label for label in whole["labels"] if label != -100)
        assert trained.count(EOS) == 1
        tensors = [item["pixels"].tobytes() for piece in own for item in piece["media"]]
        assert sorted(tensors) == sorted(item["pixels"].tobytes() for item in whole["media"])
        for piece in own:
            ids = piece["input_ids"]
            assert piece["labels"][0] == -100
            assert (ids[0] == BOS) == (seed % 2 == 1)
            assert ids[seed % 2 :].tobytes() in whole["input_ids"].tobytes()
            assert (ids == OPEN).sum() == (ids == CLOSE).sum() == len(piece["media"])
            for item in piece["media"]:
                _, start, length = item["block"]
                block = [OPEN, *[IMAGE] * len(item["pixels"]), CLOSE]
                assert ids[start : start + length].tolist() == block


def test_the_pieces_of_an_encoded_page_have_the_models_own_positions(encode, standin):
    source, model = encode("page"), standin("qwen2_5_vl").model
    whole, _ = packed(source, seq_len=128)
    manifest, pieces = packed(source, seq_len=32, overlong="split")
    assert (manifest.targets, len(pieces)) == (whole.targets, 3)
    for piece in pieces:
        ids = torch.tensor(piece["input_ids"])[None].long()
        grids = torch.tensor([item["grid"] for item in piece["media"]]) if piece["media"] else None
        types = (ids == model.config.image_token_id).long()
        positions, _ = model.model.get_rope_index(
            ids, mm_token_type_ids=types, image_grid_thw=grids
        )
        assert positions[:, 0].tolist() == piece["mrope_position_ids"].tolist()


def test_onevision_is_not_left_with_one_of_several_images(standin, tmp_path):
    image = "image", write_image(tmp_path / "a.png")
    record = chat([image, "One?"], "Yes.", [image, "Two?"], "Yes.")
    source = encoded(tmp_path, [record], standin("onevision").path)
    with pytest.raises(RunError, match="one image would be left"):
        packed(source, seq_len=512, media_per_pack=1, overlong="exchanges")


def test_media_that_fits_no_row_is_a_reject_and_one_without_text_is_a_counted_loss(tmp_path):
    pages = [page(5, ("a", 30), 5), page(("b", 12), ("c", 12), 5)]
    manifest, _ = packed(write_encoded(tmp_path / "in", pages), seq_len=20, overlong="split")
    assert "one of its media items alone" in rejects(tmp_path / "20-split")[0]["message"]
    assert (manifest.cuts.media_items, manifest.cuts.tokens, manifest.cuts.targets) == (1, 14, 0)


def test_a_proportional_cut_of_a_page_drops_media_whole_and_keeps_the_end_marker(tmp_path):
    source = write_encoded(tmp_path / "in", [page(10, ("a", 12), 5)])
    manifest, (document,) = packed(source, seq_len=20, overlong="proportional")
    assert document["input_ids"].tolist() == [*range(10_000, 10_010), EOS]
    assert (document["media"], manifest.cuts.media_items) == ([], 1)
