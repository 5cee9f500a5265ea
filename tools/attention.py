"""`make attention`: tries each packed model type under flash attention, and split over two ranks.

Logits must be those of the model's default attention, or there must be an error. Flash attention is
transformers' own path over a kernel for the CPU.
"""

import argparse
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from mmprep import Collator, SplitModel, batch_loss
from mmprep.errors import SettingsError, cause_of
from mmprep.models.isolation import known_obstacle
from mmprep.models.tried import tried
from mmprep.stream.parallel import ring
from tests.support import tiny
from tests.support.flash import flash_attention
from tests.support.sweep import Sweep

CHECKPOINTS = Path(__file__).parents[1] / "out" / "models" / transformers.__version__


def outcome(error: Callable[[], float], tolerance: float) -> str:
    try:
        found = error()
    except SettingsError as why:
        return f"refused: {str(why).partition(';')[0]}"
    except AssertionError as why:  # Of the kernel's stand-in. The real one would not notice.
        return f"WRONG: {why}"
    except Exception as why:
        return f"fails: {cause_of(why, 120)}"
    return "equal" if found <= tolerance else f"WRONG: off by {found:.2g}"


def under_flash(sweep: Sweep) -> str:
    if not sweep.model._supports_flash_attn:
        return "refused: by transformers"
    sweep.error()  # It keeps each document's logits, from the default attention.
    with flash_attention(sweep.model):
        if known_obstacle(sweep.model.config):
            return "refused: by PackedDataset.check"
        return outcome(sweep.error, sweep.tolerance)


@torch.no_grad()
def split_error(sweep: Sweep, chunked: bool) -> float:
    """The largest, of the logits or else of the chunked loss."""
    errors = [torch.zeros(())]
    for dataset in sweep.datasets:
        collate = Collator(dataset, split="zigzag", sp_size=2, sp_rank=dist.get_rank())
        for pack in dataset:
            batch = collate(pack)
            logits = SplitModel(sweep.model)(**batch).logits
            if chunked:
                loss = SplitModel(sweep.model, loss_chunks=2)(**batch).loss
                errors.append((loss - batch_loss(logits, batch)).abs())
                continue
            whole = sweep.oracle.logits(Collator(dataset)(pack))[:, batch["token_index"][0]]
            errors.append((logits.masked_fill(logits < -1e9, 0) - whole).abs().max() / whole.std())
    dist.all_reduce(worst := torch.stack(errors).nan_to_num(1e9).max(), dist.ReduceOp.MAX)
    return worst.item()


def on_rank(rank: int, sweep: Sweep, folder: Path) -> None:
    store, timeout = f"file://{folder}/store", timedelta(seconds=30)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    found = [outcome(lambda: split_error(sweep, False), sweep.tolerance)]
    if found == ["equal"]:
        found.append(outcome(lambda: split_error(sweep, True), sweep.tolerance))
    (folder / f"rank-{rank}").write_text("\n".join(found))
    os._exit(0)


def attempt(model_type: str, folder: Path) -> dict[str, str]:
    if not (checkpoint := CHECKPOINTS / model_type).exists():
        tiny.build(model_type, checkpoint)
    model = tiny.load_model(checkpoint)
    if model_type == "dory":  # Its random weights magnify float32's rounding.
        model.double()
    if noisy := getattr(model.config, "acoustic_tokenizer_encoder_config", None):
        noisy.vae_std = 0.0
    sweep = Sweep(checkpoint, model, folder)
    assert sweep.datasets  # They are packed here, not by each rank.
    found = {"flash": under_flash(sweep)}
    torch.multiprocessing.start_processes(on_rank, (sweep, folder), 2, start_method="fork")
    split = (folder / "rank-0").read_text().splitlines()
    return found | dict(zip(("split", "loss_chunks"), split, strict=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="Model types, or `multimodal` or `text`.")
    groups = {"multimodal": tiny.MULTIMODAL, "text": tiny.TEXT}
    names = [n for given in parser.parse_args().only or groups for n in groups.get(given, [given])]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    ring.BLOCK, counts = 32, Counter[tuple[str, str]]()
    for name in names:
        if not (batching := tried()[name].batching) or batching.obstacle:
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = attempt(name, Path(folder))
            except tiny.Unbuildable as why:
                found = {"model": f"untested: {why}"}
        counts.update((trial, result.partition(":")[0]) for trial, result in found.items())
        print(f"{name}:", "; ".join(" ".join(pair) for pair in found.items()), flush=True)
    print(*(f"{trial}: {n} {result}" for (trial, result), n in sorted(counts.items())), sep="\n")
    sys.exit(any(result == "WRONG" for _, result in counts))


if __name__ == "__main__":
    main()
