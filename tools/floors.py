"""`make floors`: prints the lowest version of each dependency and extra, as pip's constraints."""

import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for lines in (project["dependencies"], *project["optional-dependencies"].values()):
        for line in (line for line in lines if ">=" in line):
            print(line.replace(">=", "=="))
