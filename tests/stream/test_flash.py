"""transformers' own flash-attention path, over a kernel for the CPU. `make attention` tries all."""

import pytest

from mmprep.errors import SettingsError
from mmprep.models.families import FAMILIES
from mmprep.models.tried import tried
from mmprep.stream import batches
from tests.support.flash import flash_attention

pytestmark = pytest.mark.slow

_IN_CI = ("llava", "qwen2_5_vl", "llama")
_PACKED = [
    name
    for name in (*(family.model_types[0] for family in FAMILIES), "llama", "llava_next", "kimi_k25")
    if tried()[name].batching.causal and not tried()[name].batching.obstacle
]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in _IN_CI else pytest.mark.long) for n in _PACKED]
)
def test_each_document_gets_the_logits_that_it_gets_alone_by_default(name, swept):
    sweep = swept(name)
    assert sweep.error() <= sweep.tolerance
    with flash_attention(sweep.model):
        assert sweep.error() <= sweep.tolerance
        assert sweep.error(dummy_media=True) <= sweep.tolerance
        assert sweep.error(trainer="padded") <= sweep.tolerance


def test_llavas_encoder_would_take_the_decoders_offsets(swept, monkeypatch):
    sweep = swept("llava")
    monkeypatch.setattr(batches, "WITHHELD", {})
    with flash_attention(sweep.model), pytest.raises(AssertionError, match="offsets up to"):
        sweep.error()


def test_a_model_whose_flash_attention_knows_no_documents_is_refused(swept):
    sweep = swept("gpt_neo")
    sweep.datasets[0].check(sweep.model)
    with flash_attention(sweep.model), pytest.raises(SettingsError, match="does not keep packed"):
        sweep.datasets[0].check(sweep.model)
