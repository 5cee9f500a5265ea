"""Collate the packs that webdataset, wids and Megatron-Energon stream.

python examples/streams.py SHARDS
"""

import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import webdataset
import wids
from megatron import energon
from torch.utils.data import DataLoader

from mmprep import Collator, PackReader


def with_webdataset(folder: Path) -> Iterable:
    """Without end, from shards that a command fetches. The workers check and decode the packs."""
    urls = [f"pipe:cat '{shard}'" for shard in sorted(folder.glob("*.tar"))]
    read = PackReader(folder / "manifest.json")
    stream = webdataset.WebDataset(urls, resampled=True, shardshuffle=False).shuffle(8)
    return DataLoader(stream.map(read), batch_size=None, num_workers=1)


def with_wids(folder: Path) -> Iterable:
    # Without `localname`, wids would first copy each shard into a cache.
    dataset = wids.ShardListDataset(str(folder / "wids-meta.json"), localname=lambda url: url)
    return DataLoader(dataset, batch_size=None, sampler=wids.ChunkedSampler(dataset, shuffle=True))


@energon.edataclass
class Members(energon.Sample):
    members: dict


@energon.stateless
def cook(row: dict) -> Members:
    return Members(**energon.basic_sample_keys(row), members=dict(row))


class WholeSamples(energon.DefaultTaskEncoder):
    cookers = (energon.Cooker(cook),)


def with_energon(folder: Path) -> Iterable:
    dataset = energon.get_train_dataset(
        folder,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=0),
        batch_size=None,
        shuffle_buffer_size=8,
        max_samples_per_sequence=None,
        task_encoder=WholeSamples(),
    )
    return (sample.members for sample in energon.get_loader(dataset))


def main(folder: Path) -> None:
    collate = Collator(folder / "manifest.json")
    for stream in (with_webdataset, with_wids, with_energon):
        for sample in islice(stream(folder), 2):
            batch = collate(sample)
            targets = int((batch["labels"] != -100).sum())
            print(f"{stream.__name__}: {targets} targets in {', '.join(batch)}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
