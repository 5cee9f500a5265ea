"""What other readers stream gives the batches that `PackedDataset` gives."""

import runpy
import shutil
from itertools import islice

import pytest
import torch
import webdataset
from torch.utils.data import default_convert

from mmprep import Collator, PackedDataset, PackReader
from mmprep.errors import RunError, SettingsError
from tests.support.media import write_image
from tests.support.pipeline import chat, encoded, pack, read_stored
from tests.support.processes import EXAMPLES


def raw(folder):
    return list(webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False))


def assert_batches_of(folder, samples, manifest=None):
    dataset = PackedDataset(folder)
    by_ids = {}
    for batch in map(Collator(dataset), dataset):
        by_ids[batch["input_ids"].numpy().tobytes()] = batch
    batches = list(map(Collator(manifest or folder), samples))
    assert any("pixel_values" in batch for batch in batches)
    for batch in batches:
        expected = by_ids[batch["input_ids"].numpy().tobytes()]
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_raw_and_decoded_samples_need_only_the_manifest(mixed_shards, tmp_path):
    manifest, decoded = (
        shutil.copy(mixed_shards / "manifest.json", tmp_path),
        read_stored(mixed_shards),
    )
    samples = [*raw(mixed_shards), *decoded, *map(default_convert, decoded)]
    assert_batches_of(mixed_shards, samples, manifest)
    collate = Collator(manifest)
    assert collate.count(decoded) == collate.manifest.targets
    assert collate(decoded[:2])["input_ids"].shape == (1, 256)


@pytest.mark.long
@pytest.mark.parametrize("reader", ["webdataset", "wids", "energon"])
def test_the_pipelines_of_the_example(reader, mixed_shards):
    stream = runpy.run_path(str(EXAMPLES / "streams.py"))[f"with_{reader}"](mixed_shards)
    assert_batches_of(mixed_shards, islice(stream, 20))


@pytest.mark.long
def test_compact_media_is_decoded(standin, tmp_path):
    image = write_image(tmp_path / "a.jpg", 200, 160)
    records = [chat([("image", image), "What?"], "This.", score=1e-7, note="é\n")]
    samples = encoded(tmp_path, records, standin("qwen2_5_vl").path, store="compact")
    pack(samples, tmp_path / "shards", seq_len=128)
    streamed = read_stored(tmp_path / "shards")
    assert streamed[0]["meta.json"]["media"][0]["encoding"] == "original"
    assert_batches_of(tmp_path / "shards", streamed)


def test_a_sample_that_is_not_whole_or_of_other_shards_is_refused(mixed_shards, shards):
    collate = Collator(mixed_shards)
    sample = next(sample for sample in read_stored(mixed_shards) if sample["meta.json"]["media"])
    media = next(name for name in sample if name.startswith("media-"))
    with pytest.raises(SettingsError, match=f"lacks {media}, which its meta.json lists.*link"):
        collate({name: value for name, value in sample.items() if name != media})
    with pytest.raises(SettingsError, match=r"has no meta\.json"):
        collate({"input_ids.npy": sample["input_ids.npy"]})
    with pytest.raises(
        RunError, match=f"{media} of WebDataset sample {sample['__key__']} .* fails"
    ):
        collate(sample | {media: 255 - sample[media]})
    with pytest.raises(RunError, match=r"meta\.json of WebDataset sample"):
        collate(sample | {"meta.json": sample["meta.json"] | {"media": []}})
    with pytest.raises(SettingsError, match="is not one of the packs"):
        collate(raw(shards)[0])
    with pytest.raises(SettingsError, match="is not one of the packs"):
        collate(sample | {"__key__": f"{int(sample['__key__']) + 1:09d}"})


def test_each_reading_of_a_pack_has_draws_of_its_own(mixed_shards):
    read, sample = PackReader(mixed_shards), raw(mixed_shards)[0]
    assert read(sample).draw != read(sample).draw
