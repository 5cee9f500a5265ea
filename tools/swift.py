"""Runs the tests of the ms-swift plugin at ms-swift's own pins: `python -m tools.swift`.

They get an environment of their own, out/swift. It sees this one's packages, so that only those
are installed which ms-swift lacks or needs in another version.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENVIRONMENT = ROOT / "out" / "swift"


def environment() -> str:
    """Its Python, once it has all that it needs."""
    venv.create(ENVIRONMENT, with_pip=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(ENVIRONMENT)})
    Path(packages, "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
    python = str(ENVIRONMENT / "bin" / "python")
    requirements = Path(__file__).with_name("swift-requirements.txt")
    subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
    return python


def main(*options: str) -> int:
    variables = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    variables["PREPARING_PYTHON"] = sys.executable  # `encode` needs a newer transformers.
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # They may be those of a hidden version.
    tests = [environment(), "-m", "pytest", "tests/trainers/test_swift.py", *options]
    return subprocess.run(tests, check=False, cwd=ROOT, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
