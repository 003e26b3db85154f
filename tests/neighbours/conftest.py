"""The benchmark's rig on the tests' own servers."""

import pytest

from benchmarks.rig import Rig


@pytest.fixture(scope="module")
def rig(tmp_path_factory, mongo_server, redis_server):
    folder = tmp_path_factory.mktemp("neighbours")
    with Rig(folder, mongo_server, redis_server) as rig:
        yield rig
