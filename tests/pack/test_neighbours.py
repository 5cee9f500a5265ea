"""The search for near copies, against comparing all with all."""

import io

import numpy as np
import pytest
from PIL import Image

from mmprep.format.item_measures import PICTURE
from mmprep.format.measures import SampleText
from mmprep.media.signatures import picture_signature
from mmprep.pack.curate import neighbours
from mmprep.pack.curate.neighbours import NeighbourSearch, components
from mmprep.pack.curate.questions import QuestionIndex
from mmprep.sample import Image as Shown
from mmprep.sample import Text, Turn
from tests.support import lookalikes


def search(signatures):
    every, unknown = np.arange(len(signatures)), np.full(len(signatures), np.nan, np.float32)
    return NeighbourSearch("image", unknown, every, lambda rows: [signatures[rows]])


def test_copies_are_found_among_distinct_items_and_in_a_crowd_of_look_alikes():
    random = np.random.default_rng(0)
    originals = random.integers(40, 200, (400, PICTURE))
    originals[200:] = originals[200]
    originals[np.arange(200, 400), np.arange(200)] += 50  # Too little for a sketch to show.
    owners = np.append(np.arange(400), random.integers(0, 400, 300))
    signatures = originals[owners]
    signatures[450:] += random.integers(-1, 2, (250, PICTURE))
    found = search(signatures.astype(np.uint8))
    labels = components(700, *found.among(1)[:2])
    assert ((labels[:, None] == labels) == (owners[:, None] == owners)).all()
    matches = found.between(np.arange(400, 700), np.arange(0, 400, 2), 1)
    expected = {n: owners[n] for n in range(400, 700) if owners[n] % 2 == 0}
    assert dict(zip(matches.left, matches.right, strict=True)) == expected


def test_equal_items_are_not_compared(monkeypatch):
    monkeypatch.setattr(neighbours, "distances", None)
    pairs = search(np.zeros((3000, PICTURE), np.uint8)).among(1)
    assert len(pairs.left) == 2999 and not pairs.right.any()


@pytest.mark.parametrize("draw", [lookalikes.chart, lookalikes.form, lookalikes.screenshot])
def test_pictures_of_one_template_differ_and_their_copies_do_not(draw):
    images = [draw(seed) for seed in range(8)]
    images[0].resize((560, 560)).save(copy := io.BytesIO(), "JPEG", quality=95)
    signatures = [picture_signature(np.asarray(image))[0] for image in (*images, Image.open(copy))]
    pairs = search(np.array([np.frombuffer(own, np.uint8) for own in signatures])).among(1)
    assert {frozenset(pair) for pair in zip(*pairs[:2], strict=True)} == {frozenset([0, 8])}


def test_a_page_with_one_small_word_is_not_blank():
    page = np.full((2000, 1500, 3), 255, np.uint8)
    assert picture_signature(page)[1]
    page[1000:1004, 700:720] = 0
    assert not picture_signature(page)[1]


def test_questions_are_found_by_what_is_their_own():
    def said(text, *media):
        return SampleText([Turn("user", [*media, Text(text)])], None, None, None)

    sums = [f"What is the sum of the first {n} numbers that are odd and prime?" for n in range(6)]
    generic = "What is the man in the picture holding?"
    chinese = "下列哪个城市是法国的首都和最大城市"
    index = QuestionIndex(enumerate([*map(said, sums), said(chinese), said(generic, Shown())]))

    def best(text):
        return index.best(index.runs_in(said(text)))

    assert best(f"Quick: {sums[3].upper()}") == (3, 1)
    assert best(f"请问{chinese}") == (6, 1)
    assert best(sums[3].replace("3", "77")) is None
    assert best(generic) is None
