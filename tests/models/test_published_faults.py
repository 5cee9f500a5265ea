"""What published checkpoints do that a plain one does not."""

import json

import pytest
import torch
import transformers as tf

from mmprep import PackedDataset
from mmprep.errors import SettingsError
from mmprep.sample import Image
from tests.support.checkpoints import QWEN_TEMPLATE, byte_tokenizer
from tests.support.encoding import load, refusal, run, sample, shown, turn
from tests.support.inspecting import inspect
from tests.support.media import write_image
from tests.support.pipeline import chat, encoded, pack
from tests.support.tiny.vocabulary import chat_template

TAGS = [f"<tag{n}>" for n in range(70)]


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Like granite-docling: many tags for its output, and a last token without an embedding."""
    folder = tmp_path_factory.mktemp("tagged")
    tokens = "<|im_start|>", "<|im_end|>", *TAGS, "<|spare|>"
    byte_tokenizer(folder, *tokens, chat_template=chat_template({}, bos=False))
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    tf.LlamaConfig(vocab_size=256 + len(tokens) - 1, **sizes).save_pretrained(folder)
    return str(folder)


def test_check_takes_a_model_without_embeddings_for_its_spare_tokens(tagged, tmp_path):
    pack(encoded(tmp_path, [chat("q", "a")], tagged), tmp_path / "shards", seq_len=64)
    config, dataset = tf.AutoConfig.from_pretrained(tagged), PackedDataset(tmp_path / "shards")
    with torch.device("meta"):
        dataset.check(tf.LlamaForCausalLM(config))
        config.vocab_size -= 1
        with pytest.raises(SettingsError, match="327 embeddings for a vocabulary of 329"):
            dataset.check(tf.LlamaForCausalLM(config))
    assert "no embedding for" in refusal(sample("q", "<|spare|>"), load(tagged, allow_token="*"))


def test_a_pattern_allows_many_tokens_but_no_marker(tagged):
    item = sample("q", "".join(TAGS) + "<|im_start|>")
    assert any("--allow-token '*' for all" in note for note in run(item, load(tagged))[3])
    for pattern in ("*", "<tag*>"):
        targets = run(item, load(tagged, allow_token=pattern))[1]
        assert targets == [*range(258, 328), *b"<|im_start|>", 257]
    with pytest.raises(SettingsError, match="is no control token"):
        load(tagged, allow_token="<loc*>")


@pytest.mark.parametrize(
    "saved",
    [
        {"chat_template": QWEN_TEMPLATE},
        {"chat_template": [{"name": "default", "template": QWEN_TEMPLATE}], "eos_token": "x"},
    ],
)
def test_a_template_may_be_given_as_the_json_that_holds_it(saved, tagged, tmp_path):
    (file := tmp_path / "chat_template.json").write_text(json.dumps(saved), "utf-8-sig")
    (plain := tmp_path / "chat_template.jinja").write_text(QWEN_TEMPLATE)
    texts = [shown(sample("q", "a"), load(tagged, template=str(path))) for path in (file, plain)]
    assert texts[0] == texts[1] and texts[0].startswith("<|im_start|>system\nYou are")
    for text, message in (("{}", "without a `chat_template`"), ('{"chat', "no valid JSON")):
        file.write_text(text)
        with pytest.raises(SettingsError, match=message):
            load(tagged, template=str(file))


def test_a_template_without_tool_calls_says_so(standin):
    call = {"type": "function", "function": {"name": "zoom", "arguments": {}}}
    model = load(standin("smolvlm2").path)
    assert "no place for tool_calls" in refusal(
        sample("q", turn("assistant", [], tool_calls=[call])), model
    )
    assert "turn 1 is empty" in refusal(sample([], "a"), model)


def test_encode_tells_lengths_and_the_budget_that_would_shorten_them(
    standin, tmp_path, monkeypatch
):
    said = []
    monkeypatch.setattr("mmprep.jobs.progress.Progress.advise", lambda _, lines: said.extend(lines))
    monkeypatch.setattr("mmprep.jobs.run._PROBED", 1)
    photo = write_image(tmp_path / "a.bmp", 1400, 1400)
    records = [chat("q", "a")] * 9 + [chat([("image", photo), "q"], "a")]
    encoded(tmp_path, records, standin("qwen2_5_vl").quick, max_pixels=4_000_000)
    model = load(standin("qwen2_5_vl").quick, max_pixels=4_000_000)
    short, long = (len(run(sample(parts, "a"), model)[0]) for parts in ("q", [Image(photo), "q"]))
    assert any(line.startswith("tokens in the probe: half have at most") for line in said)
    assert said[-2:] == [
        f"tokens: half have at most {short}, 99% at most {long:,}, the longest {long:,}",
        "2,500 of the longest are its image; to shorten it, set --max-pixels below 4000000 "
        "(784 pixels make a token)",
    ]


def test_inspect_knows_the_tokens_that_only_the_processor_adds(tmp_path):
    path, tokens = tmp_path / "model", ("<|im_start|>", "<|im_end|>", "<image>", "<global-img>")
    byte_tokenizer(path, *tokens, chat_template=chat_template({"image": "<image>"}, bos=False))
    tf.Idefics3Config(image_token_id=258).save_pretrained(path)
    tf.Idefics3ImageProcessor().save_pretrained(path)
    assert len(tf.AutoTokenizer.from_pretrained(path)) < len(
        tf.AutoProcessor.from_pretrained(path).tokenizer
    )
    folder = encoded(tmp_path, [chat("Convert it.", "A page.", id="a")], str(path))
    assert "A page." in inspect(folder, "--id", "a")
