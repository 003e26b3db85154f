import pytest


@pytest.mark.parametrize("server", ["given", pytest.param("started", marks=pytest.mark.compat)])
def test_the_guide_to_testing(guide, db, mongo_server, server):
    reader = guide("testing")
    # Only this plugin: the others of our own environment are slow to load.
    only_ours = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_PLUGINS": "outbox.pytest_plugin"}
    url = mongo_server.url if server == "given" else None
    assert "2 passed" in reader.run("pytest", TEST_MONGO_URL=url, **only_ours)
    assert db.list_collection_names() == []  # it is the database of OUTBOX_MONGO_URL
    reader.finish()
