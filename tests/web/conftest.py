import pytest

from tests.web.server import ADMIN_TOKEN, Server


@pytest.fixture
def serve(settings):
    """Start a server in this process, with changed settings, and return a client for it."""
    servers = []

    def start(**changes):
        values = settings.given | {"api_token": ADMIN_TOKEN} | changes
        servers.append(Server(type(settings)(**values)))
        return servers[-1].client(values["api_token"])

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def api(serve):
    return serve()
