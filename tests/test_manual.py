"""The commands and code of the manual run, and its links and flags exist.

Each page runs from top to bottom in a folder of its own, with a little data under the names that
the pages use. A folder named like SmolVLM holds its processor and a tiny random model.
"""

import ast
import copy
import json
import os
import re
import runpy
import shutil
import subprocess
import zipfile
from functools import cache
from pathlib import Path
from typing import get_args

import jsonschema
import pytest
import torch
import transformers
import typer
import yaml
from typer.testing import CliRunner

import mmprep
from mmprep.cli.app import app
from mmprep.errors import Reason
from mmprep.jobs.options import RunOptions
from mmprep.models import load
from mmprep.recipe.schema import recipe_schema
from tests.support import manual
from tests.support.checkpoints import SMOLVLM
from tests.support.media import write_image, write_sound, write_video
from tests.support.pipeline import ROOT, chat, encode, ingest, pack, write_jsonl
from tools import commands as commands_page

ONLY_PARSED = {
    r"^(pip|sbatch|torchrun|ray|make|hf|eval) ": "it needs an index, a cluster or the checkout",
    r"s3://|hf://|--engine ray": "tests of their own run these against local servers",
    r"--token-budget 2_000_000_000": "it needs a large corpus",
    r"mmprep\.trainers\.|^swift ": "tests of their own run the adapters",
    r"sp_group": "it needs several processes",
    r"--install-completion": "it writes into the home folder",
}
SCALED_DOWN = {
    '"cuda"': '"cpu"',
    r"--seq-len \d{4,}": "--seq-len 512",
    r"tokens=\d\d": "tokens=2",
    r"range\(40\)": "range(10)",
}
OTHER_PROGRAMS_FLAGS = {"--sequence-parallel"}
"""Those in prose. The commands of other programs, and the scripts, show the rest."""


@cache
def commands():
    return typer.main.get_command(app).commands


def flags_of(command):
    return {"--help", *(flag for own in command.params for flag in own.opts + own.secondary_opts)}


@pytest.fixture(scope="module")
def in_this_process():
    """Also loads each model once, since that takes most of an example's time."""
    models, load_model, pick = {}, load.load_model, RunOptions.pick

    def load_once(name, settings):
        key = os.path.realpath(name) if os.path.isdir(name) else name, settings.replace(model="-")
        return models.get(key) or models.setdefault(key, load_model(name, settings))

    def with_the_flag(values):
        """As if each example had `--engine in-process`."""
        return pick({**values, "engine": "in-process", "workers": 1})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunOptions, "pick", with_the_flag)
        patch.setattr(load, "load_model", load_once)
        yield


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, standin, in_this_process):
    folder = tmp_path_factory.mktemp("manual")
    for name in (SMOLVLM, "NAME"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(standin("idefics3").path)
    (folder / "images").mkdir()
    for name, numbers in {"train": range(4), "test": range(4, 5), "charts": range(5, 6)}.items():
        records = []
        for i in numbers:
            write_image(folder / "images" / f"{i}.png", 80, 20, seed=i)
            os.link(folder / "images" / f"{i}.png", folder / f"{i}.png")
            records.append(chat([("image", f"{i}.png"), f"What is no. {i}?"], "A blur.", id=str(i)))
        write_jsonl(folder / f"{name}.json{'l' * (name == 'charts')}", records)
    write_jsonl(folder / "text.jsonl", [chat(f"{i} + 1?", str(i + 1)) for i in range(4)])
    write_video(folder / "v.mp4", frames=9)
    speech = {"audio_filepath": write_sound(folder / "a.wav"), "text": "Ein Ton."}
    write_jsonl(folder / "speech.jsonl", [speech])
    coco = {
        "images": [{"id": 1, "file_name": "1.png"}],
        "annotations": [{"image_id": 1, "caption": "A."}],
    }
    with zipfile.ZipFile(folder / "annotations_trainval2017.zip", "w") as archive:
        archive.writestr("annotations/captions_train2017.json", json.dumps(coco))
    with zipfile.ZipFile(folder / "train2017.zip", "w") as archive:
        archive.write(folder / "1.png", "train2017/1.png")

    model = standin("idefics3").path
    for file, samples, encoded in (("train", "samples", "encoded"), ("test", "held", "test")):
        ingest(folder / f"{file}.json", folder / samples)
        encode(folder / samples, folder / encoded, model=model, max_tiles=1)
    (folder / "train").symlink_to(folder / "encoded")
    pack(folder / "encoded", folder / "shards", seq_len=192, align=8, validation=0.3)
    return folder


class Names(dict):
    """What a page's fragments take from the program around them, made when first used."""

    def __init__(self, standin):
        dataset = cache(lambda: mmprep.PackedDataset("shards"))
        self.makers = {
            "model": lambda: copy.deepcopy(standin.model),
            "reference": lambda: standin.model,
            "args": lambda: transformers.TrainingArguments(
                "run", per_device_train_batch_size=1, max_steps=1, use_cpu=True
            ),
            "pack": lambda: dataset()[0],
            "dataset": dataset,
            "held_out": lambda: mmprep.PackedDataset("shards", subset="validation"),
            "batch": lambda: mmprep.Collator(dataset(), mean="sample")(dataset()[0]),
        }
        super().__init__(
            {name: getattr(mmprep, name) for name in ("Collator", "PackedDataset")},
            mmprep=mmprep,
            torch=torch,
            DataLoader=torch.utils.data.DataLoader,
            PackedSeqParams=dict,
            tokenizer=standin.tokenizer,
            **dict.fromkeys(["rank", "dp_rank", "cp_rank"], 0),
            **dict.fromkeys(["world_size", "dp_size", "tp_size", "epochs", "n"], 1),
            cp_size=2,
            is_first_stage=True,
            total=10,
        )

    def __missing__(self, name):
        return self.setdefault(name, self.makers[name]())


def runs(code):
    return not any(re.search(pattern, code) for pattern in ONLY_PARSED)


def run_command(variables, words):
    program, name, *arguments = [*words, ""] if len(words) == 1 else words
    if program == "mmprep" and manual.is_synopsis(words):
        assert set(manual.FLAG.findall(" ".join(words))) <= flags_of(commands()[name])
    elif program == "python" and os.path.exists(name):
        runpy.run_path(name, run_name="__main__")
    elif runs(" ".join(words)):
        assert program == "mmprep", "let it be run here, or list it in ONLY_PARSED"
        result = CliRunner().invoke(app, words[1:], env=variables, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    elif program == "mmprep" and name in commands():
        commands()[name].make_context(name, arguments)
    elif program == "make":
        subprocess.run(["make", "-n", "-C", ROOT, *words[1:]], check=True, capture_output=True)
    else:
        assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))


def run_block(page, block, names):
    code = block.code
    for pattern, smaller in SCALED_DOWN.items():
        code = re.sub(pattern, smaller, code)
    # An example may write a folder that others take as given.
    for output in re.findall(r'(?:-o |, ")(samples|encoded|shards)(?![\w/])', code):
        if block.language == "python" or any(runs(line) for line in code.splitlines()):
            shutil.rmtree(output, ignore_errors=True)
    if block.language == "sh":
        for variables, words in manual.commands_of(code):
            run_command(variables, words)
    elif block.language == "python":
        compiled = compile("\n" * (block.line - 1) + code, ROOT / page, "exec")
        if runs(code) and not block.name:
            exec(compiled, names)
    elif block.language == "yaml":
        values = yaml.safe_load(code) or {}
        whole = {"output": "out", "seq_len": 1, "datasets": {"a": {"files": "a"}}}
        jsonschema.Draft7Validator(recipe_schema()).validate(
            values if block.name else whole | values
        )
    if block.name:
        (path := Path(block.name.split()[0])).unlink(missing_ok=True)  # It may be a shared link.
        path.write_text(code)


@pytest.mark.slow
@pytest.mark.parametrize("page", manual.PAGES)
def test_its_commands_and_code_run(page, prepared, standin, tmp_path, monkeypatch):
    shutil.copytree(prepared, tmp_path / "work", symlinks=True, copy_function=os.link)
    monkeypatch.chdir(tmp_path / "work")
    blocks, names = list(manual.blocks_of(page)), Names(standin("idefics3"))
    for block in blocks:
        try:
            run_block(page, block, names)
        except Exception as error:
            error.add_note(f"in the block at {page}:{block.line}")
            raise


def test_each_exception_is_needed():
    blocks = [block for page in manual.PAGES for block in manual.blocks_of(page)]
    code = "\n".join(block.code for block in blocks if block.language in ("sh", "python"))
    assert [pattern for pattern in ONLY_PARSED if not re.search(pattern, code, re.M)] == []
    assert {block.language for block in blocks}.isdisjoint({"bash", "shell", "py", "yml"})


@pytest.mark.parametrize("page", manual.PAGES)
def test_its_links_lead_somewhere(page):
    for link in manual.links_of(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in manual.anchors_of(target), link


def test_the_readme_lists_every_page():
    assert set(manual.PAGES[1:]) <= set(manual.links_of("README.md"))


def test_the_page_of_commands_is_current():
    assert manual.text_of("docs/reference/commands.md") == commands_page.page(), "run make schema"


def test_troubleshooting_has_every_reason_and_quotes_real_messages():
    quoted = set(re.findall(r"(?m)^\| `([^`]+)` \|", manual.text_of("docs/troubleshooting.md")))
    assert quoted > set(get_args(Reason))
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("mmprep/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(str(node.value) for node in nodes)
    assert [message for message in quoted if message not in texts] == []


def test_the_flags_that_it_names_exist_and_it_names_them_all():
    groups = [typer.main.get_command(app), *commands().values()]
    ours = {flag for command in groups for flag in flags_of(command) if flag.startswith("--")}
    scripts = [*ROOT.glob("examples/*.*"), *ROOT.glob("benchmarks/*.py")]
    others = {flag for path in scripts for flag in manual.FLAG.findall(path.read_text())}
    named = {
        flag: page for page in manual.PAGES for flag in manual.FLAG.findall(manual.text_of(page))
    }
    for block in (block for page in manual.PAGES for block in manual.blocks_of(page)):
        for _, words in manual.commands_of(block.code) if block.language == "sh" else ():
            others.update(words if words[0] != "mmprep" else ())
    known = ours | others | OTHER_PROGRAMS_FLAGS
    assert {flag: page for flag, page in named.items() if flag not in known} == {}
    spellings = {flag: {flag, f"--no-{flag[2:]}", flag.replace("--no-", "--")} for flag in ours}
    assert sorted(flag for flag, own in spellings.items() if own.isdisjoint(named)) == []
