"""The three stages over one small data set, each in several parts."""

from mmprep.encode.settings import EncodeSettings
from mmprep.encode.stage import EncodeStage
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.stage import IngestStage
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.pack.stage import PackStage
from tests.support.media import write_image
from tests.support.pipeline import chat, encode, ingest, pack, write_jsonl

PACKING = {"seq_len": 128, "shard_mb": 0.02, "validation": 0.2}


def make_stages(folder, model):
    """By name, each stage and its undisturbed output. Ingest and encode each reject a record."""
    folder.mkdir(exist_ok=True)
    images = [write_image(folder / f"{i}.jpg", 60 + i, seed=i) for i in range(4)]
    (folder / "page.jpg").write_text("<html>")
    images += [folder / "page.jpg", folder / "absent.jpg", "data:,not an image"]
    records = [chat([("image", image), "What?"], "That.") for image in images]
    records += [chat(f"Question {i}", "word " * (i + 1)) for i in range(11)]
    files = [write_jsonl(folder / f"{i}.jsonl", records[i::6]) for i in range(6)]
    ingest(files, folder / "ingest")
    encode(folder / "ingest", folder / "encode", model=model)
    pack(folder / "encode", folder / "pack", **PACKING)
    encoder = EncodeStage(str(folder / "ingest"), EncodeSettings(model=model))
    encoder.inputs()  # Loads the model, so that a pickled copy needs no transformers.
    stages = {
        "ingest": IngestStage(files, IngestSettings()),
        "encode": encoder,
        "pack": PackStage([Input.open(str(folder / "encode"))], PackSettings(**PACKING)),
    }
    return {name: (stage, folder / name) for name, stage in stages.items()}
