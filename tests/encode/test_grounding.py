"""Boxes and points, read back from the tokens and laid on the stored pixels."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tokenizers
from PIL import Image as Pillow
from PIL import ImageOps

from mmprep.chat.boxes import BOX_FORMATS
from mmprep.encode.grounding import note_doubts
from mmprep.encode.sample import encode_sample
from mmprep.errors import SettingsError
from mmprep.format.compact import Resize
from mmprep.models.parts.base import Context, EncodedMedia
from mmprep.sample import Box, Image, Points, Video
from tests.support.checkpoints import DINO, SIGLIP, byte_tokenizer
from tests.support.encoding import (
    array,
    load,
    media_inputs,
    refusal,
    run,
    sample,
    shown,
    turn,
    with_settings,
)
from tests.support.pipeline import chat, encoded
from tests.support.tampering import faults, named

WIDTH, HEIGHT, MARKED = 250, 151, (81, 23, 139, 70)
QWEN = "<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"
HALVED = {"pixels": [(Resize((4, 4), "bicubic"),)]}
MODES = {
    **{name: (name, {}) for name in ("qwen2_vl", "qwen3_vl", "internvl", "llava")},
    "qwen2_5_vl": ("qwen2_5_vl", {"max_pixels": 20_000}),
    "as video": ("qwen2_5_vl", {"image_as_video": 2, "video_min_pixels": 70_000}),
    "idefics3": ("idefics3", {"max_tiles": 4, "box_format": "qwen3-vl"}),
    "onevision": ("onevision", {"box_format": "internvl"}),
    "own": (None, {"vision_tower": f"{DINO}@98", "box_format": "llava"}),
    "smart": (None, {"preset": "nemo-qwen2-vl"}),
    **{
        mode: (None, {"vision_tower": f"{SIGLIP}@64", "image_mode": mode, "box_format": style})
        for mode, style in (
            *(("stretch", "qwen2-vl"), ("pad", "llava")),
            *(("tiles", "qwen2.5-vl"), ("s2", "qwen2.5-vl")),
        )
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    return byte_tokenizer(tmp_path_factory.mktemp("bytes"), *QWEN, chat_template=template)


@pytest.fixture(scope="module")
def model(standin, folder):
    return cache(
        lambda m: load(standin(MODES[m][0]).quick if MODES[m][0] else folder, **MODES[m][1])
    )


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """For an EXIF orientation, a file that stores a white rectangle at MARKED."""
    folder, image = tmp_path_factory.mktemp("marked"), Pillow.new("RGB", (WIDTH, HEIGHT))
    image.paste("white", MARKED)

    def write(orientation=1, suffix="png"):
        (exif := Pillow.Exif())[0x0112] = orientation
        image.save(path := folder / f"{orientation}.{suffix}", exif=exif)
        return Image(str(path))

    return cache(write)


def white(pixels):
    rows, columns = np.nonzero(np.asarray(pixels).min(axis=-1) > 160)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def pictures(document, mode):
    """The stored one that the text describes, and the one that marks refer to."""
    tiles, grid = array(document.tensors[0]), document.meta.media[0].grid
    if len(grid) == 3 or not any(grid):
        return tiles[0], tiles[0]
    count = grid[0] * grid[1]
    own = tiles[-count:] if mode in ("onevision", "s2") else tiles[:count]
    laid = np.vstack([np.hstack(row) for row in np.split(own, grid[0])])
    return tiles[0] if mode == "onevision" else laid, laid


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_the_rendered_coordinates_enclose_the_rectangle_in_the_stored_pixels(model, marked, mode):
    upright, stored = (with_settings(model(mode), box_grid=grid) for grid in ("upright", "stored"))
    backend = tokenizers.Tokenizer.from_str(upright.tokenizer.definition)
    style = MODES[mode][1].get("box_format", mode)
    for orientation in range(1, 9):
        image = marked(orientation, ("png", "jpg", "tif", "webp")[orientation % 4])
        seen = ImageOps.exif_transpose(Pillow.open(image.path))
        given, units = white(seen), ("pixels", "0-1", "0-1000")[orientation % 3]
        if units != "pixels":
            given = given / (seen.size * 2) * int(units[2:])
        for own, box in ((stored, Box(MARKED)), (upright, Box(tuple(given), units=units))):
            (document,) = encode_sample(sample([image, "Where?"], [box]), own, set())
            labels = document.tokens["labels"]
            text = backend.decode(labels[labels != -100].tolist()).replace("_2d", "")
            told, laid = pictures(document, mode)
            size = np.array(told.shape[1::-1] * 2)
            step = 1 if style in ("qwen2_5_vl", "as video", "qwen2.5-vl") else size / 1000
            unit, step = (size, size / 100) if style == "llava" else (step, step)
            stated = np.array(re.findall(r"[\d.]+", text), float) * unit
            # The filter blurs an edge over one pixel of the coarser picture.
            blur = max(1, size.max() / HEIGHT / 2)
            outside = (stated - white(told)) * [-1, -1, 1, 1]
            assert (outside > -0.5 * blur).all(), (orientation, text)
            assert (outside < step + blur).all(), (orientation, text)
            (mark,) = document.meta.media[0].marks
            assert (
                np.abs(np.multiply(mark.place, laid.shape[1::-1] * 2) - white(laid)).max() <= blur
            )


def answer(model, style, *parts):
    own = replace(model("stretch"), boxes=BOX_FORMATS[style])
    return re.search("«(.*)</s>»", shown(sample(parts[:1], parts[1:]), own), re.DOTALL)[1]


CAT, DOG = (Box((125, 250, 500, 1000), 0, "0-1000", label) for label in ("cat", 'a "dög"'))
EYE = Points([(0.25, 0.5, 1)], units="0-1")
JSON = '{"bbox_2d": [125, 250, 500, 1000], "label": "cat"}'


@pytest.mark.parametrize(
    ("style", "parts", "expected"),
    [
        (
            "qwen2-vl",
            [CAT, CAT, " at ", EYE],
            "<|object_ref_start|>cat<|object_ref_end|>"
            + "<|box_start|>(125,250),(500,1000)<|box_end|>" * 2
            + " at <|box_start|>(250,500)<|box_end|>",
        ),
        (
            "qwen2.5-vl",
            [DOG, EYE],
            '```json\n[\n\t{"bbox_2d": [8, 16, 32, 64], "label": "a \\"dög\\""},\n'
            '\t{"point_2d": [16, 32]}\n]\n```',
        ),
        ("qwen3-vl", ["See ", CAT, " and ", CAT, CAT], f"See {JSON} and [{JSON}, {JSON}]"),
        ("qwen3-vl", ['{"bbox_2d": ', CAT, ', "label": "cat"}'], JSON),
        ("qwen2-vl", ['{"bbox_2d": ', CAT, ', "label": "cat"}'], JSON),
        ("qwen3-vl", ['{"do": "tap", "at": ', EYE, "}"], '{"do": "tap", "at": [250, 500]}'),
        ("qwen3-vl", ['{"found": ', CAT, "}"], f'{{"found": {JSON}}}'),
        ("llava", ['{"point_2d": ', EYE, EYE, "}"], '{"point_2d": [[0.25, 0.5], [0.25, 0.5]]}'),
        ("internvl", ['The "eye": ', EYE], 'The "eye": <box>[[250, 500]]</box>'),
        (
            "internvl",
            [CAT, CAT, EYE],
            "<ref>cat</ref><box>[[125, 250, 500, 1000], [125, 250, 500, 1000]]</box>"
            "<box>[[250, 500]]</box>",
        ),
        ("llava", [CAT, EYE], "cat: [0.12, 0.25, 0.5, 1.0], [0.25, 0.5]"),
    ],
)
def test_each_convention_is_spelled_as_its_family_does(model, marked, style, parts, expected):
    assert answer(model, style, marked(), *parts) == expected


def test_our_markers_are_tokens_and_a_labels_are_text(model, marked):
    own = model("stretch")
    ids = {token: number for number, token in own.tokenizer.controls.items()}
    box = Box((0, 0, 1, 1), units="0-1", label="</s>")
    _, targets, _, notes = run(sample([marked()], [box]), own)
    ref, ref_end, start, end = map(ids.get, QWEN)
    assert targets == [ref, *b"</s>", ref_end, start, *b"(0,0),(1000,1000)", end, 2]
    assert named(notes, "kept as text: </s>")
    breaking = sample([marked()], [Box(MARKED, label=f"a{QWEN[1]}")])
    assert f"holds the marker {QWEN[1]}" in refusal(breaking, own)
    assert named(run(sample([marked()], [box]), model("qwen2_vl"))[3], "spelled out")


def test_a_template_that_separates_parts_puts_nothing_around_a_box(model, marked):
    item = sample([marked(), "In (", EYE, ")?"], ['{"bbox_2d": ', CAT, "}"])
    text = shown(item, model("onevision"))
    assert "In (<box>[[250, 500]]</box>)?" in text
    assert '«{"bbox_2d": [125, 250, 500, 1000]}<|im_end|>»' in text


def test_boxes_follow_their_own_picture_in_questions_pairs_and_pages(model, marked):
    own, corner = model("pad"), Box((0, 0, 125, 151), of=1)
    item = sample([marked(), marked(6), "Is ", corner, "?"])
    item.chosen, item.rejected = [turn("assistant", [Box(MARKED)])], [turn("assistant", "No")]
    chosen, rejected = encode_sample(item, own, set())
    assert [len(m.marks or ()) for d in (chosen, rejected) for m in d.meta.media] == [1, 1, 0, 1]
    assert "Is [0.19, 0.0, 0.7, 0.61]?</s>«[0.32, 0.28, 0.56, 0.48]</s>»" in shown(item, own)
    page = sample(turn("document", ["A", marked(), Box((0, 0, 250, 151))]))
    text = shown(page, with_settings(model("stretch"), targets="after-media"))
    assert text.endswith("<|box_start|>(0,0),(1000,1000)<|box_end|></s>»")


def test_boxes_that_cannot_be_written_are_rejected(model, marked, folder):
    def why(part, own=model("llava")):  # noqa: B008
        return refusal(sample([marked()], ["It", part]), own)

    assert "lies outside" in why(Box((0, 0, 260, 10)))
    assert "in 0-1, lies outside" in why(Box((0, 0, 20, 10), units="0-1"))
    assert "lies outside" in why(Box((0, 0, float("nan"), 10)))
    assert "inside out" in why(Box((100, 50, 90, 60)))
    assert "centre crop" in why(Box((0, 10, 40, 60)))
    assert "leaves out a point" in why(Points([(240, 60, 1)]))
    assert "off the object" in why(Points([(100, 60, 0)]))
    assert "--box-format" in why(Box(MARKED), load(folder, vision_tower=SIGLIP))
    cut = sample([marked()], [Box((0, 0, 125, 151))])
    assert "[0.0, 0.0, 0.5, 1.0]" in shown(cut, model("llava"))
    assert named(run(cut, model("llava"))[3], "centre crop cuts")
    with pytest.raises(SettingsError, match="takes no images"):
        load(folder, box_format="llava")


def test_doubtful_coordinates_are_counted(model, marked, tmp_path):
    def notes(image, *parts, own=model("qwen2_5_vl")):  # noqa: B008
        return run(sample([image, "Is it at [1, 2, 3, 4]?"], parts), own)[3]

    Pillow.new("RGB", (112, 56)).save(exact := tmp_path / "exact.png")
    for text in (JSON, "<box>[[1, 2]]</box>", "It is at [0.1, 0.2, 0.3, 0.4]."):
        assert named(notes(marked(), text), "the image was resized", "box or points parts")
        assert not notes(Image(str(exact)), text)
    thinking = [turn("assistant", "There.", reasoning_content=JSON)]
    resized, found = EncodedMedia("", [], {}, 0, {"source_size": (9, 9)}, plan=HALVED), set()
    note_doubts(thinking, [resized], [Context()], model("qwen2_5_vl"), found)
    assert named(found, "the image was resized")
    assert not notes(marked(), '{"bbox_2d": ', CAT, "}")
    assert named(notes(marked(6), CAT), "EXIF", "--box-grid")
    assert not notes(marked(6), CAT, own=with_settings(model("qwen2_5_vl"), box_grid="upright"))


def test_segmentation_prompts_take_units_and_the_stored_grid(folder, marked):
    sam = load(folder, vision_tower=f"{SIGLIP}@64", points=1, box_grid="stored")
    for picture in (marked(6), Video(frames=[marked(6)])):
        item = sample([picture, Box(MARKED), Points([(0.2, 0, 0)], units="0-1")], "A")
        inputs = media_inputs(item, sam)
        seen = ImageOps.exif_transpose(Pillow.open(marked(6).path))
        assert inputs["boxes"][0].tolist() == [white(seen).tolist()]
        assert inputs["points"][0][1].tolist() == [HEIGHT, 50, 0]
        assert shown(item, sam).endswith("\n</s>«A</s>»")


def test_a_grounded_folder_verifies_and_keeps_its_marks(standin, marked, tmp_path):
    record = chat([("image", marked().path), "Where?"], "")
    record["messages"][1]["content"] = [{"type": "box", "box": MARKED}]
    out = encoded(tmp_path, [record], standin("qwen2_5_vl").quick, store="compact")
    found = faults(out, against_processor=1)
    assert named(found, "compared 1 of 1", "0 differ")
    assert named(found, "by media alone", "no boxes")
    assert b'"marks":[{"place":[0.324,' in (out / "part-000000.bin").read_bytes()
