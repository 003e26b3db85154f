import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
import redis

from tests.support.stack import ROOT

SOURCES = ("outbox", "recovery", "tasks")


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's sources, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name)
    for name in (".gitignore", "LICENSE", "README.md", "celeryconfig.py", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    # Without the caller's GIT_DIR, hooks or signing.
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Sources"]):
        run("git", *command, cwd=folder, env=env)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    (built,) = folder.glob("*.whl")
    return built


def install(requirement, home):
    """Install into a new environment that borrows our dependencies, and return its command."""
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    # The .pth files in a folder that is added this way are not read, so the checkout stays out.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(home / "bin/python", "-m", "pip", "install", *offline, requirement)
    found = run(home / "bin/python", "-I", "-c", "import outbox; print(outbox.__file__)")
    assert found.startswith(str(packages))
    return home / "bin/outbox"


def assert_told_the_story(output):
    assert "takes over" in output
    assert (output.count(" DONE "), output.count(" FAILED ")) == (9, 1)
    assert "Checked: every committed event" in output


def test_the_wheel_holds_the_packages_whole_and_nothing_else(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == set(run("git", "ls-files", *SOURCES, cwd=repository).split())


def test_the_demo_from_a_wheel_ignores_the_applications_modules(wheel, application, tmp_path):
    (application / ".env").write_text("OUTBOX_MONGO_URL=not for the demo\n")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    before = set(application.iterdir())
    env = os.environ | {
        "PYTHONPATH": f".:{application}",
        "CELERY_CONFIG_MODULE": "celeryconfig",
        "OUTBOX_HANDLERS": "tasks",
        "TMPDIR": str(scratch),
    }
    outbox = install(wheel, tmp_path / "venv")
    assert_told_the_story(run(outbox, "demo", cwd=application, env=env))
    assert set(application.iterdir()) == before
    assert not list(scratch.iterdir())


@pytest.mark.compat
def test_the_demo_from_a_git_url_leaves_named_servers_as_they_were(
    repository, application, tmp_path, db, mongo_url, redis_url
):
    db.outbox_events.insert_one({"_id": 1, "routingKey": "order.paid"})
    env = os.environ | {"OUTBOX_MONGO_URL": mongo_url, "OUTBOX_BROKER_URL": redis_url}
    outbox = install(f"git+{repository.as_uri()}", tmp_path / "venv")
    assert_told_the_story(run(outbox, "demo", cwd=application, env=env))
    assert db.list_collection_names() == ["outbox_events"]
    assert list(db.outbox_events.find()) == [{"_id": 1, "routingKey": "order.paid"}]
    with redis.Redis.from_url(redis_url) as broker:
        assert broker.keys("outbox.*") == []
