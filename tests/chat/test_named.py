"""Named templates, targets and documents, against renderings written out in full."""

from functools import cache

import pytest
import transformers as tf

from mmprep.chat.named import TEMPLATES
from mmprep.errors import SettingsError
from mmprep.sample import Image, Text
from tests.support.checkpoints import SIGLIP, byte_tokenizer, llama_tokenizer
from tests.support.encoding import load, reason, refusal, run, sample, shown, turn, with_settings
from tests.support.media import write_image

CONTROLS = "im_start im_end system user assistant end begin_of_text end_of_text eot_id"
CONTROLS += " start_header_id end_header_id"
CHAT = sample(turn("system", "S"), turn("user", "U"), turn("assistant", "A"))
CHAT.messages += sample("V", "B").messages


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokens = [f"<|{name}|>" for name in CONTROLS.split()]
    folder = byte_tokenizer(tmp_path_factory.mktemp("bytes"), *tokens)
    return cache(lambda template, **settings: load(folder, template=template, **settings))


@pytest.fixture(scope="module")
def seeing(model):
    return lambda template, **more: model(template, vision_tower=(SIGLIP,), tile_tokens=1, **more)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(write_image(tmp_path_factory.mktemp("image") / "a.png"))


def chatml(newline, answer="«{}<|im_end|>»"):
    turns = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V"), ("assistant", "B")]
    return "".join(
        f"<|im_start|>{role}\n"
        + (answer if role == "assistant" else "{}<|im_end|>").format(text)
        + newline
        for role, text in turns
    )


def llama3(system="S", last="<|eot_id|>"):
    return (
        f"<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n{system}<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n«A<|eot_id|>»"
        "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|>"
        f"<|start_header_id|>assistant<|end_header_id|>\n\n«B{last}»"
    )


RENDERINGS = {
    "v0 v0_mmtag": (
        "<s>S\n\n### Human: U\n### Assistant: «A\n###» Human: V\n### Assistant: «B\n###» "
    ),
    "v1 vicuna_v1 llava_v1 v1_mmtag": "<s>S USER: U ASSISTANT: «A</s>»USER: V ASSISTANT: «B</s>»",
    "llama_2 llava_llama_2": (
        "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] «A </s>»<s>[INST] V [/INST] «B </s>»"
    ),
    "mpt chatml_direct hermes-2": "<s>" + chatml(""),
    "phi3": (
        "<s><|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\n«A<|end|>»"
        "\n<|user|>\nV<|end|>\n<|assistant|>\n«B<|end|>»"
    ),
    "llama3 llama3_2": llama3(),
    "llama3_1": llama3("Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\nS"),
    "llama_3": llama3(last="<|end_of_text|>"),
    "qwen qwen2-vl": chatml("\n"),
    "internvl2_5 internvit_qwen3": "<s>" + chatml("\n"),
}
BY_NAME = {name: text for names, text in RENDERINGS.items() for name in names.split()}


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"plain"}))
def test_each_answer_and_its_end_marker_are_the_targets(name, model):
    assert shown(CHAT, model(name)) == BY_NAME[name]
    ids, _, meta, notes = run(CHAT, model(name))
    assert sum(spans.span[1] for spans in meta.documents[0].turns) == len(ids)
    assert not notes


@pytest.mark.parametrize(
    ("name", "start"),
    [
        (
            "v1",
            "<s>A chat between a curious user and an artificial intelligence assistant. The "
            "assistant gives helpful, detailed, and polite answers to the user's questions. USER:",
        ),
        ("v0", "<s>A chat between a curious human and an"),
        ("llama_2", "<s>[INST] <<SYS>>\nYou are a helpful, respectful and honest assistant."),
        ("hermes-2", "<s><|im_start|>system\nAnswer the questions.<|im_end|><|im_start|>user"),
        ("qwen", "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user"),
        ("internvl2_5", "<s><|im_start|>system\n你是书生·万象"),
        ("internvit_qwen3", "<s><|im_start|>system\n<|im_end|>\n<|im_start|>user"),
    ],
)
def test_a_conversation_without_a_system_turn_gets_the_default(name, start, model):
    assert shown(sample("U", "A"), model(name)).startswith(start)


def test_system_replaces_the_default_but_not_a_records_own(model):
    assert shown(sample("U", "A"), model("v1", system="X")) == "<s>X USER: U ASSISTANT: «A</s>»"
    assert shown(CHAT, model("v1", system="X")) == BY_NAME["v1"]
    assert shown(sample("U", "A"), model("llama_2", system="")) == "<s>[INST] U [/INST] «A </s>»"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "v0",
            "<s>S\n\n«##»# Human: U\n«### Assistant: A\n###» Human: V\n«### Assistant: B\n### »",
        ),
        ("v1", BY_NAME["v1"]),
        ("qwen2-vl", chatml("\n").replace("»\n", "\n»")),
        ("internvl2_5", BY_NAME["internvl2_5"]),
        (
            "qwen",
            "<|im_start|>system«\n»S«<|im_end|>\n<|im_start|>»user«\n»U«<|im_end|>\n"
            "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>»user«\n»V«<|im_end|>\n"
            "<|im_start|>assistant\nB<|im_end|>\n»",
        ),
        (
            "llama3",
            "<|begin_of_text|>«<|start_header_id|>»system«<|end_header_id|>»\n\nS«<|eot_id|>"
            "<|start_header_id|>»user«<|end_header_id|>»\n\nU«<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
            "<|start_header_id|>»user«<|end_header_id|>»\n\nV«<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nB<|eot_id|>»",
        ),
    ],
)
def test_original_targets_are_those_of_the_source(name, expected, model):
    assert shown(CHAT, with_settings(model(name), targets="original")) == expected


def test_the_last_answer_or_everything_can_be_the_target(seeing, image):
    item = sample([image, "U"], "A", "V", "B")
    last, every = (with_settings(seeing("v1", system="S"), targets=t) for t in ("last", "all"))
    assert shown(item, last) == "<s>S USER: <-200>*1\nU ASSISTANT: A</s>USER: V ASSISTANT: «B</s>»"
    assert (
        shown(item, every) == "<s>«S USER: »<-200>*1«\nU ASSISTANT: A</s>USER: V ASSISTANT: B</s>»"
    )
    item.messages[1].train = False
    assert "ASSISTANT: »A</s>«USER" in shown(item, every)


@pytest.mark.parametrize(
    ("targets", "header"), [("answers", "ASSISTANT: «"), ("all", "« ASSISTANT: ")]
)
def test_only_the_endings_of_a_pair_are_targets(targets, header, model):
    endings = {"chosen": [turn("assistant", "yes")], "rejected": [turn("assistant", "no")]}
    pair = sample("U", "A", "V", **endings)
    start = "<s>S USER: U ASSISTANT: A</s>USER: V" + " " * (targets == "answers") + header
    text = shown(pair, with_settings(model("v1", system="S"), targets=targets))
    assert text == f"{start}yes</s>» | {start}no</s>»"


def test_llama_3_trims_its_turns(model):
    assert shown(sample(" U\n", "\nA "), model("llama3")) == shown(
        sample("U", "A"), model("llama3")
    )


def test_a_placeholder_moves_to_the_front_inside_both_wrappers(seeing, image):
    text = shown(sample(["Who? ", image], "A"), seeing("v1_mmtag", image_start_end=True))
    assert "USER: <Image><im_start><-200>*1<im_end></Image>\nWho? ASSISTANT: «A</s>»" in text
    assert "natural language.The visual content will be provided" in text


@pytest.mark.parametrize(
    ("position", "one", "two"),
    [
        ("inline", "a Ib", "IaI"),
        ("apart", "a Ib", "I\na\nI"),
        ("line", "a I\nb", "I\naI\n"),
        ("front", "I\na b", "I\na\nI"),
        ("first", "Ia b", "IaI"),
    ],
)
def test_placeholders_stand_where_they_are_asked_to(position, one, two, seeing, image):
    for parts, expected in [(["a ", image, "b"], one), ([image, "a", image], two)]:
        text = shown(sample(parts, "x"), seeing("v1", system="", media_position=position))
        assert text.replace("<-200>*1", "I") == f"<s> USER: {expected} ASSISTANT: «x</s>»"


def test_sentinels_join_pieces_that_are_tokenised_one_by_one(seeing, image, tmp_path):
    inline = seeing("none", media_position="inline")
    assert run(sample(turn("document", ["a", image, "b"])), inline)[0] == [1, 97, -200, 98, 2]
    ids, _, meta, _ = run(sample(turn("document", [image, image, "b"])), inline)
    assert ids == [1, -200, -200, 98, 2]
    assert [item.spans for item in meta.media] == [[(0, 1, 1)], [(0, 2, 1)]]

    llama_tokenizer().save_pretrained(tmp_path)
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path)
    llava = load(tmp_path, template="v1", system="S", vision_tower=(SIGLIP,))
    ids, targets, _, _ = run(sample([image, "Is <image> a tag?"], "Yes"), llava)
    before, after = map(tokenizer.encode, ["S USER: ", "\nIs <image> a tag? ASSISTANT: Yes</s>"])
    assert ids == before + [-200] * 196 + after[1:]
    assert tokenizer.decode(targets) == "Yes</s>"


def test_plain_keeps_the_media_and_the_caption(seeing, image):
    exchange, plain = sample(["Describe", image], "A cat."), seeing("plain")
    caption = sample(turn("document", [image, "A cat."]))
    assert shown(exchange, plain) == shown(caption, plain) == "<s><-200>*1«A cat.\n»"
    assert "a question's words" in run(exchange, plain)[3].pop()
    assert reason(sample([image], "A", "More?", "B"), plain) == "template"


def test_a_document_is_all_targets_and_ends_with_eos(seeing, image):
    page = sample(turn("document", ["Intro.", image, Text("A cat. End.", ("Other.",))]))
    assert shown(page, seeing("v1")) == "<s>«Intro.»<-200>*1«\nA cat. End.</s>»"
    ids, _, meta, notes = run(page, seeing("v1"))
    assert meta.documents[0].turns[0].end_marker == (len(ids) - 1, 1)
    assert notes == {"several captions, of which the first is used"}
    assert run(sample(turn("document", "a</s>")), seeing("v1"))[0] == [1, *b"a</s>", 2]
    assert reason(sample(turn("document", [image])), seeing("v1")) == "no_target"
    assert reason(sample(turn("document", "a"), "b"), seeing("v1")) == "bad_record"


def test_a_page_can_keep_fewer_images(seeing, model, image):
    page = sample(turn("document", ["A.", image, "B.", image, Image("absent.png"), "C."]))
    first = seeing("v1", page_images=1)
    assert shown(page, first) == "<s>«A.»<-200>*1«\nB. C.</s>»"
    assert run(page, first)[3] == {"images after a document's first 1, dropped"}
    assert shown(page, with_settings(model("v1"), page_images=0)) == "<s>«A. B. C.</s>»"
    assert shown(sample([image, image], "x"), first).count("<-200>") == 2


@pytest.mark.parametrize(("position", "gap"), [("line", "\n"), ("inline", "")])
def test_a_page_can_train_on_the_sentences_after_its_images(position, gap, seeing, image):
    following = seeing("v1", targets="after-media", media_position=position)

    def text(*parts):
        own = [Image(image.path) if part is image else part for part in parts]
        return shown(sample(turn("document", own)), following).replace("<-200>*1", "I")

    assert text("A.", image, "B.", " B.") == f"<s>A.I«{gap}B.» B.</s>"
    assert text(image, "A.", " B.", image, "C.") == f"<s>I«{gap}A.» B.I«{gap}C.</s>»"
    assert reason(sample(turn("document", ["A.", image])), following) == "no_target"
    assert shown(sample("q", "a"), following).endswith("ASSISTANT: «a</s>»")


def test_a_caption_can_be_the_answer_to_its_image(seeing, image):
    caption = sample(turn("document", [image, "A cat."]))
    text = shown(caption, seeing("v1", system="S", caption_as_answer=True, media_position="line"))
    assert text == "<s>S USER: <-200>*1\n ASSISTANT: «A cat.</s>»"


def test_what_a_template_has_no_place_for_is_refused(model):
    call = turn("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": {}}}])
    result = sample("U", "A", turn("tool", "7"), "B")
    assert "no place for tool_calls" in refusal(sample("U", call), model("v1"))
    assert "no place for a tool turn" in refusal(result, model("v1"))
    assert "###» unknown: 7\n" in shown(result, model("v0"))
    assert "system turn after" in refusal(sample("U", "A", turn("system", "S")), model("v1"))
    assert "--template none" in refusal(CHAT, model("none"))


def test_a_wrong_name_or_tokenizer_is_pointed_out(model, tmp_path):
    with pytest.raises(SettingsError, match="did you mean 'llama_2'"):
        model("llama-2")
    (note,) = run(CHAT, load(byte_tokenizer(tmp_path), template="qwen"))[3]
    assert note.startswith("<|im_end|> <|im_start|> spelled out")
