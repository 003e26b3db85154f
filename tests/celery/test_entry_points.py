"""An application's own `tasks` and `recovery` win over ours, wherever on the path they are."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.local.test_packaging import install, repository, run, wheel  # noqa: F401
from tests.support.stack import READY, ROOT
from tests.support.waiting import wait_for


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


@pytest.mark.compat
def test_our_wheel_beside_an_editable_project_with_its_own_tasks(
    wheel,  # noqa: F811
    stack,
    tmp_path,
    db,
    outbox,
):
    project, home = tmp_path / "project", tmp_path / "venv"
    project.mkdir()
    shutil.copy(Path(__file__).with_name("project.py"), project / "tasks.py")
    (project / "pyproject.toml").write_text(
        "[build-system]\nrequires = ['hatchling']\nbuild-backend = 'hatchling.build'\n"
        "[project]\nname = 'shop'\nversion = '1'\n"
        "[tool.hatch.build]\ninclude = ['tasks.py']\ndev-mode-dirs = ['.']\n"
    )
    install(wheel, home)
    theirs = home / "bin/python"
    run(theirs, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--editable", project)
    stack.env |= {"PYTHONPATH": None, "APP_BROKER": stack.env["OUTBOX_BROKER_URL"]}
    stack.env["APP_MONGO"] = stack.env["OUTBOX_MONGO_URL"]

    worker = stack.run(theirs, "-m", "celery", "-A", "tasks", "worker", "--pool", "solo")
    outbox.publish("delay", event_id="e")
    wait_for(
        lambda: db.notes.find_one({"what": "shared", "value": "e"}), message=lambda: worker.log
    )
    assert stack.run(theirs, "-m", "recovery").wait() == 0
    ours = stack.run(theirs, "-m", "celery", "-A", "outbox", "worker")
    ours.wait_for_log(READY)
