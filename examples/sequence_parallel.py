"""Train with each row split over all processes.

    torchrun --nproc-per-node 2 examples/sequence_parallel.py SHARDS --split zigzag

Zigzag over W processes needs shards packed with `--align 2W`. `--split contiguous` is Ulysses, and
needs no alignment.
"""

import argparse
import os
from itertools import islice

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText

from mmprep import Collator, PackedDataset, SplitModel


def main() -> None:
    parser = argparse.ArgumentParser(description="Sequence-parallel training on mmprep's shards.")
    parser.add_argument("shards")
    parser.add_argument("--split", default="zigzag")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    rank, size = dist.get_rank(), dist.get_world_size()

    # One data-parallel rank: all processes read the same packs.
    dataset = PackedDataset(arguments.shards, seed=0)
    collate = Collator(dataset, device=device, split=arguments.split, sp_size=size, sp_rank=rank)
    name = dataset.manifest.model.name
    stock = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model = DistributedDataParallel(SplitModel(stock, loss_chunks=8).to(device).train())
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)

    loader = DataLoader(dataset, batch_size=None, pin_memory=device != "cpu")
    for step, pack in enumerate(islice(loader, arguments.steps), 1):
        with torch.autocast("cuda", torch.bfloat16, enabled=device != "cpu"):
            loss = model(**collate(pack)).loss
        (loss * size).backward()  # DDP averages gradients, and these terms are to be summed.
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    del model  # Freed last, DDP would end the gloo group with the GIL held, which can hang.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
