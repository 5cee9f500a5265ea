"""Running the stages, and reading their output without mmprep."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import webdataset

from mmprep.encode.settings import EncodeSettings
from mmprep.encode.stage import EncodeStage
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.stage import IngestStage
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import run_stage
from mmprep.pack.mixture import Input
from mmprep.pack.settings import PackSettings
from mmprep.pack.stage import PackStage
from tests.support.dense import read_part

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the sample data folder is absent")


def chat(*turns, **fields):
    """A messages record. Turns alternate; each is text, or a list of texts and (kind, path)."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": item[0], "path": str(item[1])}

    messages = [
        {
            "role": ("user", "assistant")[i % 2],
            "content": [part(item) for item in ([turn] if isinstance(turn, str) else turn)],
        }
        for i, turn in enumerate(turns)
    ]
    return {**fields, "messages": messages}


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def rejects(folder):
    return read_jsonl(Path(folder) / "rejects.jsonl")


def contents(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def _run(make, kind, output, values):
    options = RunOptions.pick({"workers": 1, **values})
    assert not values.keys() - {*kind.__struct_fields__, *options.__struct_fields__}
    return run_stage(make(kind.pick(values)), str(output), options)


def ingest(files, output, **values):
    files = [str(file) for file in (files if isinstance(files, list) else [files])]
    return _run(lambda settings: IngestStage(files, settings), IngestSettings, output, values)


def encode(samples, output, **values):
    """In this process unless asked otherwise, since a worker takes seconds to import torch."""
    values = values if values.get("workers", 1) > 1 else {"engine": "in-process", **values}
    return _run(
        lambda settings: EncodeStage(str(samples), settings), EncodeSettings, output, values
    )


def pack(folders, output, **values):
    folders = folders if isinstance(folders, list) else [folders]
    inputs = [f if isinstance(f, Input) else Input.parse(str(f)) for f in folders]
    return _run(lambda settings: PackStage(inputs, settings), PackSettings, output, values)


def encoded(folder, records, model, **values):
    """Ingest and encode under `folder`, and return the encoded folder."""
    folder.mkdir(parents=True, exist_ok=True)
    ingest(write_jsonl(folder / "data.jsonl", records), folder / "samples")
    encode(folder / "samples", folder / "encoded", model=model, **values)
    return folder / "encoded"


def read_stored(folder):
    """The records of parts or shards, each with what it needs of the folder's media store."""

    def read(pattern):
        tars = sorted(str(path) for path in Path(folder).glob(pattern))
        return (
            list(webdataset.WebDataset(tars, shardshuffle=False).decode(partial=True))
            if tars
            else []
        )

    records, store = read("*.tar"), {entry["__key__"]: entry for entry in read("media/*.tar")}
    for part in sorted(Path(folder).glob("part-*.bin")):
        records += [{"__key__": key, **record} for key, record in read_part(part).items()]
    for record in records:
        for item in (item for item in record["meta.json"]["media"] if "stored" in item and store):
            for name, member in item["members"].items():
                record[member["file"]] = store[item["stored"]][f"{name}.npy"]
    return records


def command(*arguments, **options):
    line = [sys.executable, "-m", "mmprep", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)


def write_files(folder, files):
    """Text and bytes as they are, and anything else as JSON."""
    for name, value in files.items():
        data = value if isinstance(value, str | bytes) else json.dumps(value)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder
