"""Turns pages that are written to be read in the repository into a site.

The README becomes the home page, the Python reference is made from the public names, and a file
outside docs/ that a page links to is copied in.
"""

import os
import re
from importlib import import_module
from pathlib import Path

from mkdocs.structure.files import File

from outbox.settings import Settings

DOCS = Path(__file__).parent
ROOT = DOCS.parent
ROOT_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
PUBLIC_MODULES = [
    "outbox",
    "outbox.testing",
    "outbox.celery",
    "outbox.django",
    "outbox.web",
    "outbox.leader",
    "outbox.leader.contract",
    "outbox.recovery",
]
_LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#\s]+")


def on_config(config):
    config.nav = [
        {"Home": "index.md"},
        {"Guides": _pages_in("guides")},
        {"Reference": _pages_in("reference")},
        {"Python reference": [{name: f"python/{name}.md"} for name in PUBLIC_MODULES]},
        {"Explanation": _pages_in("explanation")},
        {"Changelog": "changelog.md"},
    ]


def on_files(files, config):
    def add(uri, content):
        if not files.get_file_from_path(uri):
            files.append(File.generated(config, uri, content=content))

    def add_page(uri, source):
        def relocate(link):
            target = (source.parent / link[0]).resolve()
            if not target.exists():
                return link[0]  # MkDocs reports it
            if target in ROOT_PAGES:
                place = ROOT_PAGES[target]
            elif target.is_relative_to(DOCS):
                place = target.relative_to(DOCS).as_posix()
            else:
                place = f"source/{target.relative_to(ROOT).as_posix()}.md"
                add(place, _listing(target))
            return os.path.relpath(place, Path(uri).parent)

        add(uri, _LINK.sub(relocate, source.read_text()))

    for page in list(files.documentation_pages()):
        files.remove(page)
        add_page(page.src_uri, DOCS / page.src_uri)
    for source, uri in ROOT_PAGES.items():
        add_page(uri, source)
    for name in PUBLIC_MODULES:
        add(f"python/{name}.md", _reference(name))


def _pages_in(folder):
    return sorted(f"{folder}/{page.name}" for page in (DOCS / folder).glob("*.md"))


def _listing(path):
    files = sorted(path.glob("*.*")) if path.is_dir() else [path]
    return "\n".join(
        f"# {file.relative_to(ROOT)}\n\n````{file.suffix[1:]}\n{file.read_text()}````\n"
        for file in files
    )


def _reference(name):
    module = import_module(name)
    entries = [f"::: {name}.{member}" for member in module.__all__]
    if name == "outbox":  # these classes are reached through the attributes of an `Admin`
        with module.Admin.connect(Settings()) as admin:
            groups = {key: type(one) for key, one in vars(admin).items() if not key.startswith("_")}
        entries += (
            f"::: {group.__module__}.{group.__name__}\n    options:\n"
            f"      heading: Admin.{key}\n      toc_label: Admin.{key}\n"
            "      merge_init_into_class: false"
            for key, group in groups.items()
        )
    return "\n\n".join([f"# {name}", module.__doc__, *entries])
