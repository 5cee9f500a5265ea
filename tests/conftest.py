from functools import cache

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.checkpoints import StandIn  # noqa: E402
from tests.support.media import write_image, write_video  # noqa: E402
from tests.support.pipeline import chat, encoded, pack  # noqa: E402

_SHARED = {}
_SLOW = ("test_parallel.py", "test_clusters.py", "test_interruptions.py", "test_hf_trainer.py")


def pytest_collection_modifyitems(items):
    """Slow files go first, so that neither process is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in _SLOW)


@pytest.fixture(scope="session", autouse=True)
def _cache_of_its_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMPREP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def _state(model):
    return model.training, [(name, id(p), p._version) for name, p in model.named_parameters()]


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """Call it with a name from `checkpoints.BUILDERS`."""

    @cache
    def make(name):
        made = StandIn(name, tmp_path_factory.mktemp(name))
        _SHARED[made] = _state(made.model)
        return made

    return make


@pytest.fixture(scope="session")
def swept(tmp_path_factory):
    """Call it with a model type: a `Sweep` of its tiny checkpoint."""
    from tests.support import tiny
    from tests.support.sweep import Sweep

    @cache
    def make(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        tiny.build(model_type, folder / "model")
        return Sweep(folder / "model", tiny.load_model(folder / "model"), folder / "work")

    return make


@pytest.fixture(autouse=True)
def _shared_models_stay_as_they_are(request):
    """Fails the test that changes one, not whichever test happens to use it next."""
    yield
    for made, before in _SHARED.items() if "standin" in request.fixturenames else ():
        _SHARED[made] = _state(made.model)
        assert _SHARED[made] == before, f"the shared {made.name} model was changed; copy it"


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, standin):
    """Sixty encoded samples for Qwen2.5-VL, a third with images. Ids have dots and slashes."""
    folder = tmp_path_factory.mktemp("corpus")
    records = []
    for i in range(60):
        image = write_image(folder / f"{i}.png", 60 + 4 * i, 90, seed=i)
        media = [("image", image)] * (i % 2 + 1) if i % 3 == 0 else []
        records.append(chat([*media, f"Question {i}?"], "word " * (i % 17 + 1), id=f"a.b/{i}.x"))
    return encoded(folder, records, standin("qwen2_5_vl").path)


@pytest.fixture(scope="session")
def shards(corpus):
    """Some twenty packs in a dozen shards."""
    pack(corpus, corpus.parent / "shards", seq_len=160, align=4, shard_mb=0.14)
    return corpus.parent / "shards"


@pytest.fixture(scope="session")
def mixed(tmp_path_factory, standin):
    """Encoded for Qwen2.5-VL: text, images and video, some with answers of a single word."""
    folder, records = tmp_path_factory.mktemp("mixed"), []
    for i in range(18):
        media = []
        if i % 3 == 1:
            sizes = [(200, 170), (60, 90), (120, 60)][: i % 4 + 1]
            paths = [write_image(folder / f"{i}-{w}.png", w, h, seed=i) for w, h in sizes]
            media = [("image", path) for path in paths]
        elif i % 6 == 2:
            media = [("video", write_video(folder / f"{i}.mp4", frames=8 + 2 * i))]
        records.append(chat([*media, f"Question {i}?"], "word " * (i % 5 * 6) + "end", id=str(i)))
    return encoded(folder, records, standin("qwen2_5_vl").path, video_max_pixels=7000)


@pytest.fixture(scope="session")
def mixed_shards(mixed):
    """Aligned for zigzag over four ranks, with a validation split."""
    split = {"validation": 0.25, "seed": 8}  # Each side gets text, images and video.
    pack(mixed, mixed.parent / "shards", seq_len=128, align=8, shard_mb=0.3, **split)
    return mixed.parent / "shards"
