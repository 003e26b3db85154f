"""Lets an application's own `tasks` or `recovery` win over our entry points of those names.

Ours lie in site-packages, which Python searches before a project that `pip install -e` added.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

NAMES = ("tasks", "recovery")


def step_aside(name: str) -> bool:
    """Import the application's module in place of ours. Return False if it has none."""
    if (spec := _find_theirs(name)) is None:
        return False
    as_script = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == name
    if as_script and spec.origin and spec.submodule_search_locations is None:
        # `python -m NAME` has seen our package, and would look for NAME.__main__ next.
        runpy.run_path(spec.origin, run_name="__main__")
        sys.exit()
    module = sys.modules[name] = module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)
    return True


def forget_ours() -> None:
    """After the path has grown, let the next import find the application's modules."""
    for name in NAMES:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and _is_ours(file) and _find_theirs(name):
            del sys.modules[name]


def _find_theirs(name: str) -> ModuleSpec | None:
    folders = []
    for entry in sys.path:
        spec = PathFinder.find_spec(name, [entry])
        if spec is None:
            continue
        if spec.origin is None:  # a folder without __init__.py, which may hold no code at all
            folders += [spec] if any(Path(entry, name).glob("*.py")) else []
        elif not _is_ours(spec.origin):
            return spec
        elif (beside := Path(entry, f"{name}.py")).is_file():
            return spec_from_file_location(name, beside)
    # Some editable installs add a finder, and no folder.
    others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not PathFinder)
    found = (spec for spec in others if spec and not _is_ours(spec.origin or ""))
    return next(found, folders[0] if folders else None)


def _is_ours(file: str) -> bool:
    package = Path(file).parent
    return (package / "py.typed").is_file() and (package.parent / "outbox/py.typed").is_file()
