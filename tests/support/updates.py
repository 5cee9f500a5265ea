"""A data set that is edited at random, and the runs that follow it, some of them killed.

`python -m tests.support.updates FOLDER MODEL HOW SEED...` fails unless each history ends in a cold
run's bytes. HOW is `local`, `array` or `ray`. Each run is a fork of this process.
"""

import multiprocessing
import os
import random
import shutil
import signal
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

from mmprep.encode.settings import EncodeSettings
from mmprep.encode.stage import EncodeStage, load_encoder
from mmprep.jobs.options import RunOptions
from mmprep.jobs.run import plan_stage, run_share, run_stage
from mmprep.verify.command import verify
from tests.support.media import write_image
from tests.support.pipeline import chat, contents, ingest, pack, write_jsonl
from tests.support.ray_cluster import cluster_on_loopback

STEPS = 6
FILES = 3
loaded = cache(load_encoder)


class DataSet:
    def __init__(self, folder, model, seed):
        self.folder, self.draw = folder, random.Random(seed)
        self.settings = {"model": model}
        self.images = [self._paint(folder / f"{i}.png") for i in range(7)]
        self.records = [self._record() for _ in range(14)]
        self.save()

    def _paint(self, path):
        write_image(path, self.draw.choice([56, 84]), 56, seed=self.draw.randrange(1 << 30))
        return path

    def _record(self):
        draw = self.draw
        shown = [("image", draw.choice(self.images)) for _ in range(draw.choice([0, 1, 1, 1, 2]))]
        named = {"id": f"n{draw.randrange(999)}"} if draw.random() < 0.5 else {}
        record = chat([*shown, f"Question {draw.randrange(9)}?"], self._answer(), **named)
        if draw.random() < 0.2:
            chosen = record["messages"].pop()
            record |= {"chosen": [chosen], "rejected": [{**chosen, "content": "No."}]}
        return record

    def _answer(self):
        return "word " * self.draw.randrange(6) + "end"

    def edit(self):
        draw, records = self.draw, self.records
        place, image = draw.randrange(len(records)), draw.choice(self.images)
        match draw.randrange(9):
            case 0:
                records.insert(place, self._record())
            case 1:
                del records[place : place + min(3, len(records) - 6)]
            case 2:
                draw.shuffle(records)
            case 3:
                records[place]["messages"][0]["content"][-1]["text"] += " Sure?"
            case 4:
                self._paint(image)
            case 5:
                image.write_bytes(image.read_bytes()[:60])
            case 6:
                os.utime(image)
            case 7:
                self.settings["system"] = draw.choice(["Be brief.", "Be kind.", None])
            case 8:
                self.settings["max_pixels"] = draw.choice([3136, None])
        self.save()

    def save(self):
        self.files = [
            write_jsonl(self.folder / f"{i}.jsonl", self.records[i::FILES]) for i in range(FILES)
        ]

    def encoder(self):
        return loaded(EncodeSettings(**self.settings))

    def run(self, out, how, link):
        ingest(self.files, out / "samples", overwrite=True)
        engine = "ray" if how == "ray" else "in-process"
        options = RunOptions(engine=engine, overwrite=True, max_rejects=1)

        def step():
            settings = EncodeSettings(**self.settings)
            return EncodeStage(str(out / "samples"), settings, self.encoder()), str(out / "encoded")

        if how == "array":
            plan_stage(*step(), options)
            for share in self.draw.sample(range(3), self.draw.randint(1, 3)):
                run_share(*step(), (share, 3), options)
        run_stage(*step(), options)
        packing = {"seq_len": 256, "shard_mb": 0.1, "validation": 0.2, "overwrite": True}
        packing["mix_roles"] = True
        pack(out / "encoded", out / "shards", media="link" if link else "copy", **packing)


def survives(work, moment):
    """Runs it in a child, which is killed before it changes the disk for the `moment`th time."""
    if not (child := os.fork()):
        seen = 0

        def count(event, _):
            nonlocal seen
            if event in ("os.rename", "os.remove") and (seen := seen + 1) == moment:
                signal.raise_signal(signal.SIGKILL)

        sys.addaudithook(count)
        try:
            work()
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(2)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


def assert_nothing_is_lost(folder):
    """An output opens whole, unless a finished one is just being put in its place."""
    if not (folder / ".mmprep" / "next" / "manifest.json").exists():
        verify(str(folder), print)


def history(folder, model, how, seed):
    """Returns how many runs were killed."""
    (folder / "data").mkdir(parents=True)
    data = DataSet(folder / "data", model, seed)
    warm, cold = folder / "warm" / "out", folder / "cold" / "out"
    draw, link, kills = data.draw, seed % 2, 0
    data.encoder()
    assert survives(lambda: data.run(warm, how, link), None)
    for _ in range(STEPS):
        for _ in range(draw.randint(1, 3)):
            data.edit()
        data.encoder()
        if not survives(lambda: data.run(warm, how, link), draw.randint(30, 170)):
            kills += 1
            assert_nothing_is_lost(warm / "encoded")
            if draw.random() < 0.3:
                continue  # The data changes again before anyone has finished that run.
            assert survives(lambda: data.run(warm, how, link), None)
        assert survives(lambda: data.run(cold, "local", link), None)
        assert shards(warm) == shards(cold)
        assert_nothing_is_lost(warm / "encoded")
        assert not list(warm.glob("*/.mmprep"))
        assert stored(warm) <= 1.06 * stored(cold) + 1024 * len(list(warm.glob("*/media/*")))
        shutil.rmtree(cold)
    return kills


def shards(out):
    """The manifest names the folder that they came from."""
    files = contents(out / "shards")
    return files | {"manifest.json": files["manifest.json"].replace(bytes(out), b"")}


def stored(out):
    return sum(path.stat().st_size for path in out.glob("encoded/media/*.tar"))


@contextmanager
def ray_apart(folder):
    """In a process of its own, since one that has spoken to Ray cannot fork."""

    def serve(connection):
        with cluster_on_loopback(folder):
            connection.send(dict(os.environ))
            connection.recv()

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=serve, args=[theirs])).start()
    os.environ.update(ours.recv())
    try:
        yield
    finally:
        ours.send(None)
        process.join()


def main(folder, model, how, *seeds):
    os.fsync = lambda _: None  # It guards against losing the machine, not the process.
    with ray_apart(Path(folder)) if how == "ray" else nullcontext():
        print(sum(history(Path(folder, seed), model, how, int(seed)) for seed in seeds))


if __name__ == "__main__":
    main(*sys.argv[1:])
