from tests.cli.conftest import outbox  # noqa: F401
from tests.web.conftest import api, serve  # noqa: F401
