"""The examples of docs/reference/records.md, and samples in the short form that they show."""

import json
import os
import re
from pathlib import Path

import msgspec

from mmprep.format.manifest import read_any_manifest
from mmprep.ingest.dialects.builder import SampleBuilder
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.readers.containers import CONTAINERS
from mmprep.ingest.settings import IngestSettings
from mmprep.ingest.stage import IngestStage
from mmprep.inspect.jsonl import records
from mmprep.sample import Sample
from tests.support.pipeline import ROOT, ingest

PAGE = (ROOT / "docs/reference/records.md").read_text()
EXAMPLES = [
    (section.split()[0], *example)
    for section in re.split(r"\n##+ ", PAGE)
    for example in re.findall(r"```\w+ ([^\n]+)\n(.*?)```\n```text\n(.*?)```", section, re.DOTALL)
]
MEDIA = ["a.jpg", "b.jpg", "v.mp4", "s.mp4", "a.wav", "b.flac", "a.pt", "b.pt"]


def llava(*values, **fields):
    turns = [{"from": ("human", "gpt")[i % 2], "value": value} for i, value in enumerate(values)]
    return {**fields, "conversations": turns}


def said(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def supervision(text, start, duration):
    place = {"id": "s", "recording_id": "r", "start": start, "duration": duration, "channel": 0}
    return place | {"text": text, "language": "Welsh", "speaker": "ann"}


def cut(sources=None, **fields):
    """lhotse's cut of seconds 2 to 5, of a recording of 9."""
    sources = sources or [{"type": "file", "channels": [0], "source": "a.wav"}]
    recording = {"id": "r", "sources": sources, "sampling_rate": 16000, "duration": 9.0}
    place = {"id": "c1", "start": 2.0, "duration": 3.0, "channel": 0, "type": "MonoCut"}
    return place | {"supervisions": [supervision("Hello.", 0, 3)], "recording": recording} | fields


def read(record, notes=None, placeholders_too=False, **settings):
    """One record's sample, with its media paths as they are written."""
    settings = IngestSettings(**settings)
    sample, context = (
        Sample("", "file", 1, []),
        ParseContext(settings.placeholders, settings.box_units, settings.box_layout),
    )
    SampleBuilder(settings).read(record, sample, context, None)
    if notes is not None:
        notes.update(context.notes)
    for media in () if placeholders_too else sample.media():
        media.written = None
    return sample


def printed(folder):
    values = records(str(folder), read_any_manifest(str(folder)))
    return [json.loads(msgspec.json.encode(value)) for value in values]


def ingested(path, **settings):
    """The samples of a file, whose output goes beside it."""
    out = Path(path).parent / "out"
    ingest(path, out, overwrite=True, **settings)
    return printed(out)


def records_in(files, **settings):
    """By their numbers, the records of these files as the dialects get them, or else why not."""
    stage = IngestStage(files, IngestSettings(**settings))
    for part in stage.plan().parts:
        yield from CONTAINERS[part.chunk.source.container].read(part.chunk, part.rows)


def content(part):
    """The bytes that a printed media part refers to."""
    start = part.get("offset", 0)
    return Path(part["path"]).read_bytes()[start:][: part.get("size")]


def _part(part):
    if part["type"] == "text":
        return "|".join([part["text"], *part.get("alternatives", ())]).replace("\n", "\\n")
    if part["type"] in ("box", "points"):
        more = "".join(f" {key}={part[key]}" for key in ("of", "units", "label") if key in part)
        return f"[{part['type']} {tuple(part[part['type']])}{more}]"
    words = [
        os.path.basename(file.get("path", ""))
        for file in part.get("frames") or part.get("channels", [part])
    ]
    words += [f"clip={tuple(part['clip'])}"] if "clip" in part else []
    words += [f"{key}={part[key]}" for key in ("purpose", "page", "channel") if key in part]
    return f"[{part['type']} {' '.join(words)}]"


def outline(sample):
    if not isinstance(sample, dict):
        sample = json.loads(msgspec.json.encode(sample))
    lines = []
    for key in ("messages", "chosen", "rejected"):
        for turn in sample.get(key) or ():
            calls = [call["function"] for call in turn.get("tool_calls", ())]
            parts = [f"[reasoning {turn[key]}]" for key in ["reasoning_content"] if key in turn]
            parts += map(_part, turn["content"])
            parts += [f"[call {call['name']} {call['arguments']}]" for call in calls]
            side = "" if key == "messages" else f"{key} "
            switch = "" if turn.get("train", True) else ", not a target"
            switch = {True: ", desirable", False: ", undesirable"}.get(
                turn.get("desirable"), switch
            )
            lines.append(f"{side}{turn['role']}{switch}: {' '.join(parts)}")
    return lines
