"""The exported processor, loaded by transformers alone, beside the shards."""

import json
import shutil
from dataclasses import replace

import pytest
import transformers as tf
from PIL import Image as Pillow
from transformers.utils.chat_template_utils import render_jinja_template
from transformers.video_utils import VideoMetadata
from typer.testing import CliRunner

from mmprep import api
from mmprep.chat.media_position import arranged
from mmprep.chat.named import TEMPLATES
from mmprep.chat.segments import Placeholder
from mmprep.cli.app import app
from mmprep.errors import SettingsError
from mmprep.export.command import export_processor
from mmprep.export.template import as_jinja
from mmprep.sample import Image
from tests.chat.test_control import TEMPLATE, TOOLS
from tests.support.checkpoints import SIGLIP, byte_tokenizer
from tests.support.encoding import turn
from tests.support.media import all_frames, write_image, write_sound, write_video
from tests.support.pipeline import chat, encoded, pack, read_stored
from tests.support.tampering import manifest_of, named


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    return {
        "image": write_image(folder / "a.png", 300, 200),
        "video": write_video(folder / "a.mp4", frames=40, size=(160, 96)),
        "audio": write_sound(folder / "a.wav", 31, rate=16000),
    }


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    tokens = "<|im_start|>", "<|im_end|>"
    return byte_tokenizer(tmp_path_factory.mktemp("bytes"), *tokens, chat_template=TEMPLATE)


def served(processor, messages):
    """Given no setting. transformers is only spared the decoding of pictures."""
    options = {}
    for part in messages[0]["content"]:
        if part["type"] == "image":
            part["image"] = Pillow.open(part.pop("path"))
        elif part["type"] == "video":
            part["video"] = all_frames(part.pop("path"))[0]
            options["processor_kwargs"] = {"video_metadata": [VideoMetadata(40, 10, duration=4)]}
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, **options)


@pytest.mark.parametrize(
    ("family", "kinds", "settings"),
    [
        (
            "qwen2_5_vl",
            ["image", "video"],
            {"max_pixels": 9000, "video_max_pixels": 7000, "fps": 1.5, "system_mode": "remove"},
        ),
        ("qwen3_vl", ["image", "video"], {"min_pixels": 99_000, "max_frames": 6, "system": "{{'"}),
        ("smolvlm2", ["image", "video"], {"max_tiles": 1, "max_frames": 3}),
        ("internvl", ["image", "video"], {"max_tiles": 2, "max_frames": 3, "template": "mpt"}),
        ("llava", ["image"], {"template": "v1", "image_start_end": True}),
        ("flamingo", ["audio"], {"max_windows": 1, "media_position": "front"}),
    ],
)
def test_it_gives_the_shards_ids(standin, media, tmp_path, family, kinds, settings):
    records = [chat(["Is <seg> in", (kind, media[kind])], "Yes: <seg>", id=kind) for kind in kinds]
    folder = encoded(tmp_path, records, standin(family).quick, add_token="<seg>", **settings)
    pack(folder, tmp_path / "shards", seq_len=1024, layout="rows")
    shutil.rmtree(folder)
    assert export_processor(tmp_path / "shards", tmp_path / "out") == []
    processor = tf.AutoProcessor.from_pretrained(tmp_path / "out")
    rows = {row["meta.json"]["documents"][0]["id"]: row for row in read_stored(tmp_path / "shards")}
    for record in records:
        ids = rows[record["id"]]["input_ids.npy"][: rows[record["id"]]["seqlens.npy"][0]]
        assert list(served(processor, record["messages"])["input_ids"][0]) == ids.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"system": "It's\n{% new %}", "system_mode": "replace", "tools": TOOLS},
        {"system_mode": "remove", "template_arg": "enable_thinking=false"},
        {"template": "llama_2", "system": "Brief."},
    ],
)
def test_a_tokenizer_takes_the_prompt_tools_and_arguments_along(text, tmp_path, settings):
    exchange = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    chats = [exchange, [{"role": "system", "content": "Own."}, *exchange]]
    folder = encoded(tmp_path, [{"messages": own} for own in chats], text, **settings)
    result = CliRunner().invoke(app, ["export", str(folder), "-o", str(tmp_path / "out")])
    assert (result.exit_code, "warning" in result.output) == (0, False)
    ids = tf.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chats)["input_ids"]
    assert ids == [row["input_ids.npy"].tolist() for row in read_stored(folder)]


@pytest.mark.parametrize(
    ("name", "position"), [*((name, t.position) for name, t in TEMPLATES.items()), ("v1", "first")]
)
def test_a_named_template_renders_the_same_as_jinja(name, position):
    placeholders = {"image": Placeholder("<image>")}
    template = replace(TEMPLATES[name], placeholders=placeholders, position=position)
    image, answer = Image("a.png"), turn("assistant", " A ")
    questions = [[image, " Q "], ["Q", image, "\nR"], [image, image, "Q", image, "R", image]]
    chats = [[turn("user", question), answer] for question in questions]
    if not template.captions:
        chats += [[turn("system", own), *chats[0], turn("user", "R"), answer] for own in ("S ", "")]
    source = as_jinja(template, template.position, ("", ""))

    def rendered(turns, **options):
        def part(p):
            return {"type": "image"} if p is image else {"type": "text", "text": p.text}

        messages = [{"role": t.role, "content": list(map(part, t.content))} for t in turns]
        return render_jinja_template([messages], chat_template=source, **options)[0][0]

    for turns in chats:
        segments = template.render([arranged(t, template.position) for t in turns], None, set())
        assert rendered(turns) == "".join(segment.text for segment in segments)
        prompt = rendered(turns[:-1], add_generation_prompt=True)
        assert rendered(turns).removeprefix(prompt).lstrip(" ").startswith("A")


def test_what_no_processor_can_do_is_named(standin, media, tmp_path):
    settings = {"total_tiles": 2, "frame_sampling": "middles", "placeholders": "sentinels"}
    records = [chat([("image", media["image"])], "A")]
    folder = encoded(tmp_path, records, standin("internvl").quick, **settings)
    warnings = export_processor(folder, tmp_path / "out")
    for said in ("--total-tiles 2", "--frame-sampling middles", "sentinels", "trial conversation"):
        assert named(warnings, said)


def test_composed_models_changed_checkpoints_and_unlike_sources_are_refused(text, tmp_path):
    def refused(folder, message, **options):
        with pytest.raises(SettingsError, match=message):
            export_processor(folder, tmp_path / "out", **options)

    records, own = [chat("Q", "A")], str(shutil.copytree(text, tmp_path / "checkpoint"))
    refused(encoded(tmp_path / "c", records, text, vision_tower=SIGLIP), "composed model")
    a, b = encoded(tmp_path / "a", records, own), encoded(tmp_path / "b", records, own, system="S")
    pack([a, b], shards := tmp_path / "shards", seq_len=99)
    refused(shards, "different --system, so no one processor matches both; choose with --source")
    refused(shards, "none of the mixture's", source="x")
    (tmp_path / "checkpoint" / "chat_template.jinja").write_text(TEMPLATE.replace("Q.", "R."))
    refused(a, "no longer has the chat template")
    assert not (tmp_path / "out").exists()

    (out := tmp_path / "out").mkdir()
    for name in ("config.json", "chat_template.json"):
        (out / name).write_text("{}")
    refused(a, "add --overwrite", model=text)
    with manifest_of(shards) as manifest:  # As an earlier release wrote it.
        del manifest["sources"][1]["model"]["settings"]
    assert api.export(shards, out, source=str(b), model=text, overwrite=True) == []
    assert "'S'" in (out / "chat_template.jinja").read_text()
    assert json.loads((out / "config.json").read_text()) == {}
    assert not (out / "chat_template.json").exists()


def test_a_system_prompt_is_a_string_where_the_template_would_print_its_parts(standin, tmp_path):
    (template := tmp_path / "own.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'system' or m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text or '<|vision_start|><|image_pad|><|vision_end|>' }}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    settings = {"template": str(template), "system": "Brief."}
    folder = encoded(tmp_path, [chat("q", "a")], standin("qwen2_5_vl").quick, **settings)
    assert export_processor(folder, tmp_path / "out") == []
    processor = tf.AutoProcessor.from_pretrained(tmp_path / "out")
    rendered = processor.apply_chat_template(chat("q", "a")["messages"])
    assert rendered.startswith("<|im_start|>system\nBrief.<|im_end|>")
