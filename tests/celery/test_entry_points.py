"""An application's own `tasks` and `recovery` win over ours, wherever on the path they are."""

import subprocess
import sys

import pytest

from tests.support.stack import ROOT


def python(stack, *arguments, path):
    env = stack.environment(PYTHONPATH=f"{ROOT}:{path}")
    done = subprocess.run(
        [sys.executable, "-P", *arguments],
        env=env,
        cwd=stack.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("file", "statement"),
    [
        ("NAME.py", "from NAME import whose"),
        ("NAME/__init__.py", "import NAME; whose = NAME.whose"),
        ("NAME/mail.py", "from NAME.mail import whose"),
    ],
)
@pytest.mark.parametrize("name", ["tasks", "recovery"])
def test_a_module_later_on_the_path_wins(stack, tmp_path, name, file, statement):
    path = tmp_path / file.replace("NAME", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("whose = 'theirs'")
    code = f"{statement.replace('NAME', name)}; print(whose)"
    assert python(stack, "-c", code, path=tmp_path) == "theirs"


def test_python_m_runs_theirs_if_there_is_one(stack, tmp_path):
    (tmp_path / "recovery").mkdir()  # a folder without code is no module of theirs
    assert "Run one recovery pass" in python(stack, "-m", "recovery", "--help", path=tmp_path)
    (tmp_path / "recovery.py").write_text("import sys; print(__name__, sys.argv[1:])")
    assert python(stack, "-m", "recovery", "now", path=tmp_path) == "__main__ ['now']"
