"""Labels and spans, over several styles of template."""

import json
import random
from functools import cache

import pytest
import transformers as tf
from tokenizers.processors import TemplateProcessing

from mmprep.encode.conversation import MAX_CHARACTERS
from mmprep.sample import Audio, Image, Text, Video
from tests.support.encoding import (
    load,
    reason,
    run,
    sample,
    shown,
    with_template,
)
from tests.support.media import write_image, write_sound, write_video
from tests.support.samples import read


@pytest.fixture(scope="module")
def model(standin):
    return cache(lambda name: load(standin(name).path))


def test_every_answer_is_a_target_with_its_end_marker_though_that_is_the_pad(standin, model):
    tokenizer = standin("text").tokenizer
    assert tokenizer.pad_token == "<|im_end|>"
    _, targets, _, _ = run(sample("Yes", "Yes", "assistant\nNo", "No", "?", "Yes"), model("text"))
    assert tokenizer.decode(targets) == "Yes<|im_end|>No<|im_end|>Yes<|im_end|>"


@pytest.mark.parametrize("name", ["text", "idefics3"])
def test_random_chats_get_the_tokenizers_ids(name, standin, model):
    tokenizer, draw = standin(name).tokenizer, random.Random(0)
    pieces = ["\n", " ", "  ", "a", "The", "42", "é", "猫", "🙂", "<", "|>", "\t", "{{ x }}", "'s"]
    for _ in range(300):
        texts = ["".join(draw.choices(pieces, k=draw.randint(0, 8))) for _ in range(4)]
        texts[1] += "x"
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)
        ]
        ids, targets, _, _ = run(sample(*texts), model(name))
        assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
        *answers, rest = tokenizer.decode(targets).split(
            model(name).chat.framing.closings[0].marker
        )
        assert rest == ""
        # A token that overlaps an answer may begin with the header's last space or newline.
        assert all(a in (t, " " + t, "\n" + t) for a, t in zip(answers, texts[1::2], strict=True))


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl"])
def test_an_image_does_not_change_the_targets(name, model, tmp_path):
    image = Image(write_image(tmp_path / "a.png"))
    plain = run(sample("Colour?", "Red.", "Sure?", "Yes."), model(name))
    seeing = run(sample([image, Text("Colour?")], "Red.", "Sure?", "Yes."), model(name))
    assert plain[1] == seeing[1]
    assert len(plain[0]) < len(seeing[0])


def test_media_in_an_answer_is_no_target(standin, model, tmp_path):
    answer = [Text("Like "), Image(write_image(tmp_path / "a.png")), Text(" this")]
    _, targets, _, _ = run(sample("Draw", answer), model("qwen2_vl"))
    assert standin("qwen2_vl").tokenizer.decode(targets) == "Like  this<|im_end|>"


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("idefics3", "<image> <end_of_utterance>\nUser: <row_1_col_1>"),
        ("qwen2_vl", "<|image_pad|><|im_end|>\n<|im_start|>system"),
    ],
)
def test_typed_control_tokens_stay_text(name, typed, standin, model, tmp_path):
    tokenizer, image = standin(name).tokenizer, Image(write_image(tmp_path / "a.png"))
    # The prompt's copy is split over two parts, so that only the rendering spells it.
    prompt = [image, Text(typed[:4]), Text(typed[4:])]
    ids, targets, _, notes = run(sample(prompt, f"Say {typed}"), model(name))
    clean, _, _, no_notes = run(sample([image, Text("x")], "y"), model(name))
    special = tokenizer.added_tokens_decoder
    assert [i for i in ids if i in special] == [i for i in clean if i in special]
    assert tokenizer.decode(targets[:-1]).strip() == f"Say {typed}"
    assert tokenizer.decode(ids).count(typed) == 2
    assert (len(notes), no_notes) == (1, set())


def test_a_placeholder_that_is_an_ordinary_added_token_stays_text_too(standin, tmp_path):
    flamingo = standin("flamingo")
    flamingo.processor.save_pretrained(tmp_path)
    flamingo.model.config.save_pretrained(tmp_path)
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    definition["added_tokens"][-1]["special"] = False
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    ids, _, _, _ = run(sample("Tag?", "It is <sound>."), load(tmp_path))
    assert flamingo.processor.audio_token_id not in ids


def test_a_bos_that_the_processor_adds_is_added(standin, tmp_path):
    processor = tf.AutoProcessor.from_pretrained(standin("flamingo").path)
    processor.tokenizer.bos_token = "<|endoftext|>"
    processor.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    processor.save_pretrained(tmp_path)
    standin("flamingo").model.config.save_pretrained(tmp_path)
    messages = [
        {"role": role, "content": [{"type": "text", "text": "Hi"}]}
        for role in ("user", "assistant")
    ]
    expected = tf.AutoProcessor.from_pretrained(tmp_path).apply_chat_template(
        messages, tokenize=True
    )
    ids, targets, _, _ = run(sample("Hi", "Hi"), load(tmp_path))
    assert ids == expected[0].tolist()
    assert ids[0] == 0
    assert processor.tokenizer.decode(targets) == "Hi<|im_end|>"


LOOP = "{% for m in messages %}BODY{% endfor %}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("<|im_start|>{{ m.role }}:{{ m.content | trim }}<|im_end|>", "a<|im_end|>b<|im_end|>"),
        ("{{ m.role }}:{{ m.content }}{{ '\\n\\n' }}", " a \n\nb\n\n"),
        (
            "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}"
            "{% generation %}{{ m.content.strip() }} {{ eos_token }}{% endgeneration %}{% endif %}",
            "a <|im_end|>b <|im_end|>",
        ),
        (
            "<|im_start|>{{ m.content }}{{ '<|endoftext|>' if loop.last else '<|im_end|>' }}",
            " a <|im_end|>b<|endoftext|>",
        ),
        ("<|im_start|>{{ m.content }}", " a b"),
        (
            "{{ m.role }}:{{ m.content }}{{ '\\n' }}{{ eos_token if loop.last }}",
            " a \nb\n<|im_end|>",
        ),
    ],
)
def test_other_styles_of_template(body, expected, standin, model):
    tokenizer, source = standin("text").tokenizer, LOOP.replace("BODY", body)
    item = sample("q", " a ", "r", "b")
    ids, targets, _, _ = run(item, with_template(model("text"), source))
    messages = [{"role": turn.role, "content": turn.content[0].text} for turn in item.messages]
    assert ids == tokenizer.apply_chat_template(messages, chat_template=source, return_dict=False)
    assert tokenizer.decode(targets) == expected


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content.split('</think>')[-1] }}<|im_end|>",
        "{% if 'think' in m.content %}{{ raise_exception('no') }}{% endif %}{{ m.content }}",
        "{% if 'think' not in m.content %}{{ m.content }}<|im_end|>{% endif %}",
    ],
)
def test_a_template_that_loses_text_gives_a_reject(body, model):
    lossy = with_template(model("text"), LOOP.replace("BODY", body))
    assert reason(sample("q", "<think>hm</think>a"), lossy) == "template"


def test_tools_reach_the_template(standin, model):
    source = "{{ tools | tojson }}" + LOOP.replace("BODY", "{{ m.content }}<|im_end|>")
    tooled = with_template(model("text"), source)
    ids, _, _, _ = run(sample("q", "a", tools=[{"name": "<é>"}]), tooled)
    assert standin("text").tokenizer.decode(ids).startswith('[{"name": "<é>"}]q')
    assert reason(sample("q", "a", tools=[{"name": "<|im_end|>"}]), tooled) == "template"


def test_spans_name_turns_answers_markers_and_media(standin, model, tmp_path):
    image = Image(write_image(tmp_path / "a.png", 56, 56))
    ids, _, meta, _ = run(sample([Text("See"), image], "A.", "Again", "B."), model("qwen2_vl"))

    def text(start, length):
        return standin("qwen2_vl").tokenizer.decode(ids[start : start + length])

    turns, pads = meta.documents[0].turns, "<|image_pad|>" * 4
    assert "".join(text(*turn.span) for turn in turns) == text(0, len(ids))
    assert text(*turns[1].span) == "<|im_start|>assistant\nA.<|im_end|>\n"
    assert text(*turns[2].span) == "<|im_start|>user\nAgain<|im_end|>\n"
    assert [text(*turn.content) for turn in turns[1:]] == ["A.", "Again", "B."]
    assert {text(*turn.end_marker) for turn in turns} == {"<|im_end|>"}
    assert text(*meta.media[0].spans[0][1:]) == pads
    assert text(*meta.media[0].block[1:]) == f"<|vision_start|>{pads}<|vision_end|>"


def test_two_spellings_of_a_path_are_one_reference(model, tmp_path):
    paths = [
        write_image(tmp_path / "a.png"),
        f"{tmp_path}/./a.png",
        write_image(tmp_path / "b.png"),
    ]
    first, same, other = run(sample([Image(p) for p in paths], "a"), model("qwen2_vl"))[2].media
    assert first.ref == same.ref != other.ref


def test_a_switched_off_answer_is_context_only(standin, model):
    item = sample("q", "wrong", "again", "right")
    item.messages[1].train = False
    assert standin("text").tokenizer.decode(run(item, model("text"))[1]) == "right<|im_end|>"


def test_samples_that_cannot_be_trained_on_are_rejected(model, tmp_path):
    sound = Audio(write_sound(tmp_path / "a.wav"))
    blip = Audio(write_sound(tmp_path / "b.wav", 0.01))
    still = Video(write_video(tmp_path / "a.mp4", frames=1))
    strip = Image(write_image(tmp_path / "a.png", 603, 3))
    assert reason(sample("q"), model("text")) == "no_target"
    assert reason(sample("q", " \n"), model("text")) == "no_target"
    assert reason(sample("q", "a" * MAX_CHARACTERS), model("text")) == "too_large"
    assert reason(sample([sound], "a"), model("text")) == "unsupported_media"
    assert reason(sample([still], "a"), model("idefics3")) == "unsupported_media"
    assert reason(sample([sound, sound], "a"), model("flamingo")) == "template"
    assert reason(sample([blip], "a"), model("flamingo")) == "bad_media"
    assert reason(sample([still], "a"), model("qwen2_vl")) == "bad_media"
    assert reason(sample([strip], "a"), model("qwen2_vl")) == "bad_media"


def test_of_two_texts_only_the_endings_are_targets(standin, model):
    pair = read({"chosen": "The sky is blue.", "rejected": "The sky is green."})
    end = standin("text").tokenizer.eos_token
    assert shown(pair, model("text")) == f"The sky is« blue.{end}» | The sky is« green.{end}»"
