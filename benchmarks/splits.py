"""`python -m benchmarks.splits`: the memory of one training step on each rank, for each split.

A small random Llama gets one long document, on the CPU. A figure is how far the largest rank's
resident memory rises during the step, as a share of that for the unsplit step with all logits.
"""

import os
import resource
import sys
import tempfile

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from mmprep import SplitModel, batch_loss
from mmprep.stream.parallel.splits import Split, SplitRow

TOKENS = 8192
CONFIG = LlamaConfig(
    vocab_size=8192,
    hidden_size=256,
    intermediate_size=1024,
    num_hidden_layers=4,
    num_attention_heads=4,
)


def step(model: SplitModel, split: Split, tokens: int) -> None:
    index = torch.from_numpy(split.token_index([tokens])[split.rank])[None]
    targets = {"shift_labels": index, "loss_weights": torch.ones(index.shape)}
    targets["num_items_in_batch"] = tokens
    row = SplitRow(split, (tokens,), torch.tensor(0))
    inputs = {"input_ids": index, "position_ids": index, "use_cache": False}
    output = model(**inputs, **targets, split_row=row, media_routes={})
    (output.loss if model.loss_chunks else batch_loss(output.logits, targets)).backward()


def on_rank(rank: int, size: int, name: str, chunks: int | None, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
    model, split = SplitModel(LlamaForCausalLM(CONFIG), loss_chunks=chunks), Split(name, size, rank)
    step(model, split, 64)  # The gradients and the libraries are there from now on.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step(model, split, TOKENS)
    rise = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    dist.all_reduce(rise, dist.ReduceOp.MAX)
    if rank == 0:
        torch.save(rise, f"{folder}/rise")
    dist.destroy_process_group()


def rise(size: int, name: str, chunks: int | None) -> int:
    with tempfile.TemporaryDirectory() as folder:
        arguments = size, name, chunks, folder
        torch.multiprocessing.start_processes(on_rank, arguments, size, start_method="fork")
        return int(torch.load(f"{folder}/rise"))


def main() -> None:
    # Freed tensors must go back to the system, which glibc decides when a process starts.
    wanted = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if not wanted.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)
    whole = rise(1, "contiguous", None)
    print(
        f"unsplit: {whole >> 10} MiB; with loss_chunks=16 {rise(1, 'contiguous', 16) / whole:.2f}"
    )
    for name in ("ring", "zigzag", "contiguous", "llama3"):
        shares = [rise(size, name, chunks) / whole for chunks in (None, 16) for size in (2, 4)]
        line = "{}: {:.2f} on 2 ranks, {:.2f} on 4; with loss_chunks=16 {:.2f} and {:.2f}"
        print(line.format(name, *shares), flush=True)


if __name__ == "__main__":
    main()
