"""What the tests of process groups run: `python -m tests.support.ranks JOBS.json`.

Ranks are forked after the imports, which so are paid for once. Each job is a function of this
file; what it returns on rank 0 is printed as a line of JSON.
"""

import json
import os
import runpy
import sys
from contextlib import nullcontext, redirect_stdout
from datetime import timedelta
from functools import cache
from io import StringIO
from itertools import groupby, pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.parallel import DistributedDataParallel

from mmprep import Collator, PackedDataset, SplitModel, batch_loss, document_logprobs
from mmprep.errors import SettingsError
from mmprep.stream.parallel import ring
from tests.support import flash
from tests.support.attention import attention_errors, errors_in_groups, ring_flash_errors  # noqa: F401
from tests.support.kernels import kernel
from tests.support.processes import EXAMPLES, free_port


def model_class(path):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(path).architectures[0])


def load(dataset, **options):
    path = dataset.manifest.model.name
    return model_class(path).from_pretrained(path, **options)


def sharded(model):
    return runpy.run_path(str(EXAMPLES / "fsdp.py"))["shard"](model, "cpu")


def gradients(model):
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    model.zero_grad()
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]


def unsplit(dataset, numbers, mean="token"):
    """Loss and gradients of the stock model on these packs as one row, in one process."""
    model = load(dataset)
    collate = Collator(dataset, model=model if dataset.manifest.model.features else None)
    batch = collate([dataset[n] for n in numbers])
    output = model(**batch)
    loss = output.loss
    if mean == "sample":
        edges = batch["cu_seq_lens_q"].tolist()
        losses = [
            cross_entropy(output.logits[0, a : b - 1], batch["labels"][0, a + 1 : b])
            for a, b in pairwise(edges)
        ]
        loss = torch.stack(losses).mean()
    loss.backward()
    return loss.item(), gradients(model)


def errors(loss, grads, expected):
    """Relative ones: of the loss, and the worst of any parameter's gradient."""
    floor = 1e-3 * max(grad.norm() for grad in expected[1])
    worst = max(
        (a - b).norm() / (b.norm() + floor) for a, b in zip(grads, expected[1], strict=True)
    )
    return {"loss": abs(loss / expected[0] - 1), "gradient": worst.item()}


@cache
def _reference(shards, number, mean):
    return unsplit(PackedDataset(shards), [number], mean)


def split_step(
    shards, numbers, split, ulysses=1, mean="token", fsdp=False, own=False, lean=False, name="sdpa"
):
    """With the user's `own` attention, or else the stock one of this `name`.

    `lean` is with gradient checkpointing and the chunked loss.
    """
    rank, size, dataset = dist.get_rank(), dist.get_world_size(), PackedDataset(shards)
    collate = Collator(
        dataset, split=split, sp_size=size, sp_rank=rank, ulysses_size=ulysses, mean=mean
    )
    transformers.AttentionInterface.register("kernel", kernel(split, ulysses))
    stock = load(dataset, **{"attn_implementation": {"text_config": "kernel"}} if own else {})
    if not own:
        stock.config.get_text_config()._attn_implementation = name
    if lean:
        stock.train().gradient_checkpointing_enable({"use_reentrant": False})
    if lean and fsdp:
        fully_shard(stock.lm_head)
    model = SplitModel(stock, loss_chunks=3 if lean else None)
    model, results = sharded(model) if fsdp else model, []
    for number in numbers:
        output = model(**(batch := collate(dataset[number])))
        loss = output.loss if lean else batch_loss(output.logits, batch)
        (loss * (size if fsdp else 1)).backward()
        grads = gradients(model)
        for tensor in (loss := loss.detach(), *([] if fsdp else grads)):
            dist.all_reduce(tensor)
        routes = batch["media_routes"].values()
        own = {
            "no targets": not batch["loss_weights"].any(),
            "no media": not any(len(route.send) or len(route.places) for route in routes),
            "an item across ranks": any(sum(map(bool, route.send_counts)) > 1 for route in routes),
        }
        dist.all_gather_object(everyone := [None] * size, own)
        if rank == 0:
            met = sorted({name for facts in everyone for name, true in facts.items() if true})
            results.append(
                {**errors(loss.item(), grads, _reference(shards, number, mean)), "met": met}
            )
    return results


def data_parallel_step(shards, steps, wrapper):
    """Each step names a pack for each rank."""
    dataset, size = PackedDataset(shards), dist.get_world_size()
    collate, model = Collator(dataset, dummy_media=True), load(dataset)
    if wrapper == "ddp":
        # The LLaVA models never use the last layers of their vision tower.
        unused = model.config.model_type.startswith("llava")
        model = DistributedDataParallel(model, find_unused_parameters=unused)
    else:
        model = sharded(model)
    results = []
    for numbers in steps:
        total = collate.count([dataset[number] for number in numbers])
        loss = model(**collate(dataset[numbers[dist.get_rank()]]), num_items_in_batch=total).loss
        (loss * size).backward()
        grads = gradients(model)
        dist.all_reduce(loss := loss.detach())
        if dist.get_rank() == 0:
            results.append(errors(loss.item(), grads, unsplit(dataset, numbers)))
    return results


def preference_step(shards, split):
    """A loss that is no sum over tokens, with gradients averaged as by DDP."""
    rank, size, dataset = dist.get_rank(), dist.get_world_size(), PackedDataset(shards)

    def step(model, **options):
        batch = Collator(dataset, per_document=True, **options)(dataset[0])
        logprobs, sides = document_logprobs(model(**batch).logits, batch), batch["documents"]
        loss = -logsigmoid(0.05 * (logprobs[sides.rejected] - logprobs[sides.chosen])).mean()
        loss.backward()
        return loss.item(), gradients(model)

    transformers.AttentionInterface.register("kernel", kernel(split, 1))
    model = SplitModel(load(dataset, attn_implementation={"text_config": "kernel"}))
    loss, grads = step(model, split=split, sp_size=size, sp_rank=rank)
    for grad in grads:
        dist.all_reduce(grad.div_(size))
    return errors(loss, grads, step(load(dataset)))


def misuse(shards):
    dataset, rank, messages = PackedDataset(shards), dist.get_rank(), {}

    def attempt(name, sp_rank=rank, pack=0, without=None, change=lambda model: None, **options):
        batch = Collator(dataset, split="ring", sp_size=2, sp_rank=sp_rank)(dataset[pack])
        change(model := load(dataset))
        try:
            SplitModel(model, **options)(**{k: v for k, v in batch.items() if k != without})
        except SettingsError as error:
            messages[name] = str(error)

    def each_attention(**values):
        layers = lambda model: model.train().model.language_model.layers  # noqa: E731
        return lambda model: [vars(layer.self_attn).update(values) for layer in layers(model)]

    attempt("rank", sp_rank=1 - rank)
    attempt("packs", pack=rank)
    attempt("key", without="split_row")
    attempt("kernel", kernel="ring-flash-attn")
    attempt("dropout", change=each_attention(attention_dropout=0.1))
    attempt("bypass", change=each_attention(forward=lambda hidden_states, **_: (hidden_states, 0)))
    return messages


@torch.no_grad()
def unsplit_afterwards(shards):
    """How far the stock model's logits are from what they were before a split step."""
    dataset, changes = PackedDataset(shards), []
    whole = Collator(dataset)(dataset[0]) | {"labels": None}
    part = Collator(dataset, split="ring", sp_size=2, sp_rank=dist.get_rank())(dataset[0])
    for name in ("eager", "sdpa", flash.FLASH):
        model = load(dataset, attn_implementation="eager" if name == "eager" else "sdpa")
        with flash.flash_attention(model) if name == flash.FLASH else nullcontext():
            before = model(**whole, logits_to_keep=32).logits
            SplitModel(model)(**part, logits_to_keep=1)
            changes.append((model(**whole, logits_to_keep=32).logits - before).abs().max().item())
    return changes


def example(script, arguments):
    sys.argv = [script, *arguments]
    with redirect_stdout(StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return printed.getvalue()


def _rank(rank, size, jobs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    for name, function, arguments, port in jobs:
        os.environ["MASTER_PORT"] = str(port)
        if function == "example" and dist.is_initialized():
            dist.destroy_process_group()
        if function != "example" and not dist.is_initialized():
            dist.init_process_group("gloo", timeout=timedelta(minutes=3))
        result = globals()[function](**arguments)
        if rank == 0:
            print(json.dumps([name, result]), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


def main(path):
    jobs = json.loads(Path(path).read_text())
    ring.BLOCK = 24  # So that these short rows have several.
    for job in jobs:
        if shards := job["arguments"].get("shards"):
            model_class(PackedDataset(shards).manifest.model.name)
    for size, alike in groupby(jobs, lambda job: job["ranks"]):
        listed = [(job["name"], job["function"], job["arguments"], free_port()) for job in alike]
        torch.multiprocessing.start_processes(_rank, (size, listed), size, start_method="fork")


if __name__ == "__main__":
    main(sys.argv[1])
