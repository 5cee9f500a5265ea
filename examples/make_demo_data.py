"""Draw a small data set: questions about shapes, text-only sums, and preference pairs.

python examples/make_demo_data.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "orange", "purple"]
SHAPES = {"circle": ImageDraw.ImageDraw.ellipse, "square": ImageDraw.ImageDraw.rectangle}


def shape_record(number: int, folder: Path, draw: random.Random) -> dict[str, object]:
    colour, shape = draw.choice(COLOURS), draw.choice(list(SHAPES))
    image = Image.new("RGB", (draw.randint(300, 640), draw.randint(300, 480)), "white")
    left, top, side = draw.randint(10, 90), draw.randint(10, 90), draw.randint(100, 200)
    SHAPES[shape](ImageDraw.Draw(image), (left, top, left + side, top + side), fill=colour)
    name = f"images/{number}.jpg"
    if number != 7:  # One file is left out, to show what becomes of a bad record.
        image.save(folder / name)
    return {
        "id": f"shape-{number}",
        "image": name,
        "conversations": [
            {"from": "human", "value": "<image>\nWhich shape is this?"},
            {"from": "gpt", "value": f"A {shape}."},
            {"from": "human", "value": "And its colour?"},
            {"from": "gpt", "value": f"It is {colour}."},
        ],
    }


def sum_record(number: int, draw: random.Random) -> dict[str, object]:
    a, b = draw.randint(2, 99), draw.randint(2, 99)
    return {
        "id": f"sum-{number}",
        "messages": [
            {"role": "user", "content": f"What is {a} plus {b}?"},
            {"role": "assistant", "content": f"{a + b}."},
        ],
    }


def pair_record(shape: dict, draw: random.Random) -> dict[str, object]:
    """The colour of a shape, against another."""
    right = shape["conversations"][-1]["value"]
    wrong = draw.choice([colour for colour in COLOURS if colour not in right])
    return {
        "id": shape["id"],
        "images": [shape["image"]],
        "prompt": "<image>Which colour is the shape?",
        "chosen": right,
        "rejected": f"It is {wrong}.",
    }


def main(folder: Path) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    shapes = [shape_record(number, folder, draw) for number in range(25)]
    (folder / "shapes.json").write_text(json.dumps(shapes, indent=1))
    sums = [json.dumps(sum_record(number, draw)) + "\n" for number in range(10)]
    (folder / "sums.jsonl").write_text("".join(sums))
    drawn = [shape for shape in shapes if (folder / shape["image"]).exists()]
    pairs = [json.dumps(pair_record(shape, draw)) + "\n" for shape in drawn]
    (folder / "pairs.jsonl").write_text("".join(pairs))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
