"""A checkpoint that was seen before is loaded without transformers, and never a stale one."""

import json
import pickle
import shutil
import subprocess
import sys
from datetime import datetime

import msgspec
import pytest

from mmprep.encode import model_cache
from mmprep.encode.settings import EncodeSettings
from mmprep.encode.stage import load_encoder
from mmprep.models import load
from mmprep.models.records import NotPlain, as_data, from_data
from tests.support.media import write_image
from tests.support.pipeline import chat, contents, encoded


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """The names that were loaded with transformers."""
    names, load_model = [], load.load_model
    monkeypatch.setenv("MMPREP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(load, "load_model", lambda *a: names.append(a[0]) or load_model(*a))
    return names


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3", "flamingo"])
def test_a_kept_model_encodes_the_same(name, loads, standin, tmp_path):
    records = [chat("Hello?", "Hello."), chat([("image", write_image(tmp_path / "a.png"))], "A.")]
    first = contents(encoded(tmp_path, records, standin(name).path))
    shutil.rmtree(tmp_path / "encoded")
    assert contents(encoded(tmp_path, records, standin(name).path)) == first
    assert len(loads) == 1


def test_another_file_or_setting_is_loaded_anew(loads, standin, tmp_path):
    folder = shutil.copytree(standin("qwen2_5_vl").path, tmp_path / "model")
    (template := tmp_path / "chat.jinja").write_text((folder / "chat_template.jinja").read_text())
    settings = EncodeSettings(model=str(folder), template=str(template))
    first = load_encoder(settings).info
    (folder / "model.safetensors").write_bytes(b"Trained further.")
    assert (load_encoder(settings).info, len(loads)) == (first, 1)

    config = json.loads((path := folder / "processor_config.json").read_text())
    config["image_processor"]["image_mean"] = [0.1, 0.2, 0.3]
    path.write_text(json.dumps(config))
    assert load_encoder(settings).info.media["image"] != first.media["image"]
    template.write_text("Hello. " + template.read_text())
    assert load_encoder(settings).info.template != first.template
    assert load_encoder(settings.replace(max_pixels=3136)).info.processor != first.processor


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_damaged_or_foreign_entry_is_passed_over(loads, standin, tmp_path):
    ours, theirs = (EncodeSettings(model=standin("qwen2_5_vl").path, seed=n) for n in (0, 1))
    load_encoder(ours)
    (path,) = tmp_path.glob("cache/models/*")
    good = path.read_bytes()
    load_encoder(theirs)
    (foreign,) = set(tmp_path.glob("cache/models/*")) - {path}
    forged = msgspec.msgpack.encode({"versions": {}, "model": ["function", "os", "abort"]})
    for number, data in enumerate(
        [
            good.replace(b"<|im_end|>", b"<|im_and|>"),
            foreign.read_bytes(),
            pickle.dumps(Trap(tmp_path / "ran")),
            model_cache._seal(path, forged) + forged,
        ]
    ):
        path.write_bytes(data)
        assert (load_encoder(ours).settings.seed, len(loads)) == (0, 3 + number)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "data",
    [
        ["function", "mmprep.storage.files", "remove_tree"],
        ["function", "mmprep.chat.options", "storage"],
        ["record", "mmprep.chat.template", "datetime", {}],
        ["record", "subprocess", "Popen", {"args": "true"}],
        ["record", "mmprep.chat.tokenizer", "WordCache", {"backend": None}],
    ],
)
def test_data_can_name_only_our_records_and_their_functions(data):
    with pytest.raises(NotPlain):
        from_data(data)


def test_a_template_is_given_the_present_date():
    assert from_data(as_data(datetime.min)).year == datetime.now().year


@pytest.mark.slow
def test_compact_images_need_neither_transformers_nor_torch_again(loads, standin, tmp_path):
    records = [chat([("image", write_image(tmp_path / "a.jpg", 400, 400))], "A.")]
    settings = {"model": standin("idefics3").path, "store": "compact"}
    first = contents(encoded(tmp_path, records, **settings))
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None); from mmprep import api; "
        f"api.encode('samples', 'again', engine='in-process', **{settings!r})"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    assert contents(tmp_path / "again") == first
