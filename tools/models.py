"""`make models`: tries a tiny random checkpoint of every model type through all stages.

Each must be right in its default batch, or be refused. With --update, what was found is written to
the package's table, which decides whose documents are packed, and to the manual.
"""

import argparse
import contextlib
import io
import re
import shutil
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import msgspec
import transformers

from mmprep.cli.models import models
from mmprep.errors import RunError, SettingsError
from mmprep.models.isolation import batching_of
from mmprep.models.tried import TRIED, TriedType, tried
from tests.support import tiny
from tests.support.sweep import Sweep

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference" / "model-types.md"


def attempt(model_type: str, folder: Path, work: Path, update: bool) -> TriedType:
    try:
        if not folder.exists():
            shutil.rmtree(folder.with_name("draft"), ignore_errors=True)
            tiny.build(model_type, draft := folder.with_name("draft"))
            draft.rename(folder)
    except tiny.Unbuildable as why:
        return TriedType(model_type, note=f"untested: {why}")
    for _ in range(3):
        shutil.rmtree(work, ignore_errors=True)
        try:
            sweep = Sweep(folder, tiny.load_model(folder), work)
        except (SettingsError, RunError) as why:
            cause = str(why).removeprefix(f"--model {folder} ").partition(". Mend")[0]
            cause = re.sub(r".*exactly: for \w+, |; .*|is of type .*?, which", "", cause)
            return TriedType(model_type, note=f"refused: {cause.strip()}")
        batching = sweep.found_batching()
        found = msgspec.structs.replace(sweep.outcome(batching), model_type=model_type)
        if not update or batching == batching_of(sweep.info):
            break
        tried()[model_type] = tried()[sweep.info.model_type] = found
    sweep.assert_right()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="Model types, or `multimodal` or `text`.")
    parser.add_argument("--update", action="store_true")
    parser.add_argument(
        "--checkpoints", type=Path, default=ROOT / "out" / "models" / transformers.__version__
    )
    arguments = parser.parse_args()
    groups = {"multimodal": tiny.MULTIMODAL, "text": tiny.TEXT}
    names = [name for given in arguments.only or groups for name in groups.get(given, [given])]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    before, counts = dict(tried()), Counter()
    for name in names:
        work = ROOT / "out" / "models-work" / name
        try:
            found = attempt(name, arguments.checkpoints / name, work, arguments.update)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            result, line = "WRONG", f"{cause} ({Path(where.filename).name}:{where.lineno})"
            tried().pop(name, None)
        else:
            rows = found.batching and (found.batching.obstacle or "packed")
            result = "passes" if found.family else found.note.partition(":")[0]
            note = found.note.removeprefix(f"{result}: ")
            line = " ".join(filter(None, [found.family, ",".join(found.media), rows, note]))
            if not arguments.update and found != before.get(name):
                result = "CHANGED"
            tried()[name] = found
            shutil.rmtree(work, ignore_errors=True)
        counts["multimodal" if name in tiny.MULTIMODAL else "text", result] += 1
        print(f"{name}: {result}: {line}", flush=True)
    if arguments.update:
        rows = [row for name, row in sorted(tried().items()) if row.model_type == name]
        TRIED.write_bytes(msgspec.json.Encoder().encode_lines(rows))
        with contextlib.redirect_stdout(table := io.StringIO()):
            models(markdown=True)
        PAGE.write_text(PAGE.read_text().partition("| Type |")[0] + table.getvalue())
    print(
        *(f"{group}: {count} {result}" for (group, result), count in sorted(counts.items())),
        sep="\n",
    )
    sys.exit(any(result.isupper() for _, result in counts))


if __name__ == "__main__":
    main()
