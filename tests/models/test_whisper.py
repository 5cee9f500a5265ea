"""The published whisper-tiny."""

import librosa
import pytest
import torch
import transformers as tf

from mmprep import PackedDataset, prompt_batches
from mmprep.errors import SettingsError
from mmprep.export.command import export_processor
from mmprep.sample import Audio
from tests.support.checkpoints import WHISPER
from tests.support.encoding import load, refusal, sample, shown, turn
from tests.support.media import write_sound
from tests.support.pipeline import DATA, encoded, needs_data, pack
from tests.support.sweep import quiet_collator, verified

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def real():
    model = tf.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    return tf.AutoProcessor.from_pretrained(WHISPER), model


@pytest.fixture(scope="module")
def loaded():
    return load(WHISPER)


def dataset_of(records, folder, **settings):
    pack(encoded(folder, records, WHISPER, **settings), folder / "shards", seq_len=128)
    return PackedDataset(folder / "shards")


@torch.no_grad()
@pytest.mark.long
def test_the_loss_is_that_on_its_own_processors_batch(real, tmp_path):
    processor, model = real
    said = {
        "en": ("A rising tone.", "transcribe"),
        "de": ("It is a second, longer tone!", "translate"),
    }
    records = {
        code: {"audio_filepath": write_sound(tmp_path / f"{code}.wav", len(text) / 9, 22050)}
        | {"id": code, "text": text}
        for code, (text, _) in said.items()
    }
    records["de"] |= {"lang": "en", "source_lang": "de", "target_lang": "en"}
    dataset = dataset_of(list(records.values()), tmp_path, language="English")
    batch, order = (
        quiet_collator(dataset)(dataset[0]),
        [d.id for d in dataset[0].record.meta.documents],
    )

    waves = [librosa.load(records[code]["audio_filepath"], sr=16000)[0] for code in order]
    theirs = processor(waves, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")
    rows = []
    for code in order:
        processor.tokenizer.set_prefix_tokens(code, said[code][1])
        rows.append(torch.tensor(processor.tokenizer(said[code][0]).input_ids[1:]))
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    assert torch.equal(batch["labels"], labels)
    assert torch.equal(batch["attention_mask"], theirs["attention_mask"])
    torch.testing.assert_close(batch["input_features"], theirs["input_features"], rtol=0, atol=2e-3)
    assert model(**batch).loss.item() == pytest.approx(
        model(**theirs, labels=labels).loss.item(), rel=2e-4
    )
    dataset.check(model)
    assert "compared 2 of 2 drawn document(s) with the processor: 0 differ" in verified(
        dataset.folder
    )
    assert export_processor(dataset.folder, tmp_path / "served") == []
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "served").prefix_tokens[1] == 50259


@needs_data
def test_it_transcribes_a_prompt_batch(real, tmp_path):
    processor, model = real
    record = {"audio": str(DATA / "whisper" / "jfk.flac"), "text": "And so", "language": "en-US"}
    (prompts,) = prompt_batches(dataset_of([record], tmp_path))
    output = prompts.generated(model.generate(**prompts.inputs, max_new_tokens=7))
    assert processor.decode(output[0], skip_special_tokens=True).startswith(
        " And so my fellow Americans"
    )
    assert processor.decode(prompts.answers[0]) == "And so"


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("Ja", {"Language": "German"}, "<|de|><|transcribe|><|notimestamps|>Ja"),
        ("Yes", {"lang": "pt_BR", "task": "ast"}, "<|pt|><|translate|><|notimestamps|>Yes"),
        ("<|0.00|> Ja<|1.00|>", {"locale": "de"}, "<|de|><|transcribe|><|0.00|> Ja<|1.00|>"),
    ],
)
def test_a_record_states_its_language_and_task(text, fields, expected, loaded, tmp_path):
    item = sample(turn("document", [Audio(write_sound(tmp_path / "a.wav")), text]), extra=fields)
    assert shown(item, loaded) == f"<|startoftranscript|>«{expected}<|endoftext|>»"


@pytest.mark.parametrize(
    ("seconds", "text", "fields", "message"),
    [
        (1, "a", {}, "needs its language"),
        (1, "a", {"language": "Germen"}, "did you mean 'german'"),
        (1, "a", {"source_lang": "en", "target_lang": "de"}, "translates only into English"),
        (30.1, "a", {"language": "en"}, "longer than the 30 s"),
        (1, "a " * 450, {"language": "en"}, "the decoder has 448 positions"),
    ],
)
def test_what_would_train_wrongly_is_rejected(seconds, text, fields, message, loaded, tmp_path):
    sound = Audio(write_sound(tmp_path / "a.wav", seconds))
    assert message in refusal(sample(turn("document", [sound, text]), extra=fields), loaded)


def test_a_wrong_language_flag_stops_the_run():
    with pytest.raises(SettingsError, match="Whisper has no language 'klingon'"):
        load(WHISPER, language="klingon")
