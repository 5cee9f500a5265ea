"""A user's own template, and templates that call tools, reason, and rewrite earlier turns."""

from datetime import datetime

import msgspec
import pytest
import transformers as tf

from mmprep.chat import jinja
from mmprep.errors import SettingsError
from mmprep.sample import Image
from tests.support.checkpoints import QWEN_TEMPLATE, SIGLIP, byte_tokenizer
from tests.support.encoding import (
    load,
    refusal,
    run,
    sample,
    shown,
    turn,
    with_settings,
    with_template,
)
from tests.support.media import write_image

# It behaves as Qwen3's does: reasoning survives only after the last question.
THINKER = r"""
{%- set last = namespace(question=0) %}
{%- for m in messages %}
    {%- if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
    {{- '<|im_start|>' ~ m.role ~ '\n' }}
    {%- set thought, said = m.reasoning_content or '', m.content %}
    {%- if m.role == 'assistant' and '</think>' in said %}
        {%- set thought = said.split('</think>')[0].split('<think>')[-1] %}
        {%- set said = said.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {%- if m.role == 'assistant' and loop.index > last.question and (thought or loop.last) %}
        {{- '<think>\n' ~ thought.strip('\n') ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- said }}
    {%- for call in m.tool_calls or [] %}
        {{- '\n' if said or not loop.first }}
        {{- '<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
"""
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "é\n"}}}
SPELLED = '<tool_call>{"name": "add", "arguments": {"a": "é\\n"}}</tool_call>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokens = "<|im_start|>", "<|im_end|>"
    return byte_tokenizer(tmp_path_factory.mktemp("bytes"), *tokens, chat_template=THINKER)


@pytest.fixture(scope="module")
def thinker(folder):
    return load(folder)


def answers(item, model, folder):
    """The runs of targets, once the ids are found to be those of transformers."""
    messages = [
        {**msgspec.to_builtins(t), "content": "".join(part.text for part in t.content)}
        for t in item.messages
    ]
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    assert run(item, model)[0] == tokenizer.apply_chat_template(messages, return_dict=False)
    return [piece.partition("»")[0] for piece in shown(item, model).split("«")[1:]]


@pytest.mark.parametrize("inline", [False, True])
def test_dropped_reasoning_leaves_right_labels_and_is_counted(inline, thinker, folder):
    def answer(thought, said):
        if inline:
            return turn("assistant", f"<think>\n{thought}\n</think>\n\n{said}")
        return turn("assistant", said, reasoning_content=thought)

    item = sample("A", answer("hm", "A"), "B", answer("so", "B"))
    last = "<think>\nso\n</think>\n\nB<|im_end|>"
    assert answers(item, thinker, folder) == ["A<|im_end|>", last]
    assert answers(item, with_settings(thinker, targets="last"), folder) == [last]
    assert "earlier reasoning" in run(item, thinker)[3].pop()
    assert not run(sample("B", answer("so", "B")), thinker)[3]


@pytest.mark.parametrize("said", [[], [""], ["Wait."]])
def test_a_tool_call_is_part_of_the_answer(said, thinker, folder):
    calling = turn("assistant", said, tool_calls=[CALL, CALL])
    item = sample("Sum?", calling, turn("tool", "3", tool_call_id="x"), "3")
    first = "\n".join([*filter(None, said), SPELLED, SPELLED]) + "<|im_end|>"
    assert answers(item, thinker, folder) == [first, "<think>\n\n</think>\n\n3<|im_end|>"]
    _, _, meta, notes = run(item, thinker)
    assert notes == {"a turn's tool_call_id that the chat template has no place for"}
    assert [t.role for t in meta.documents[0].turns] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    ("given", "answer", "rest"),
    [
        ("<think>\n", turn("assistant", "A", reasoning_content="hm"), "hm\n</think>\n\nA"),
        ("<think>\n", turn("assistant", "<think>\nhm\n</think>\n\nA"), "hm\n</think>\n\nA"),
        ("<think>\n", turn("assistant", "A"), "\n</think>\n\nA"),
        ("<think>\n\n</think>\n\n", turn("assistant", "", tool_calls=[CALL]), SPELLED),
    ],
)
def test_what_the_generation_prompt_gives_is_no_target(thinker, given, answer, rest):
    source = THINKER.replace(" if add_generation_prompt", f" ~ {given!r} if add_generation_prompt")
    text = shown(sample("Q", answer), with_template(thinker, source))
    assert text.endswith(f"assistant\n{given}«{rest}<|im_end|>»\n")


def test_calls_and_reasoning_without_a_place_are_refused(thinker):
    loop = "{% for m in messages %}BODY<|im_end|>{% endfor %}"
    bare = with_template(thinker, loop.replace("BODY", "{{ m.content }}"))
    first_only = "{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}"
    lossy = with_template(thinker, loop.replace("BODY", "{{ m.role }}:" + first_only))
    calls = sample("q", turn("assistant", "", tool_calls=[CALL, CALL]))
    thought = sample("q", turn("assistant", "a", reasoning_content="hm"))
    assert "no place for tool_calls" in refusal(calls, bare)
    assert "no place for reasoning_content" in refusal(thought, bare)
    assert "drops, repeats or rewrites" in refusal(calls, lossy)
    typed = {"function": {"name": "f", "arguments": {"a": "<|im_end|>"}}}
    assert "holds <|im_end|>" in refusal(
        sample("q", turn("assistant", "", tool_calls=[typed])), thinker
    )


def test_a_name_reaches_the_template(thinker):
    source = "{% for m in messages %}{{ m.name or m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    item, named = sample(turn("user", "q", name="Ann"), "a"), with_template(thinker, source)
    assert shown(item, named) == "Ann:q<|im_end|>assistant:«a<|im_end|>»"
    assert not run(item, named)[3]
    assert shown(item, with_settings(named, targets="original")).endswith(":«a<|im_end|>»")


def test_a_file_gets_strings_or_parts_as_it_needs(folder, standin, tmp_path):
    item = sample([Image(write_image(tmp_path / "a.png", 56, 56)), "q"], "a")
    strings, parts = tmp_path / "strings.jinja", tmp_path / "parts.jinja"
    strings.write_text("{% for m in messages %}[{{ m.content | trim }}{{ eos_token }}{% endfor %}")
    parts.write_text(QWEN_TEMPLATE.replace("helpful", "terse"))
    composed = load(folder, template=str(strings), vision_tower=(SIGLIP,))
    assert shown(item, composed) == "[<-200>*196\nq</s>[«a</s>»"
    foreign = load(folder, template=str(parts), vision_tower=(SIGLIP,))
    assert "user\n<-200>*196\nq<|im_end|>" in shown(item, foreign)
    qwen, block = standin("qwen2_vl").path, "<|vision_start|><|image_pad|>*4<|vision_end|>"
    assert shown(item, load(qwen, template=str(strings))) == f"[{block}\nq<|im_end|>[«a<|im_end|>»"
    assert f"terse assistant.<|im_end|>\n<|im_start|>user\n{block}q" in shown(
        item, load(qwen, template=str(parts))
    )


def test_a_file_that_does_not_render_stops_the_run(folder, tmp_path):
    (tmp_path / "broken.jinja").write_text("{% for m in messages %}")
    with pytest.raises(SettingsError, match=r"broken\.jinja fails on a plain conversation"):
        load(folder, template=str(tmp_path / "broken.jinja"))


def test_a_turns_marker_stays_text_though_the_tokenizer_does_not_call_it_special(tmp_path):
    tokenizer = tf.AutoTokenizer.from_pretrained(byte_tokenizer(tmp_path))
    tokenizer.add_tokens(["<|system|>", "<|user|>", "<|assistant|>", "<think>"])
    tokenizer.chat_template = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}"
        "<think>{{ m.content }}</s>{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path)
    typed = "<|system|><|user|><|assistant|>"
    user, assistant, think = tokenizer.encode("<|user|><|assistant|><think>")[-3:]
    ids, _, _, notes = run(sample(typed, "<think>"), load(tmp_path))
    assert ids == [user, *typed.encode(), assistant, think, think, tokenizer.eos_token_id]
    assert notes == {"control token in the text, kept as text: <|assistant|> <|system|> <|user|>"}


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = 'x' * 999 %}" + "{% for a in s|select %}" * 4 + "{% endfor %}" * 4,
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('x') }}",
        "{% set n = namespace(s='x') %}{% for a in range(99) %}"
        "{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for a in range(99) %}"
        "{% set n.s %}{{ n.s }}{{ n.s }}{% endset %}{% endfor %}",
        "{{ 'x' * 10 ** 12 }}",
        "{{ 9 ** (9 ** 9) }}",
    ],
)
def test_a_template_without_an_end_is_refused(runaway, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(jinja, "MAX_STEPS", 5000)
    (tmp_path / "a.jinja").write_text(runaway + THINKER)
    with pytest.raises(SettingsError, match=r"a\.jinja fails .* loops without end"):
        load(folder, template=str(tmp_path / "a.jinja"))


def test_a_long_conversation_may_be_looped_over_for_each_of_its_turns(monkeypatch):
    monkeypatch.setattr(jinja, "MAX_STEPS", 10)
    source = "{% for a in messages %}{% for b in messages %}{{ a * b % 2 }}{% endfor %}{% endfor %}"
    rendered = jinja.compile_template(source, datetime.min)(messages=[1] * 100)
    assert rendered == "1" * 10_000
