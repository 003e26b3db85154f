"""Prints the lower bounds of pyproject.toml as pip constraints, for `make lowest`.

An argument such as 5.6 names a series of Celery and kombu to take instead.
"""

import re
import sys
import tomllib
from pathlib import Path


def lower_bounds(celery=None):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [one for name in extras.keys() - {"dev", "docs", "test"} for one in extras[name]]
    for requirement in sorted(project["dependencies"] + wanted):
        name, version = re.match(r"([\w-]+)[^>;]*>=([\d.]+)", requirement).groups()
        yield f"{name}=={f'{celery}.*' if celery and name in ('celery', 'kombu') else version}"


if __name__ == "__main__":
    print(*lower_bounds(*sys.argv[1:]), sep="\n")
