"""A conversation of a known shape is rendered once, and is divided as marks would divide it."""

import random

import pytest

from mmprep.chat.segments import Placeholder
from mmprep.chat.template import ChatTemplate
from mmprep.errors import BadSample
from mmprep.sample import Image, Text, Turn
from tests.chat.test_jinja import THINKER
from tests.support.checkpoints import QWEN_TEMPLATE

EACH = "{{% for m in messages %}}[{{{{ m.role }}}}]{}[end]{{% endfor %}}"
TEMPLATES = {
    "thinker": THINKER,
    "parts": QWEN_TEMPLATE,
    "plain": EACH.format("{{ m.content }}"),
    "trimming": EACH.format("{{ m.content | trim }}"),
    "looking": EACH.format("{{ 'Q: ' if '?' in m.content }}{{ m.content }}"),
    "rewriting": EACH.format("{{ m.content | replace('b', 'c') }}"),
    "repeating": EACH.format("{{ m.content }}{{ m.content if 'b' in m.content }}"),
}
PIECES = [*"aab? \n", "text0", "[end]", "<think>", "</think>", "<|im_end|>"]


def template_of(name):
    image = Placeholder("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
    content = "parts" if name == "parts" else "string"
    return ChatTemplate(TEMPLATES[name], {}, {"image": image}, content)


def outcome(template, turns):
    try:
        segments = template.render(turns, None, set())
    except BadSample as error:
        return error.message
    return [(segment.text, segment.turn, id(segment.media)) for segment in segments]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_segments_are_those_that_marks_give(name, monkeypatch):
    draw = random.Random(0)

    def turn(number):
        text = Text("".join(draw.choices(PIECES, k=draw.randrange(4))))
        images = [Image(f"{n}.png") for n in range(draw.randrange(3) * (number == 0))]
        return Turn(("user", "assistant")[number % 2], [*images, text])

    conversations = [list(map(turn, range(draw.choice([2, 2, 4])))) for _ in range(400)]
    template = template_of(name)
    found = [outcome(template, turns) for turns in conversations]
    monkeypatch.setattr(ChatTemplate, "_by_shape", lambda *_: None)
    assert found == [outcome(template, turns) for turns in conversations]


@pytest.mark.parametrize("name", ["thinker", "parts", "trimming"])
def test_the_second_conversation_of_a_shape_is_rendered_once(name, monkeypatch):
    def chat(answer):
        return [Turn("user", [Image("a.png"), Text("Which?")]), Turn("assistant", [Text(answer)])]

    template, runs, run = template_of(name), [], ChatTemplate._run
    template.render(chat("This."), None, set())
    monkeypatch.setattr(ChatTemplate, "_run", lambda *given: runs.append(1) or run(*given))
    segments = template.render(chat("That one."), None, set())
    assert ([s.text for s in segments if s.turn == 1], len(runs)) == (["That one."], 1)
