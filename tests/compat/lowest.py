"""Prints the lower bounds of pyproject.toml as pip constraints, for `make lowest`."""

import re
import tomllib
from pathlib import Path


def lower_bounds():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [one for name in extras.keys() - {"dev", "docs", "test"} for one in extras[name]]
    for requirement in sorted(project["dependencies"] + wanted):
        name, version = re.match(r"([\w-]+)[^>;]*>=([\d.]+)", requirement).groups()
        yield f"{name}=={version}"


if __name__ == "__main__":
    print(*lower_bounds(), sep="\n")
