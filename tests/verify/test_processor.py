"""`verify --against-processor`."""

import shutil
from functools import cache

import pytest

from mmprep import api
from mmprep.verify.processor import parity
from tests.support.checkpoints import SIGLIP, byte_tokenizer
from tests.support.media import write_image, write_sound
from tests.support.pipeline import chat, encoded, pack
from tests.support.tampering import faults, manifest_of, named, rewritten

SHARD = "shard-000000.tar"


@pytest.fixture(scope="module", autouse=True)
def load_each_checkpoint_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parity, "ReferenceProcessor", cache(parity.ReferenceProcessor))
        yield


def test_text_images_and_video_agree_and_each_kind_of_difference_is_named(mixed, tmp_path):
    assert faults(mixed, against_processor=5)[1].startswith("compared 5 of 5 drawn")
    pack(f"{mixed}:2", tmp_path, seq_len=128, layout="rows", validation=0.2)
    assert faults(tmp_path, against_processor=99)[1:] == [
        "compared 18 of 18 drawn document(s) with the processor: 0 differ"
    ]
    with rewritten(tmp_path, SHARD) as records:
        for record in records.values():
            kinds = [item["kind"] for item in record["meta.json"]["media"]]
            if not kinds:
                record["input_ids.npy"][3] += 1
            elif kinds == ["video"]:
                record["media-00000-pixels.npy"][-1, 0, 0, 0] ^= 1
            else:
                record["meta.json"]["media"][0]["ref"] += "0"  # No matter to the model.
    assert len(faults(tmp_path)) == 1  # It is consistent: only the processor can tell.
    found = faults(tmp_path, against_processor=99)
    assert named(found, f"{SHARD}, key ", "input_ids differ from the processor's at token 3")
    assert named(found, f"{SHARD}, key ", "pixel_values_videos: the values differ")
    assert not named(found, "pixel_values:")
    assert named(found, "error: ", "differs from the processor")


def test_tensors_are_made_as_the_shards_own_manifest_says(mixed, tmp_path):
    pack(mixed, tmp_path, seq_len=128)
    with manifest_of(tmp_path) as manifest:
        for model in (manifest["model"], manifest["sources"][0]["model"]):
            model["media"]["image"]["normalisation"]["mean"][0] += 0.01
    assert named(faults(tmp_path, against_processor=9), "pixel_values: the values differ")


def test_cut_documents_and_lost_folders_are_said_not_to_be_compared(mixed, tmp_path):
    cuts = pack(mixed, tmp_path / "cut", seq_len=60, overlong="proportional").cuts.samples
    found = faults(tmp_path / "cut", against_processor=99)
    assert named(found, f"{cuts} not compared, such as id ", "--overlong has cut it")
    assert named(found, ": 0 differ")

    moved = shutil.copytree(mixed, tmp_path / "far" / "encoded")
    assert named(faults(moved, against_processor=2), "error", "compared 0 of 2", "--input DIR")
    found = faults(moved, against_processor=2, inputs=[str(mixed.parent / "samples")])
    assert named(found, "compared 2 of 2")


def test_pairs_captions_and_budgets_of_a_tiled_family_in_the_compact_store(standin, tmp_path):
    image = write_image(tmp_path / "a.jpg", 200, 90)
    records = [
        chat([("image", image), "Which?"], chosen="This.", rejected="That."),
        {"image": image, "caption": "A blur."},
        chat("Say <|im_end|>", "No."),
        chat([("image", image)], "Less.", max_tiles=1),
    ]
    settings = {"max_tiles": 2, "system": "Be brief.", "store": "compact"}
    folder = encoded(tmp_path, records, standin("internvl").path, **settings)
    found = faults(folder, against_processor=9)
    assert found[1] == "compared 3 of 5 drawn document(s) with the processor: 0 differ"
    assert named(found, "1 by media alone", "data.jsonl:2: a caption")
    assert named(found, "1 not compared", "data.jsonl:3: it has no media, and a control token")
    assert named(found, "1 not compared", "data.jsonl:4: the record has its own max_tiles")
    with rewritten(folder, "part-000000.bin") as stored:
        (item,) = stored["000000-000000"]["meta.json"]["media"]
        item["recipe"]["outputs"]["pixels"]["shape"][0] += 1
    assert named(faults(folder), "key 000000-000000", "placeholders, but its tensors give")


def test_precomputed_log_probabilities_are_traced_through_their_encoded_folder(standin, tmp_path):
    image = write_image(tmp_path / "a.png", 90, 60)
    records = [chat([("image", image), "Which?"], chosen="This.", rejected="That.")]
    folder = encoded(tmp_path, records, standin("qwen2_5_vl").path, system="Be brief.")
    api.precompute(folder, tmp_path / "scored", reference_logprobs=True, quiet=True)
    pack(tmp_path / "scored", tmp_path / "shards", seq_len=256)
    for name in ("scored", "shards"):
        assert named(faults(tmp_path / name, against_processor=2), "compared 2 of 2", "0 differ")
    moved = shutil.move(folder, tmp_path / "shards" / "away")
    assert named(faults(tmp_path / "scored", against_processor=2), "output of encode", "--input")
    assert named(faults(tmp_path / "scored", against_processor=2, inputs=[str(moved)]), "0 differ")


def test_sound_is_compared_and_its_placeholders_are_counted(standin, tmp_path):
    sound = write_sound(tmp_path / "a.wav", 1.3, rate=22050)
    folder = encoded(tmp_path, [chat([("audio", sound), "?"], "!")], standin("flamingo").path)
    assert named(faults(folder, against_processor=1), "compared 1 of 1", "0 differ")
    write_sound(sound, 1.3, rate=22050, seed=1)
    assert named(faults(folder, against_processor=1), "input_features: the values differ")
    with rewritten(folder, "part-000000.bin") as records:
        (record,) = records.values()
        record["meta.json"]["media"][0]["window_frames"] = [30]
        record["media-00000-mel.npy"] = record["media-00000-mel.npy"][:, :33]
    assert named(faults(folder), "has 32 placeholders, but its tensors give 7 features")


def test_a_composed_model_with_sentinels_is_whole_but_never_reported_as_compared(tmp_path):
    records = [chat([("image", write_image(tmp_path / "a.png")), "?"], "!")]
    settings = {"vision_tower": [SIGLIP], "tile_tokens": 10, "template": "v1"}
    folder = encoded(tmp_path, records, byte_tokenizer(tmp_path / "tokenizer"), **settings)
    (verdict,) = faults(folder, against_processor=1)
    assert named([verdict], "error: ", "is whole", "compared 0 of 1", "a composed model has no")
    with rewritten(folder, "part-000000.bin") as records:
        (record,) = records.values()
        record["media-00000-pixels.npy"] = record["media-00000-pixels.npy"].repeat(2, axis=0)
    assert named(faults(folder), "has 10 placeholders, but its tensors give 20 features")
