"""The documents that a sample becomes: for verdicts, for each answer, and as a prompt."""

import pytest
import transformers as tf

from mmprep.encode.sample import encode_sample
from mmprep.errors import SettingsError
from tests.chat.test_jinja import THINKER
from tests.support.checkpoints import byte_tokenizer
from tests.support.encoding import (
    ids_and_targets,
    load,
    refusal,
    run,
    sample,
    shown,
    turn,
    with_settings,
)
from tests.support.samples import read, said


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokens = "<|im_start|>", "<|im_end|>"
    return byte_tokenizer(tmp_path_factory.mktemp("bytes"), *tokens, chat_template=THINKER)


@pytest.fixture(scope="module")
def thinker(folder):
    return load(folder)


def targets(item, model):
    """Each document's role, and its runs of targets without the template's empty reasoning."""
    roles = [encoded.meta.documents[0].role for encoded in encode_sample(item, model, set())]
    texts = shown(item, model).replace("<think>\n\n</think>\n\n", "").split(" | ")
    runs = ([run.partition("<|im_end|>")[0] for run in text.split("«")[1:]] for text in texts)
    return list(zip(roles, runs, strict=True))


def test_each_answer_is_trained_once_with_its_reasoning(thinker, folder):
    messages = said("A", "a", "B", "b", "C", "c", "And?")
    for number in (1, 3, 5):
        messages[number]["reasoning_content"] = f"r{number}"
    messages[3]["train"] = False
    model, notes = with_settings(thinker, split_answers=True), set()
    item, tokenizer = read({"messages": messages}), tf.AutoTokenizer.from_pretrained(folder)
    documents = encode_sample(item, model, notes)
    expected = [tokenizer.apply_chat_template(messages[:n], return_dict=False) for n in (2, 6)]
    assert [ids_and_targets(document)[0] for document in documents] == expected
    assert targets(item, model) == [
        (None, ["<think>\nr1\n</think>\n\na"]),
        (None, ["<think>\nr5\n</think>\n\nc"]),
    ]
    assert not notes
    with pytest.raises(SettingsError, match="--split-answers"):
        with_settings(model, targets="all")


@pytest.mark.parametrize("rule", ["answers", "last"])
def test_only_the_judged_answer_is_a_target(rule, thinker):
    model = with_settings(thinker, targets=rule)
    for label, role in ((False, "undesirable"), (True, "desirable")):
        judged = read({"messages": said("Hi", "Hello", "2+2?", "5"), "label": label})
        assert targets(judged, model) == [(role, ["5"])]


def test_several_verdicts_give_a_document_each_unless_an_answer_has_none(thinker):
    messages = said("A", "a", "B", "b")
    messages[1]["desirable"] = False
    assert targets(read({"messages": messages}), thinker) == [(None, ["b"])]
    messages[3]["desirable"] = True
    both = [("undesirable", ["a"]), ("desirable", ["b"])]
    assert targets(read({"messages": messages}), thinker) == both


def test_a_prompt_is_the_templates_own_with_its_generation_prompt(thinker, folder):
    model, messages = with_settings(thinker, targets="none"), said("A", "a", "B", "b")
    messages[1]["reasoning_content"] = "dropped"
    expected = tf.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages[:3], add_generation_prompt=True, return_dict=False
    )
    for given, extra in ((messages[:3], {}), (messages, {"reference_answer": "b"})):
        ids, trained, meta, _ = run(read({"messages": given}), model)
        assert (ids, trained, meta.documents[0].extra) == (expected, [], extra)
    assert "--targets none if these are prompts" in refusal(sample("A"), thinker)
    assert "needs a conversation" in refusal(sample(turn("document", "A page.")), model)


def test_a_named_template_asks_as_its_source_does(folder):
    model = load(folder, template="vicuna_v1", targets="none", system="S")
    assert shown(sample("Hi"), model) == "<s>S USER: Hi ASSISTANT:"
