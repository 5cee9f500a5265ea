"""One model type of each group. `make models` tries them all."""

import re

import pytest
from typer.testing import CliRunner

from mmprep.cli.app import app
from mmprep.format.batching import PACKED
from mmprep.models.isolation import batching_of
from mmprep.models.tried import tried
from tests.support import tiny
from tests.support.pipeline import ROOT

GROUPS = {
    "llava_next": ("generic", None),
    "mistral3": ("generic", None),
    "glmasr": ("generic", None),
    "glm4v": ("generic", None),
    "lfm2_vl": ("generic", "recurrent"),
    "paligemma": ("generic", None),
    "mllama": ("generic", "cross-attention"),
    "florence2": ("generic", "encoder-decoder"),
    "qwen3_5": ("qwen3-vl", "recurrent"),
    "cosmos3_omni": ("qwen3-vl", None),  # No family names it, but one has its processor.
    "gemma3": ("gemma3", None),
    "gemma4": ("gemma4", None),
    "qwen2_5_omni": ("qwen2.5-omni", None),
    "qwen3_omni_moe": ("qwen3-omni", None),
    "mamba": ("text", "recurrent"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GROUPS)
def test_each_document_gets_the_tensors_and_logits_that_it_gets_alone(name, swept):
    sweep = swept(name)
    assert (sweep.info.family, batching_of(sweep.info).obstacle) == GROUPS[name]
    assert re.search(r"compared (\d+) of \1 .* 0 differ", sweep.assert_right())
    assert any(len(documents) > 1 for _, documents in sweep.batches())
    assert sweep.outcome(batching_of(sweep.info)) == tried()[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mamba"])
def test_plain_packing_would_be_wrong(name, swept):
    assert swept(name).error(PACKED) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llava_next", "glm4v", "mllama", "florence2", "paligemma", "gemma3", "qwen2_5_omni"]
)
def test_prompts_begin_their_answers_as_they_do_alone(name, swept):
    swept(name).assert_prompts()


def test_the_table_has_every_type_and_the_manual_has_the_table():
    assert {*tiny.MULTIMODAL, *tiny.TEXT} == tried().keys()
    passing = [name for name in tiny.MULTIMODAL if tried()[name].family]
    assert len(passing) >= 100
    table = CliRunner().invoke(app, ["models", "--markdown"]).stdout
    assert table in (ROOT / "docs" / "reference" / "model-types.md").read_text()
    lines = CliRunner().invoke(app, ["models", "--text"]).stdout
    assert re.search(r"^lfm2 +text +padded: recurrent$", lines, re.M)
    assert re.search(r"^llama +text +packed$", lines, re.M)
