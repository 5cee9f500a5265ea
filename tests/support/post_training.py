"""The same raw records for mmprep and for other trainers, and one step of such a trainer."""

from copy import deepcopy

import torch
from PIL import Image
from transformers import TrainerCallback

from tests.support.media import write_image

QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
ONE_STEP = QUIET | {"max_steps": 1, "logging_steps": 1, "learning_rate": 0, "max_grad_norm": 0}


def said(role, text, images=0):
    parts = [*[{"type": "image"}] * images, {"type": "text", "text": text}]
    return [{"role": role, "content": parts}]


def questions(folder, count):
    """In TRL's form. They have no image, one or two."""
    for i in range(count):
        images = [
            str(write_image(folder / f"{i}-{n}.png", 60 + 30 * n, 56 + 8 * i, seed=i + n))
            for n in range((i + 1) % 3)
        ]
        yield {
            "id": str(i),
            "prompt": said("user", f"Question {i}?", len(images)),
            "images": images,
        }


def completions(folder, count=5):
    return [
        record | {"completion": said("assistant", "word " * (3 * i % 7) + "end")}
        for i, record in enumerate(questions(folder, count))
    ]


def pairs(folder, count=5):
    return [
        record
        | {"chosen": said("assistant", "good " * (i % 4) + "yes")}
        | {"rejected": said("assistant", "bad " * (5 * i % 7) + "no")}
        for i, record in enumerate(questions(folder, count))
    ]


def for_datasets(records):
    from datasets import Dataset

    def opened(batch):
        return batch | {"images": [list(map(Image.open, paths)) for paths in batch["images"]]}

    return Dataset.from_list(records).with_transform(opened)


def disturbed(model, seed=1):
    """A copy that has been trained a little, so that it differs from its reference."""
    model, random = deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.01 * torch.randn(weight.shape, generator=random)
    return model


def one_step(trainer):
    """Its loss, the gradient of each trained parameter, and what it logged."""
    grads = []

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            trained = (weight for weight in model.parameters() if weight.requires_grad)
            grads.extend(w * 0 if w.grad is None else w.grad.clone() for w in trained)

    trainer.add_callback(Keep())
    return trainer.train().training_loss, grads, trainer.state.log_history[0]
