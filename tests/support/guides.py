"""Follows a page of docs/guides/ as its reader would, against the test's own servers.

A fenced block whose first line is a comment that holds only a file's name, such as `# app.py` or
`// app.mjs`, is saved as that file. Any other `sh` block is a command, which the test picks by a
piece of its text. Before a command runs, every file that stands above it on the page is saved.
"""

import re
import shlex
import tomllib
from importlib.metadata import distribution

from packaging.requirements import Requirement

from tests.support.stack import ROOT

CLONE = "/path/to/celery-mongo-outbox"
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"(?:#|//) ([\w/.-]*\.\w+)\n")
_INSTALL = re.compile(
    r"^(?:.*\.venv[\w.-]*/bin/activate.*|python3? -m venv .*|pip install (.*))\n", re.M
)


class Guide:
    """`replace` maps the page's text, such as a port, to the test's. It may be added to later."""

    def __init__(self, name, stack, replace=None):
        self.stack, self.folder = stack, stack.folder
        self.replace = {
            "mongodb://127.0.0.1:27017/outbox": stack.env["OUTBOX_MONGO_URL"],
            "redis://127.0.0.1:6379/0": stack.env["OUTBOX_BROKER_URL"],
            CLONE: ROOT,
        } | (replace or {})
        self._files, self._commands = {}, {}
        page = (ROOT / "docs/guides" / f"{name}.md").read_text()
        for place, (language, text) in enumerate(_BLOCK.findall(page)):
            if named := _FILE_NAME.match(text):
                self._files[place] = (named[1], text)
            elif language == "sh" and (rest := _INSTALL.sub(_check_install, text)).strip():
                self._commands[place] = rest

    def start(self, piece, until=None, **env):
        """Start the first unused command that holds `piece`, and wait until it logs `until`."""
        place = self._take(piece)
        for above in [one for one in self._files if one < place]:
            name, text = self._files.pop(above)
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(self._local(text))
        script = self._local(self._commands.pop(place))
        process = self.stack.run(*_command(script), **env)
        if until:
            process.wait_for_log(until)
        return process

    def run(self, piece, code=0, **env):
        """Run a command to its end, and return its output."""
        process = self.start(piece, **env)
        assert process.wait() == code, process.log
        return process.log

    def skip(self, piece):
        """Pass over a command that cannot run here. Say why in a comment."""
        del self._commands[self._take(piece)]

    def finish(self):
        assert not self._commands, f"never run: {list(self._commands.values())}"
        assert not self._files, f"never used: {[name for name, _ in self._files.values()]}"

    def _take(self, piece):
        places = [place for place, text in self._commands.items() if piece in text]
        assert places, f"no unused command holds {piece!r}: {list(self._commands.values())}"
        return places[0]

    def _local(self, text):
        pattern = "|".join(map(re.escape, sorted(self.replace, key=len, reverse=True)))
        return re.sub(pattern, lambda found: str(self.replace[found[0]]), text)


def _command(script):
    """One plain command of ours needs no shell, and so it can start as a fork."""
    if script.startswith(("outbox ", "celery -A outbox ")):
        words = shlex.split(script, comments=True)
        if shlex.join(words) == script.strip():
            return words
    return ["bash", "-eo", "pipefail", "-c", script]


def _check_install(line):
    """The tests' environment stands in for the reader's, so it must hold what the line names."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for word in shlex.split(line[1] or "", comments=True):
        if word.startswith(CLONE):
            extras = Requirement(f"clone{word.removeprefix(CLONE)}").extras
            assert extras <= set(project["optional-dependencies"]), word
        elif not word.startswith("-"):
            name = Requirement(word).name
            assert name != project["name"], f"the package is not on PyPI: install {CLONE}"
            distribution(name)
    return ""
