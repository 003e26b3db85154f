import pytest


@pytest.fixture
def application(tmp_path):
    """A user's folder, with modules named like ours that leave a mark if they are loaded."""
    folder = tmp_path / "my shop"
    folder.mkdir()
    for name in ("tasks", "recovery", "celeryconfig", "flowerconfig"):
        mark = folder / f"{name}.loaded"
        (folder / f"{name}.py").write_text(f"open({str(mark)!r}, 'w').close()\nraise SystemExit(9)")
    yield folder
    assert not list(folder.glob("*.loaded"))
