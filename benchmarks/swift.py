"""From records to the end of an epoch, beside ms-swift's own preprocessing and loader."""

import json
import shutil

from benchmarks.bench import Bench, row
from benchmarks.encode import QWEN
from benchmarks.measure import measure
from tools.swift import environment


def swift(bench: Bench) -> None:
    corpus = bench.corpus("image", bench.corpora.photos(bench.count(3000)))
    model, count = bench.model(QWEN), len(corpus.paths)
    with open(records := bench.work / "swift.jsonl", "w") as file:
        for line in corpus.records.read_text().splitlines():
            (image, question), (answer,) = (m["content"] for m in json.loads(line)["messages"])
            texts = {"user": "<image>" + question["text"], "assistant": answer["text"]}
            messages = [{"role": role, "content": text} for role, text in texts.items()]
            print(json.dumps({"messages": messages, "images": [image["path"]]}), file=file)

    def epoch(tool: str, data: object) -> list[object]:
        return ["-m", "benchmarks.epochs", tool, model, data, bench.out, bench.cores]

    theirs = bench.timed(corpus.paths, *epoch("swift", records), program=environment())[0]
    shutil.rmtree(shards := bench.work / "shards", ignore_errors=True)
    ingest = "ingest", records, "-o", corpus.samples, "--overwrite"
    pack = "pack", bench.out, "-o", shards, "--seq-len", 4096, "--media", "link"
    costs = [measure("-m", "mmprep", *ingest), bench.encode(corpus, QWEN)[0]]
    costs += [measure("-m", "mmprep", *pack), measure(*epoch("mmprep", shards))]
    loops = []
    for cost in (theirs, costs[-1]):
        images, seconds = cost.last_line.split()
        assert int(images) == count
        loops.append(float(seconds))
    ours = sum(cost.seconds for cost in costs)
    row("From records through one epoch", count, "ms-swift", theirs.seconds, ours)
    row("Each further epoch", count, "ms-swift", *loops)
    shutil.rmtree(shards)
