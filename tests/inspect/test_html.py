"""`inspect --html`, read back as a tree, as pictures, and in a browser."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import fsspec
import numpy as np
import pytest
import soundfile
from PIL import Image

from mmprep import Collator, PackedDataset
from tests.support import drawn
from tests.support.checkpoints import SIGLIP, byte_tokenizer
from tests.support.inspecting import HOSTILE, inspect
from tests.support.media import all_frames, write_image, write_video
from tests.support.pipeline import (
    ROOT,
    chat,
    encode,
    encoded,
    ingest,
    pack,
    read_stored,
    write_jsonl,
)

BOX = [81, 23, 139, 70]


class Parser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(text)
        self.tree = self.builder.close()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in ("meta", "img"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)


@pytest.fixture
def page(tmp_path):
    def make(folder, *more):
        assert not inspect(folder, "--html", tmp_path / "page.html", *more)
        return Parser((tmp_path / "page.html").read_text()).tree

    return make


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    return str(byte_tokenizer(tmp_path_factory.mktemp("bytes"), chat_template=template))


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Ingested: a red box on blue, and a reject. Each text in them is hostile."""
    folder, image = tmp_path_factory.mktemp("marked"), Image.new("RGB", (250, 151), "blue")
    image.paste("red", BOX)
    image.save(path := folder / "<b onclick='1'>.png")
    record = chat([("image", path), HOSTILE], HOSTILE, id=HOSTILE, **{HOSTILE: HOSTILE})
    record["messages"][1]["content"].append({"type": "box", "box": BOX, "label": "<a href=x>"})
    records = [record, chat([("image", HOSTILE)], "No.", id=HOSTILE)]
    ingest(write_jsonl(folder / '"><u>.jsonl', records), folder / "samples")
    return folder / "samples"


def text(element):
    return "".join(element.itertext())


def pixels(figure):
    data = base64.b64decode(figure.find(".//img").get("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(data)), int)


def shares(element, *names):
    return [float(element.get(name).removesuffix("%")) / 100 for name in names]


@pytest.mark.parametrize(
    "settings",
    [
        None,
        {"image_mode": "tiles", "box_format": "llava", "store": "compact"},
        {"image_mode": "s2", "box_format": "llava"},
        {"image_mode": "pad", "points": 3},
        {"model": "onevision", "box_format": "llava"},
    ],
)
def test_a_box_lies_on_its_object_in_the_rebuilt_picture(
    marked, settings, tokenizer, standin, page, tmp_path
):
    if settings:
        model = {"model": tokenizer, "vision_tower": f"{SIGLIP}@64"}
        if "model" in settings:
            model = {"model": standin(settings["model"]).path}
        encode(marked, tmp_path / "encoded", **settings | model)
    figure = page(tmp_path / "encoded" if settings else marked).find(".//figure")
    picture = pixels(figure)
    ys, xs = np.nonzero(picture[..., 0] > picture[..., 2] + 60)
    height, width, _ = picture.shape
    red = [xs.min() / width, ys.min() / height, (np.ptp(xs) + 1) / width, (np.ptp(ys) + 1) / height]
    box = shares(figure.find(".//rect"), "x", "y", "width", "height")
    assert box == pytest.approx(red, abs=0.025)
    points = [shares(own, "cx", "cy") for own in figure.iter("circle")]
    assert len(points) == ("points" in (settings or {}))
    assert all(0 <= x - box[0] <= box[2] and 0 <= y - box[1] <= box[3] for x, y in points)


def test_frames_are_the_stored_ones(mixed, page):
    (row,) = (own for own in read_stored(mixed) if own["meta.json"]["documents"][0]["id"] == "14")
    stored, (item,) = row["media-00000-pixels.npy"].astype(int), row["meta.json"]["media"]
    figures = page(mixed, "--id", "14").findall(".//figure")
    assert len(figures) == min(len(stored), 8) > 2
    for figure in figures:
        nearest = np.abs(stored - pixels(figure)).mean(axis=(1, 2, 3)).argmin()
        assert text(figure).strip() == f"{item['timestamps'][nearest]:.2f} s"


def test_a_spectrogram_runs_from_left_to_right_and_from_low_to_high(tokenizer, page, tmp_path):
    time = np.arange(16000 * 40) / 16000
    wave = np.sin(2 * np.pi * np.where(time < 30, 200, 6000) * time) / 2
    soundfile.write(tmp_path / "a.wav", wave, 16000)
    record = chat([("audio", tmp_path / "a.wav"), "Pitch?"], "Up.")
    folder = encoded(tmp_path, [record], tokenizer, audio_tower="openai/whisper-tiny")
    figure = page(folder).find(".//figure")
    light = pixels(figure).sum(axis=2)
    loudest = light.argmax(axis=0) / len(light)
    assert loudest[len(loudest) * 7 // 10] > 0.85 and loudest[len(loudest) * 8 // 10] < 0.15
    assert shares(figure.find(".//line"), "x1") == [0.75]
    assert text(page(tmp_path / "samples").find(".//figcaption")) == "the first 30.0 s"


def test_generation_data_shows_each_caption_and_its_frames(tokenizer, page, tmp_path):
    record = {"video": write_video(tmp_path / "a.mp4", frames=5), "caption": ["one", "another"]}
    pack(encoded(tmp_path, [record], tokenizer, generate="video"), tmp_path / "out", seq_len=64)
    frames, _ = all_frames(tmp_path / "a.mp4")
    for folder in ("samples", "encoded", "out"):
        tree = page(tmp_path / folder)
        assert re.search(r"(?s)one.*another", text(tree.find(".//div[@class='turns']")))
        shown = np.stack([pixels(figure) for figure in tree.iter("figure")])
        assert np.abs(shown - frames).mean() < 10


def test_each_rank_is_drawn_with_what_the_collator_gives_it(mixed_shards, page):
    tree, dataset = page(mixed_shards, "--pack", 0), PackedDataset(mixed_shards)
    ids = read_stored(mixed_shards)[0]["input_ids.npy"].tolist()
    (first,) = (own for own in dataset if Collator(dataset)(own)["input_ids"][0].tolist() == ids)
    splits = tree.find(".//*[@id='splits']")
    lanes = zip(splits.iter("svg"), splits.findall(".//*[@class='remark']"), strict=True)
    for split in ("ring", "zigzag", "contiguous"):
        for rank in range(4):
            batch = Collator(dataset, split=split, sp_size=4, sp_rank=rank)(first)
            svg, remark = next(lanes)
            runs = re.findall(r"M(\d+) 0h(\d+)", "".join(path.get("d") for path in svg))
            held = sorted(int(start) + i for start, length in runs for i in range(int(length)))
            assert held == batch["token_index"][0].tolist()
            assert text(remark).startswith(f"{(batch['shift_labels'] != -100).sum()} targets")
    assert "For 8 ranks, pack with --align 16" in text(page(mixed_shards, "--sp-size", 8))


@pytest.mark.parametrize("name", ["samples", "encoded", "compact", "shards"])
def test_stored_folders_show_each_sample_once_and_a_pair_whole(name, page):
    tree = page(ROOT / "tests" / "fixtures" / "format-1" / name)
    cards = {text(card[0]): card for card in tree.iter("article")}
    assert len(tree.findall(".//article")) == len(cards) + (name != "samples") and len(cards) == 3
    assert pixels(cards["red"]).mean(axis=(0, 1)) == pytest.approx([255, 0, 0], abs=3)
    assert "".join(map(text, cards["red"].iter("mark"))) in ("Red.", "Red.<|im_end|>")


def test_the_page_stays_small_whatever_the_data(page, tmp_path):
    images = [("image", write_image(tmp_path / "a.png"))] * 50
    fields = {f"field{n}": "x" * 5000 for n in range(40)}
    record = chat([*images, "long " * 40_000], "Short.", *["more"] * 500, id="i" * 9999, **fields)
    ingest(write_jsonl(tmp_path / "a.jsonl", [record]), tmp_path / "samples")
    shown = text(page(tmp_path / "samples"))
    assert "Short." in shown and "486 more turn(s), 44 more media item(s), the rest" in shown
    assert (tmp_path / "page.html").stat().st_size < 100_000
    folder = drawn.write_encoded(tmp_path, [drawn.page(2, ("a", 1), 2)] * 400)
    pack(folder, tmp_path / "out", seq_len=3200, align=8)
    assert "392 more document(s)" in text(page(tmp_path / "out", "--pack", 0, "--model", tmp_path))
    assert (tmp_path / "page.html").stat().st_size < 200_000


def test_media_that_is_gone_or_not_allowed_is_not_read(page, tmp_path):
    fsspec.filesystem("memory").put(gone := write_image(tmp_path / "a.png"), "/thumbs/a.png")
    records = [chat([("image", path)], "A.") for path in (gone, "memory://thumbs/a.png")]
    folder = tmp_path / "samples"
    ingest(write_jsonl(tmp_path / "a.jsonl", records), folder, media_root="memory://thumbs")
    os.remove(gone)
    tree = page(folder)
    assert "a.png is no file" in text(tree) and len(tree.findall(".//img")) == 1
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"locations": []}))
    tree = page(folder)
    assert "not allowed" in text(tree) and not tree.findall(".//img")


def assert_only_text(tree):
    tags = [element.tag for element in tree.iter()]
    assert not {"script", "u"} & {*tags} and tags.count("h1") == tags.count("style") == 1
    for element in tree.iter():
        assert not [name for name in element.attrib if name.startswith("on")]
        assert (
            element.get("src", "data:").startswith("data:") and element.get("href", "#")[0] == "#"
        )
    spelt = HOSTILE.partition("\x1b")[0] + r"\x1b[2J\r\u202e"
    card = tree.find(".//article")
    for place in (card.find("h3"), card.find(".//mark"), card.find(".//dt"), card.find(".//dd")):
        assert spelt[:70] in text(place)
    assert spelt in text(card.find("h3")) and text(card.find(".//text")) == "<a href=x>"


@pytest.mark.slow
def test_users_text_stays_text_in_a_browser(marked, tokenizer, page, tmp_path):
    assert_only_text(tree := page(marked))
    assert HOSTILE[:70] in text(tree.find(".//*[@class='panel rejects']"))
    model = {"model": tokenizer, "vision_tower": f"{SIGLIP}@64", "box_format": "qwen3-vl"}
    encode(marked, tmp_path / "encoded", **model)
    pack(tmp_path / "encoded", tmp_path / "<u>", seq_len=1024)
    assert_only_text(page(tmp_path / "<u>"))
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)),
        *("--dump-dom", f"--screenshot={tmp_path / 'page.png'}", "--window-size=1400,700"),
    ]
    line = [browser, *flags, (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stdout
    assert_only_text(tree := Parser(dom).tree)
    assert tree.find(".//*[@http-equiv]").get("content").startswith("default-src 'none';")
    # The policy lets the page's own style and pictures through.
    screen = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"), int)
    assert screen[2, 2].tolist() in ([0xF4, 0xF5, 0xF8], [0x0F, 0x12, 0x18])
    assert (np.abs(screen - [0, 0, 255]).sum(axis=2) < 20).sum() > 1000
