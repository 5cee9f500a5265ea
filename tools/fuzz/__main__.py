"""python -m tools.fuzz [TARGET]... [--seed N] [--cases N]"""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tools.fuzz import TARGETS, run_case

SHOWN = 5


def main() -> None:
    parser = argparse.ArgumentParser(description="Fuzz the parsers against the standard library.")
    parser.add_argument("targets", nargs="*", help=f"Of {', '.join(TARGETS)}; by default all.")
    parser.add_argument("--seed", type=int, default=0, help="That of the first case.")
    parser.add_argument("--cases", type=int, default=100_000, help="For each target.")
    options, failed = parser.parse_args(), False
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}")
    for target in options.targets or TARGETS:
        outcomes = Counter[str]()
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(options.seed, options.seed + options.cases):
                try:
                    outcomes[run_case(target, seed, Path(folder))] += 1
                except Exception:
                    outcomes["FAILED"] += 1
                    failed = True
                    if outcomes["FAILED"] <= SHOWN:
                        traceback.print_exc(limit=-2)
        print(f"{target}: {', '.join(f'{n:,} {what}' for what, n in sorted(outcomes.items()))}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
