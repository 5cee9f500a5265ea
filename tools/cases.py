"""The data, checkpoints and settings that `make compare` runs: each family, preset and store."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tests.support.checkpoints import BUILDERS, DINO, SIGLIP, WHISPER, StandIn
from tests.support.media import picture, write_image, write_sound, write_video

TOKENIZER, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
SMALL_TOWER = {"vision_tower": f"{DINO}@56"}
FAMILY_BUDGETS = {
    "idefics3": {"max_tiles": 4},
    "smolvlm2": {"max_tiles": 4, "max_frames": 3, "system": "Be brief."},
    "qwen2_vl": {"max_pixels": 20_000, "max_frames": 4},
    "qwen2_5_vl": {"video_max_pixels": 7000, "fps": 1},
    "qwen3_vl": {"video_max_pixels": 8000, "total_pixels": 60_000},
    "internvl": {"max_tiles": 6, "max_frames": 3},
    "onevision": {"max_tiles": 6, "box_format": "llava"},
    "flamingo": {"max_windows": 2},
}
PRESETS = ("vila", "longvu", "nemo-qwen2-vl", "mindspeed-internvl", "audio-flamingo-3")
COMPOSED = {
    "two-towers": {"vision_tower": [f"{SIGLIP}@64", f"{DINO}@56"], "audio_tower": WHISPER},
    "s2": {**SMALL_TOWER, "preset": "vila", "image_mode": "s2"},
    "sam": {**SMALL_TOWER, "preset": "longvu", "sam_frames": True, "points": 4},
    "stills": {"preset": "nemo-qwen2-vl", "image_as_video": 4, "targets": "last"},
    "pages": {**SMALL_TOWER, "page_images": 1, "targets": "after-media", "system_mode": "remove"},
}


def _chat(*turns: list, **fields: object) -> dict:
    def part(item: object) -> object:
        if isinstance(item, tuple):
            return {"type": item[0], "path": item[1]}
        return {"type": "text", "text": item} if isinstance(item, str) else item

    roles = ("user", "assistant") * len(turns)
    contents = ([*map(part, turn)] for turn in turns)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return {"messages": messages, **fields}


def _write_media(folder: Path) -> None:
    for number, size in enumerate([(200, 150), (90, 260), (64, 64), (400, 120)]):
        write_image(folder / f"{number}.jpg", *size, seed=number)
    write_image(folder / "a.png", 130, 70)
    picture(80, 60).convert("RGBA").rotate(20).save(folder / "clear.webp")
    (exif := Image.Exif())[274] = 6
    for suffix in ("jpg", "png", "tiff"):
        write_image(folder / f"turned.{suffix}", 150, 90, exif=exif)
    (folder / "cut.jpg").write_bytes((folder / "0.jpg").read_bytes()[:2000])
    write_video(folder / "a.mp4")
    write_video(folder / "b.mp4", frames=25, rotation=90)
    np.save(folder / "a.npy", np.stack([picture(60, 40, seed) for seed in range(6)]))
    write_sound(folder / "a.wav", 2.5)
    write_sound(folder / "b.flac", 35, 22050, 2)
    torch.save({"latents": torch.arange(24.0).view(2, 12)}, folder / "a.pt")


def _conversations() -> list[dict]:
    one, two, three = (("image", f"{number}.jpg") for number in range(3))
    box = {"type": "box", "box": [10, 20, 60, 70], "label": "cat"}
    images = ("3.jpg", "a.png", "clear.webp", "turned.jpg", "turned.png", "turned.tiff", "cut.jpg")
    pair = {
        "prompt": _chat([one, "Which?"])["messages"],
        "chosen": [{"role": "assistant", "content": "This one."}],
        "rejected": [{"role": "assistant", "content": "No."}],
    }
    return [
        *(_chat([f"Question {n}?"], ["word " * (7 * n + 1)]) for n in range(8)),
        *(_chat([("image", name), "What?"], ["That."]) for name in images),
        _chat([one, two, "Both?"], ["Yes."], [three, "And this?"], ["word " * 900]),
        _chat([two, "<|im_end|> typed"], ["At [1, 2, 3, 4]."], max_tiles=1, max_pixels=9000),
        _chat([one, "Where?"], [box]),
        _chat([("image", "turned.jpg"), "Where?"], ["Here: ", box]),
        _chat([("video", "a.mp4"), "What happens?"], ["Little."]),
        _chat([("video", "b.mp4"), ("video", "a.npy"), "And here?"], ["More."], fps=4),
        _chat([{"type": "video", "video": ["0.jpg"] * 4}, "Frames?"], ["Four."]),
        _chat([{"type": "video", "video": ["0.jpg", "1.jpg", "2.jpg", "0.jpg"]}, "Sizes?"], ["3"]),
        _chat([{"type": "video", "path": "a.mp4", "clip": [1, 3]}, one, "Clip?"], ["Yes."]),
        _chat([("audio", "a.wav"), "Hear?"], ["A tone."]),
        _chat([("audio", "b.flac"), "Long?"], ["Yes."]),
        {"image": "2.jpg", "caption": "A caption."},
        {"texts": ["First.", None, "Second.", None], "images": [None, "0.jpg", None, "2.jpg"]},
        pair,
    ]


def _settings(folder: Path) -> dict[str, dict]:
    cases = {}
    for name in BUILDERS:
        cases[name] = {"model": StandIn(name, folder / "models" / name).path}
        if name in FAMILY_BUDGETS:
            cases[f"{name}-budgets"] = cases[name] | FAMILY_BUDGETS[name]
    cases |= {f"preset-{name}": {"model": TOKENIZER, "preset": name} for name in PRESETS}
    cases |= {f"composed-{name}": {"model": TOKENIZER, **more} for name, more in COMPOSED.items()}
    for kind in ("video", "vace"):
        cases[f"generate-{kind}"] = {"model": f"{T5}@16", "generate": kind, "max_frames": 9}
    return {
        f"{name}-{store}": {**settings, "store": store}
        for name, settings in cases.items()
        for store in ("decoded", "compact")
    }


def write(folder: Path) -> None:
    (data := folder / "data").mkdir(parents=True)
    _write_media(data)
    captions = [
        {"video": "a.mp4", "cap": ["A dog.", "A <b>pug</b>."]},
        {"video": "a.mp4", "src_video": "a.mp4", "src_ref_images": ["0.jpg"], "cap": "A cat."},
        {"image": "0.jpg", "caption": "A still."},
        {"file": "a.pt"},
    ]
    for name, records in (("chats", _conversations()), ("captions", captions)):
        (data / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    (folder / "cases.json").write_text(json.dumps(_settings(folder), indent=1))
