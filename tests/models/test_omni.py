"""A video with its own sound between its frames, beside the Qwen Omnis' processors and models."""

from itertools import groupby

import pytest
import torch

from mmprep import prompt_batches
from mmprep.errors import SettingsError
from mmprep.sample import Video
from tests.support.encoding import load, run, sample
from tests.support.inspecting import inspect
from tests.support.media import sound, write_film, write_video
from tests.support.pipeline import chat
from tests.support.sweep import Sweep, assert_same, verified

pytestmark = pytest.mark.slow


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_ids_positions_and_logits_are_those_of_the_sample_alone(name, swept, tmp_path):
    film, known = write_film(tmp_path / "a.mkv", sound_at=((1, 3.3),)), swept(name)
    records = [
        chat(["Look ", ("video", film), " and hear."], "A tone.", id="sound"),
        chat([("video", write_video(tmp_path / "a.mp4")), "Hear?"], "Nothing.", id="silent"),
        chat("And?", "No more.", id="text"),
    ]
    # Six frames in four seconds, so that times are no whole number of positions.
    settings = {"video_sound": True, "min_frames": 6, "max_frames": 6, "video_max_pixels": 8000}
    sweep = Sweep(known.info.name, known.model, tmp_path, lambda _: records, **settings)
    ((batch, documents),) = sweep.batches()
    logits, places = sweep.oracle.logits(batch), dict(documents)

    # The track starts a second late, and is heard then.
    wave = (sound(4)[:, 0] * 32767).astype("int16") / 32768
    wave[:16000] = 0
    heard = {"audio": [wave[:52800].astype("float32")], "audio_from_video_indices": [0]}
    size = {"shortest_edge": 8000, "longest_edge": 8000}
    for key, options in (("sound", heard | {"load_audio_from_video": True}), ("silent", {})):
        sweep.oracle.options, sweep.oracle.video_options = options, {"size": size}
        inputs = sweep.inputs(key, batch, places[key])
        alone = sweep.oracle.logits(inputs | {"use_audio_in_video": bool(options)})[0]
        assert (logits[places[key]] - alone).abs().max() < 1e-2 * alone.std()
        for output in ("input_features", "feature_attention_mask") if options else ():
            assert_same(output, batch, inputs[output], sweep.info, ())
    video, track = sweep.items["sound"]
    order = [kind for _, kind in sorted((s[1], i.kind) for i in (video, track) for s in i.spans)]
    assert video.block == track.block and len(list(groupby(order))) >= 4
    (dataset,) = sweep.datasets
    assert "compared 3 of 3 drawn document(s) with the processor: 0 differ" in verified(
        dataset.folder
    )
    inspect(dataset.folder, "--html", tmp_path / "page.html")
    assert "A tone." in inspect(dataset.folder, "--pack", 0)

    flags = {p.ids[0]: p.inputs.get("use_audio_in_video") for p in prompt_batches(dataset, 1)}
    assert flags == {"sound": True, "silent": None, "text": None}
    with pytest.raises(SettingsError, match="with their sound and videos without"):
        list(prompt_batches(dataset, 3))


def test_sound_that_is_left_out_is_counted(swept, standin, tmp_path):
    item = sample([Video(write_film(tmp_path / "a.mkv"))], "a")
    assert run(item, swept("qwen2_5_omni").loaded)[3] == {
        "video whose sound is left out; see --video-sound"
    }
    with pytest.raises(SettingsError, match="--video-sound does not apply"):
        load(standin("qwen2_5_vl").quick, video_sound=True)


def test_a_clip_after_the_end_of_the_sound_is_shown_alone(swept, tmp_path):
    film = write_film(tmp_path / "a.mkv", sound_at=((0, 1),))
    model = load(swept("qwen2_5_omni").info.name, video_sound=True)
    *_, meta, notes = run(sample([Video(film, clip=(2, 4))], "a"), model)
    assert [item.kind for item in meta.media] == ["video"]
    assert notes == {"video whose sound ends before its clip, shown alone"}
