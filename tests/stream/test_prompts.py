"""Prompts for `generate()`, and `check`, against each family's processor and model."""

from contextlib import nullcontext
from copy import deepcopy
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

from mmprep import PackedDataset, SplitModel, prompt_batches
from mmprep.errors import SettingsError
from mmprep.stream.check import check_model
from tests.support.checkpoints import BUILDERS, SIGLIP, SMOLLM
from tests.support.media import write_image, write_sound, write_video
from tests.support.pipeline import chat, encoded, pack
from tests.support.reference import process

ONE_TILE = {
    "idefics3": {"size": {"longest_edge": 512}},
    "smolvlm2": {"size": {"longest_edge": 512}},
}
GREEDY = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
LOGITS = {**GREEDY, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def packed(standin, tmp_path_factory):
    @cache
    def make(name):
        folder, media = tmp_path_factory.mktemp(name), [[], []]
        if name in ("flamingo", "qwen2_audio"):
            media = [[("audio", write_sound(folder / f"{n}.wav", n / 4))] for n in (1, 2)]
        elif name != "text":
            media = [[("image", write_image(folder / f"{n}.png", 60, 50 * n))] for n in (1, 2)]
        if name in ("qwen2_5_vl", "qwen3_vl", "internvl"):
            media[1] = [("video", write_video(folder / "clip.mp4", frames=8))]
        # A digit leaves the space before it a token of its own, and a newline joins the header's.
        records = [
            chat([*media[0], "How many?"], "4", id="0", accepted=["four"]),
            chat("A longer question, without media?", "\nNo.", id="1"),
            chat("Ready?", "Yes.", [*media[1], "And this?"], "Red and green.", id="2"),
        ]
        budget = {"max_tiles": 1} if name in ONE_TILE else {}
        samples = encoded(folder, records, standin(name).path, **budget)
        pack(f"{samples}:2", folder / "shards", seq_len=512)
        return PackedDataset(folder / "shards"), records

    return make


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_a_batch_generates_what_the_processors_prompts_do_alone(name, standin, packed):
    own, (dataset, records) = standin(name), packed(name)
    dataset.check(own.model)
    (batch,) = prompt_batches(dataset)
    assert sorted(batch.ids) == ["0", "1", "2"]
    assert batch.extras[batch.ids.index("0")] == {"accepted": ["four"]}
    output = own.model.generate(**batch.inputs, **LOGITS)
    for row, key in enumerate(batch.ids):
        *question, answer = records[int(key)]["messages"]
        alone = process(own, question, prompt=True, **ONE_TILE.get(name, {}))
        if "input_features" in alone:
            alone["input_features"] = alone["input_features"].half().float()
        (expected,), ids = alone["input_ids"].tolist(), batch.inputs["input_ids"][row].tolist()
        padding = len(ids) - len(expected)
        assert ids[padding:] == expected
        assert batch.inputs["attention_mask"][row].tolist() == [0] * padding + [1] * len(expected)
        single = own.model.generate(**alone, **LOGITS)
        assert torch.equal(batch.generated(output.sequences)[row], single.sequences[0, -2:])
        # A tiny model's likeliest token hardly depends on its media.
        torch.testing.assert_close(output.logits[1][row], single.logits[1][0], atol=1e-4, rtol=0)
        text = own.tokenizer.decode(batch.answers[row])
        assert text.strip() == answer["content"][0]["text"].strip()


def test_every_answer_can_be_asked_for_without_the_media_that_follows_it(standin, packed):
    own, (dataset, records) = standin("idefics3"), packed("idefics3")
    batches = list(prompt_batches(dataset, 1, answers="all"))
    assert sorted(key for batch in batches for key in batch.ids) == ["0", "1", "2", "2"]
    first = next(batch for batch in batches if batch.ids == ["2"])
    alone = process(own, records[2]["messages"][:1], prompt=True)
    assert first.inputs.keys() == {"input_ids", "attention_mask"}
    assert torch.equal(first.inputs["input_ids"], alone["input_ids"])
    (batch,) = prompt_batches(dataset)
    assert batch.inputs["pixel_values"].shape == (3, 1, 3, 512, 512)
    assert len(own.model.generate(**batch.inputs, **GREEDY, num_beams=2)) == 3


def test_an_answer_that_opens_a_conversation_is_asked_with_the_templates_opening(standin, tmp_path):
    turns = [("assistant", "Hello."), ("user", "Hi."), ("assistant", "Bye.")]
    record = {"messages": [{"role": role, "content": text} for role, text in turns]}
    pack(encoded(tmp_path, [record], standin("text").quick), tmp_path / "out", seq_len=256)
    (batch,) = prompt_batches(PackedDataset(tmp_path / "out"), answers="all")
    first, last = (
        ids[mask == 1].tolist() for ids, mask in zip(*batch.inputs.values(), strict=True)
    )
    assert first + batch.answers[0] == last[: len(first + batch.answers[0])]


def test_one_of_several_images_is_refused_where_a_lone_one_is_tiled(standin, tmp_path):
    image = ("image", write_image(tmp_path / "a.png", 60, 60))
    record = chat([image, "What?"], "Red.", [image, "And this?"], "Too.", id="both")
    pack(encoded(tmp_path, [record], standin("onevision").quick), tmp_path / "out", seq_len=256)
    dataset = PackedDataset(tmp_path / "out")
    assert next(prompt_batches(dataset)).ids == ["both"]
    with pytest.raises(SettingsError, match="'both' has one of its images"):
        list(prompt_batches(dataset, answers="all"))


def test_gemma_may_lack_a_row_for_its_last_token(packed):
    info = packed("text")[0].manifest.model
    for kind, lacking in (("gemma3_text", 1), ("gemma3_text", 2), ("llama", 1)):
        model = torch.nn.Embedding(info.vocab_size - lacking, 1)
        model.config = AutoConfig.for_model(kind)
        fits = (kind, lacking) == ("gemma3_text", 1)
        with nullcontext() if fits else pytest.raises(SettingsError, match="embeddings for a"):
            check_model("shards", replace(info, model_type=kind), model)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("qwen2_5_vl", "video_token_id", 7, "video placeholder's id"),
        ("qwen2_5_vl", "vision_config.patch_size", 16, "patch size is 14 in the shards and 16"),
        ("qwen2_5_vl", "vision_config.tokens_per_second", 4, "tokens_per_second"),
        ("qwen3_vl", "vision_config.spatial_merge_size", 4, "merge size"),
        ("idefics3", "scale_factor", 4, "each image tile is 64 in the shards and 16"),
        ("internvl", "vision_config.image_size", [112, 112], "tile size"),
        ("llava", "vision_feature_select_strategy", "full", "16 in the shards and 17"),
        ("onevision", "vision_config.patch_size", 10, "each video tile"),
        ("flamingo", "audio_config.num_mel_bins", 80, "mel bands"),
        ("qwen2_audio", "audio_token_index", 7, "audio placeholder's id"),
    ],
)
def test_another_geometry_is_refused(name, key, value, message, standin, packed):
    model, (*inner, key) = deepcopy(standin(name).model), key.split(".")
    setattr(getattr(model.config, *inner) if inner else model.config, key, value)
    with pytest.raises(SettingsError, match=message):
        packed(name)[0].check(model)


def test_families_and_vocabularies_are_told_apart_through_wrappers(standin, packed):
    dataset = packed("qwen2_5_vl")[0]

    def wrapped(name, rows=None):
        model = deepcopy(standin(name).model)
        model.resize_token_embeddings(rows, mean_resizing=False)
        tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
        return torch.nn.DataParallel(torch.compile(SplitModel(tuned), backend="eager"))

    dataset.check(wrapped("qwen2_5_vl", 49_280))
    with pytest.raises(SettingsError, match="of type 'qwen2_vl', not 'qwen2_5_vl'"):
        dataset.check(wrapped("qwen2_vl"))
    for rows in (49_152, 65_536):
        with pytest.raises(SettingsError, match=f"{rows:,} embeddings for a vocabulary of 49,156"):
            dataset.check(wrapped("qwen2_5_vl", rows))
    with pytest.raises(SettingsError, match="not 'llama'"):
        packed("text")[0].check(standin("qwen2_5_vl").model)


def test_a_composed_model_needs_only_rows_for_its_added_tokens(standin, tmp_path):
    settings = {"vision_tower": SIGLIP, "placeholders": "tokens"}
    pack(encoded(tmp_path, [chat("q", "a")], SMOLLM, **settings), tmp_path / "out", seq_len=64)
    dataset, decoder = PackedDataset(tmp_path / "out"), deepcopy(standin("text").model)
    model = torch.nn.ModuleList([deepcopy(standin("llava").model.model.vision_tower), decoder])
    size = dataset.manifest.model.vocab_size
    with pytest.raises(
        SettingsError, match=rf"<image>; call model.resize_token_embeddings\({size}"
    ):
        dataset.check(model)
    decoder.resize_token_embeddings(size, mean_resizing=False)
    dataset.check(model)
